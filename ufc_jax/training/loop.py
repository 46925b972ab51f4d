"""The training loop of every stage. Logging, evaluation and checkpointing are hooks."""

import collections
import contextlib
import itertools
import logging
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, SupportsFloat

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree
from PIL import Image

from ufc_jax.errors import UserError
from ufc_jax.parallel.sharding import make_global_batch, replicate_arrays, shard_arrays
from ufc_jax.storage.checkpoints import CheckpointScore, TrainState, restore_checkpoint
from ufc_jax.training.compilation import StepCompiler, StepProgram
from ufc_jax.training.hooks.base import TrainingContext
from ufc_jax.training.prefetch import BatchFn, prefetch_batches
from ufc_jax.training.programs import InitFn, get_abstract_state, init_state
from ufc_jax.training.schedule import LearningRateSchedule
from ufc_jax.training.train_step import StepConstants

log = logging.getLogger(__name__)


class StageEvalResult(NamedTuple):
    """The result of one evaluation during training.

    Attributes:
        held_out: Metrics on the validation split, by name.
        samples: An image grid for the log, or None.
        best_by: The metric whose lowest value selects the best checkpoint. With a "-" prefix, its
            highest value does.
    """

    held_out: Mapping[str, SupportsFloat]
    samples: Image.Image | None
    best_by: str = "loss"

    @property
    def score(self) -> CheckpointScore | None:
        """The `best_by` metric, signed so that lower is better, or None if it is missing."""
        value = self.held_out.get(name := self.best_by.removeprefix("-"))
        if value is None:
            return None
        return CheckpointScore(
            self.best_by, float(value) if name == self.best_by else -float(value)
        )


class Stage(NamedTuple):
    """The functions that the training loop needs to train one network.

    Attributes:
        init: Maps a PRNG key to the initial train state.
        step: The pure function `(state, batch, key, learning_rate) -> (state, scalars)`. Its bound
            arguments, such as frozen weights, are inputs of the compiled program, not constants.
            Alternatively, a function from a step's index to that, which is compiled whenever it
            returns another object.
        batch: Maps a step's index and indices within its batch to those examples. None if the
            stage reads no batches.
        evaluate: Maps the parameters to held-out metrics and samples.
        draw: Maps the parameters and a count to uint8 images, generated for that many evenly
            spaced held-out examples.
        loss_may_grow: Whether to allow a tenfold rise of the "loss" scalar.
    """

    init: InitFn
    step: Partial | Callable[[int], Partial]
    batch: BatchFn | None
    evaluate: Callable[[PyTree], StageEvalResult] | None = None
    draw: Callable[[PyTree, int], np.ndarray] | None = None
    loss_may_grow: bool = False

    def get_step_fn(self, step_index: int) -> Partial:
        """Returns the step function for `step_index`, which counts from 0."""
        return self.step if isinstance(self.step, Partial) else self.step(step_index)


def train_and_evaluate(
    stage: Stage,
    context: TrainingContext,
    initial_params: PyTree = None,
    planned_program: StepProgram | None = None,
) -> None:
    """Trains `stage` until `context.stage_config.steps`, and calls `context.hooks`.

    Args:
        stage: The functions to train with.
        context: Training resumes from the latest checkpoint in its `directory`.
        initial_params: Used if there is no checkpoint. None initializes the parameters randomly.
        planned_program: The memory planner's program for the final step. It is reused if its
            input shapes match.
    """
    stage_config, mesh, hooks = context.stage_config, context.mesh, context.hooks
    seed = np.uint32(zlib.crc32(f"{context.stage_name} {context.seed}".encode()))
    ema_fraction = np.float32(stage_config.get("average_share", 0))
    schedule = LearningRateSchedule.from_config(stage_config, context.targets)
    constants = replicate_arrays(StepConstants(seed, ema_fraction, schedule), mesh)
    abstract_state = get_abstract_state(stage.init, bool(ema_fraction), mesh)
    param_count = sum(x.size for x in jax.tree.leaves(abstract_state.params))
    log.info(
        "%s: %.1fM parameters, steps %d to %d",
        *(context.stage_name, param_count / 1e6, context.start_step, stage_config.steps),
    )

    with contextlib.ExitStack() as stack:
        for hook in reversed(hooks):  # so that they exit in the order of their other calls
            stack.enter_context(hook.enter_stage(context))
        prefetched = stack.enter_context(contextlib.closing(prefetch_batches(stage.batch, context)))
        with context.measure_time("paused"):
            batch = next(prefetched)
            compiler = StepCompiler(stage.get_step_fn, abstract_state, context)
            with compiler.compile_in_background(batch, planned_program):
                context.state = (
                    restore_checkpoint(context.directory, context.start_step, abstract_state)
                    if context.start_step
                    else _init_sharded_state(stage, abstract_state, seed, initial_params)
                )

        batches, pending = itertools.chain([batch], prefetched), collections.deque[PyTree]()
        for step in context.steps:
            context.step = step
            with context.measure_time("data_wait"):
                batch = next(batches)
            train_step = compiler.get_train_step(batch)
            for hook in hooks:
                hook.before_step(context)
            context.state, metrics, stop_signal = train_step(
                context.state, batch, _shard_stop_signal(context), constants
            )

            # Outputs are read one step late, so that the devices never wait for the host.
            pending.append((step, metrics, stop_signal))
            if len(pending) > 1:
                _report_step(context, *pending.popleft())
            if any(hook.is_due(context) for hook in hooks):
                _report_step(context, *pending.popleft())
                for hook in hooks:
                    if hook.is_due(context):  # an earlier hook can make a later one due
                        with context.measure_time("paused"):
                            hook.after_step(context)


def _init_sharded_state(
    stage: Stage, abstract_state: TrainState, seed: np.uint32, params: PyTree
) -> TrainState:
    init_fn = partial(init_state, stage.init, abstract_state.ema is not None)
    shardings = jax.tree.map(lambda x: x.sharding, abstract_state)
    # It runs once, and on a CPU optimizing it would take far longer than running it.
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    key = jax.random.key(~seed)
    state = jax.jit(init_fn, out_shardings=shardings, compiler_options=options)(key)
    if params is None:
        return state
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, abstract_state.params):
        raise UserError(
            "The parameters in `init_from` have other shapes than this config's network. Use that"
            " model's network settings."
        )
    return state._replace(params=shard_arrays(params, shardings.params))


def _shard_stop_signal(context: TrainingContext) -> jax.Array:
    """Returns an array in which each device holds its host's stop signal."""
    signals = np.full(context.mesh.size, context.local_stop_signal, np.int32)
    return make_global_batch(context.mesh, len(signals), signals.take)


def _report_step(context: TrainingContext, step: int, *outputs: PyTree) -> None:
    """Waits for `step` to finish, and passes its metrics to the hooks."""
    metrics, stop_signal = jax.device_get(outputs)
    context.stop_signal = max(context.stop_signal, int(stop_signal))
    for hook in context.hooks:
        hook.on_step_metrics(context, step, metrics)
