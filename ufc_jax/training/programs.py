"""Traces and compiles `train_step` ahead of time, from shapes and shardings only."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree

from ufc_jax.parallel.mesh import BATCH_SHARDED, REPLICATED
from ufc_jax.parallel.sharding import get_state_shardings, make_abstract_arrays
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.train_step import StepConstants, train_step

Scalars = dict[str, Array]
InitFn = Callable[[PRNGKeyArray], TrainState]

# cuBLAS fuses a bias and a GELU into its matmuls, and unlike Triton needs no slow autotuning.
GPU_COMPILER_OPTIONS: dict[str, str | bool] = {"xla_gpu_enable_triton_gemm": False}


class Program(NamedTuple):
    """A stage's largest step, built without data. Any array can be a `jax.ShapeDtypeStruct`.

    Attributes:
        init: As in `Stage`.
        step: The step function that needs the most memory.
        batch: A global batch.
    """

    init: InitFn
    step: Partial
    batch: PyTree


def init_state(init_fn: InitFn, with_ema: bool, key: PRNGKeyArray) -> TrainState:
    state = init_fn(key)
    zeros = jax.tree.map(jnp.zeros_like, state.params)  # the first EMA update replaces them
    return state._replace(ema=zeros) if with_ema else state


def get_abstract_state(init_fn: InitFn, with_ema: bool, mesh: Mesh) -> TrainState:
    """Returns the train state's shapes, dtypes and shardings, without allocating it."""
    shapes = jax.eval_shape(lambda: init_state(init_fn, with_ema, jax.random.key(0)))
    return make_abstract_arrays(shapes, get_state_shardings(shapes, mesh))


def trace_step(step_fn: Partial, state: TrainState, batch: PyTree, mesh: Mesh) -> jax.stages.Traced:
    """Traces `train_step`. `state` can be abstract, but must have shardings on `mesh`."""
    replicated, batch_sharded = NamedSharding(mesh, REPLICATED), NamedSharding(mesh, BATCH_SHARDED)
    state_shardings = jax.tree.map(lambda x: x.sharding, state)
    inputs = step_fn, state, batch, np.zeros(mesh.size, np.int32), StepConstants()
    in_shardings = replicated, state_shardings, batch_sharded, batch_sharded, replicated
    out_shardings = state_shardings, replicated, replicated
    jitted = jax.jit(train_step, donate_argnums=1, out_shardings=out_shardings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jitted.trace(*make_abstract_arrays(inputs, in_shardings))


def compile_step(traced: jax.stages.Traced, mesh: Mesh) -> jax.stages.Compiled:
    options = GPU_COMPILER_OPTIONS if mesh.devices.flat[0].platform == "gpu" else {}
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return traced.lower().compile(options)


def get_required_memory(compiled: jax.stages.Compiled) -> int:
    """Returns the bytes that `compiled` needs on each device."""
    stats: Any = compiled.memory_analysis()
    output_bytes = stats.output_size_in_bytes - stats.alias_size_in_bytes
    return stats.argument_size_in_bytes + output_bytes + stats.temp_size_in_bytes
