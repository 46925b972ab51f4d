"""Traces and compiles each step function of a stage once."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import jax
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import PyTree

from ufc_jax.parallel.sharding import replicate_arrays
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.hooks.base import TrainingContext
from ufc_jax.training.planning.flop_count import MatmulCost, count_matmul_cost
from ufc_jax.training.programs import compile_step, trace_step


def _get_signature(tree: PyTree) -> list[tuple]:
    """Returns each array's path, shape and dtype. Unlike a treedef, it omits a Partial's callee."""
    return [
        (path, x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
        for path, x in jax.tree.leaves_with_path(tree)
    ]


@dataclasses.dataclass(eq=False)
class StepProgram:
    """A step function with the shapes of its inputs. It is traced and compiled on first use."""

    step_fn: Partial
    abstract_state: TrainState
    batch: PyTree
    mesh: Mesh

    @cached_property
    def traced(self) -> jax.stages.Traced:
        return trace_step(self.step_fn, self.abstract_state, self.batch, self.mesh)

    @cached_property
    def matmul_cost(self) -> MatmulCost:
        return count_matmul_cost(self.traced, self.mesh.size)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return compile_step(self.traced, self.mesh)

    def has_same_inputs(self, other: StepProgram) -> bool:
        first, second = ((x.abstract_state, x.batch) for x in (self, other))
        if len({jax.tree.structure(first), jax.tree.structure(second)}) > 1:
            return False
        return _get_signature((self.step_fn, first)) == _get_signature((other.step_fn, second))

    def bind_step_fn(self, step_fn: Partial) -> Callable:
        """Returns the compiled `train_step`, with `step_fn`'s arrays replicated and bound."""
        arrays = replicate_arrays(jax.tree.leaves(step_fn), self.mesh)
        return partial(self.compiled, jax.tree.unflatten(jax.tree.structure(self.step_fn), arrays))


class StepCompiler:
    """Provides the compiled `train_step` for a stage whose step function can change."""

    def __init__(
        self,
        get_step_fn: Callable[[int], Partial],
        abstract_state: TrainState,
        context: TrainingContext,
    ) -> None:
        self.get_step_fn, self.context = get_step_fn, context
        self.make_program = lambda fn, batch: StepProgram(fn, abstract_state, batch, context.mesh)
        self.step_fn: Partial | None = None

    @contextlib.contextmanager
    def compile_in_background(self, batch: PyTree, planned: StepProgram | None) -> Iterator[None]:
        """Compiles the first and final steps in threads while the block runs, then waits."""
        first, final = (self.get_step_fn(self.context.steps[index] - 1) for index in (0, -1))
        self.programs = {step_fn: self.make_program(step_fn, batch) for step_fn in (first, final)}
        if planned and planned.has_same_inputs(self.programs[final]):
            self.programs[final] = planned
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:  # XLA releases the GIL
            results = pool.map(lambda program: program.compiled, self.programs.values())
            yield
            list(results)

    def get_train_step(self, batch: PyTree) -> Callable:
        """Returns the function for `context.step`, which is compiled first if it is new."""
        if (step_fn := self.get_step_fn(self.context.step - 1)) is not self.step_fn:
            with self.context.measure_time("paused"):
                program = self.programs.get(step_fn) or self.make_program(step_fn, batch)
                self.step_fn, self.train_step = step_fn, program.bind_step_fn(step_fn)
                self.context.step_flop_count = program.matmul_cost.flops
        return self.train_step
