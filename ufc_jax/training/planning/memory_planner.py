"""Finds the `accumulate` and `remat` settings with which a step fits in device memory."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from functools import cached_property

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ufc_jax.errors import OutOfMemoryError, convert_memory_errors
from ufc_jax.parallel.collectives import all_reduce_max
from ufc_jax.training.compilation import StepProgram
from ufc_jax.training.programs import Program, get_abstract_state, get_required_memory

USABLE_MEMORY_FRACTION = 0.94  # the rest is for prefetched batches and fragmentation
SAFETY_FACTOR = 5  # a step whose estimate fits this many times is not compiled for verification
REMAT_SAVING_FACTOR = 4  # an initial estimate of how much `remat` shrinks the activations
INT32_MAX = 2**31 - 1


@dataclasses.dataclass(eq=False)
class MemoryPlan(StepProgram):
    """A step under one choice of `accumulate` and `remat`, with its memory use per device."""

    settings: dict[str, int | bool]

    @cached_property
    def state_bytes(self) -> int:
        arrays = jax.tree.leaves(self.abstract_state)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)

    @cached_property
    def required_bytes(self) -> float:
        """The maximum over all hosts, so that they choose the same plan. It compiles the step."""
        kibibytes = INT32_MAX
        # A TPU's compiler raises an error if the program does not fit.
        with contextlib.suppress(OutOfMemoryError), convert_memory_errors("", ""):
            kibibytes = min(math.ceil(get_required_memory(self.compiled) / 1024), INT32_MAX)
        kibibytes = all_reduce_max(kibibytes)
        return math.inf if kibibytes == INT32_MAX else 1024 * kibibytes


def _list_candidates(stage_config: ConfigDict, device_count: int) -> tuple[list[int], list[bool]]:
    """Returns the values to try for `accumulate` and for `remat`, fastest first."""
    shard_size = stage_config.batch_size // device_count
    divisors = [count for count in range(1, shard_size + 1) if shard_size % count == 0]
    accumulate, remat = stage_config.get("accumulate", 1), stage_config.get("remat", False)
    return [accumulate] if accumulate else divisors, [False, True] if remat is None else [remat]


def _suggest_smaller_sizes(name: str, stage_config: ConfigDict) -> str:
    """Returns the remedy for a step that fits under no candidate settings."""
    fixed = [f"{name}.{x}" for x in ("accumulate", "remat") if stage_config.get(x) is not None]
    sizes = f"{name}.network's sizes, or data.width and data.height"
    if "accumulate" not in stage_config:
        return f"Lower {name}.batch_size, {sizes}; or use more devices."
    return f"Leave {' and '.join(fixed)} unset, or lower {sizes}." if fixed else f"Lower {sizes}."


def suggest_memory_settings(name: str, stage_config: ConfigDict) -> str:
    """Returns the remedy for a step that runs out of memory despite its plan."""
    if "accumulate" not in stage_config:
        return _suggest_smaller_sizes(name, stage_config)
    return f"Raise {name}.accumulate from {stage_config.accumulate}, or set {name}.remat=true."


def plan_memory(
    name: str,
    stage_config: ConfigDict,
    make_program: Callable[..., Program],
    mesh: Mesh,
    memory_limit: int,
) -> MemoryPlan:
    """Returns the fastest plan that fits. Estimates prune the search, since compiling is slow.

    Args:
        name: The stage's name, for the error message.
        stage_config: An `accumulate` or `remat` that it sets is not searched.
        make_program: Builds the step for the keyword arguments `accumulate` and `remat`.
        mesh: The devices to plan for.
        memory_limit: The bytes that JAX can allocate on each device.

    Raises:
        OutOfMemoryError: If no plan fits.
    """
    budget = USABLE_MEMORY_FRACTION * memory_limit
    microbatch_counts, remat_options = _list_candidates(stage_config, mesh.size)

    def make_plan(count: int, remat: bool) -> MemoryPlan:
        settings = {"accumulate": count, "remat": remat} if "accumulate" in stage_config else {}
        init_fn, step_fn, batch = make_program(**settings)
        abstract_state = get_abstract_state(init_fn, bool(stage_config.get("average_share")), mesh)
        return MemoryPlan(step_fn, abstract_state, batch, mesh, settings)

    fastest = make_plan(microbatch_counts[0], remat_options[0])
    state_bytes, matmul_bytes = fastest.state_bytes, fastest.matmul_cost.output_bytes
    if SAFETY_FACTOR * (state_bytes + matmul_bytes) <= budget:
        return fastest
    required_bytes: float = state_bytes
    for remat in remat_options if state_bytes <= budget else ():
        # The estimate is for a device's full shard, and each compiled plan refines it.
        activations = matmul_bytes * microbatch_counts[0] / (REMAT_SAVING_FACTOR if remat else 1)
        for count in microbatch_counts:
            if state_bytes + activations / count > budget and count != microbatch_counts[-1]:
                continue
            is_fastest = (count, remat) == (microbatch_counts[0], remat_options[0])
            plan = fastest if is_fastest else make_plan(count, remat)
            if (required_bytes := plan.required_bytes) <= budget:
                return plan
            if required_bytes < math.inf:
                activations = (required_bytes - state_bytes) * count
    amount = f"at least {required_bytes / 1e9:,.2f} GB" if required_bytes < math.inf else "more"
    raise OutOfMemoryError(
        f"{name} needs {amount} on each device, where {budget / 1e9:.2f} GB is available.\n"
        + _suggest_smaller_sizes(name, stage_config)
    )
