"""The hooks that every stage trains with, in the order of their calls."""

from collections.abc import Callable, Sequence

from ufc_jax.parallel.collectives import is_primary_host
from ufc_jax.training.hooks.base import TrainingHook
from ufc_jax.training.hooks.checkpointing import CheckpointHook
from ufc_jax.training.hooks.divergence import DivergenceHook
from ufc_jax.training.hooks.evaluation import EvaluationHook
from ufc_jax.training.hooks.log_writer import LogWriterHook
from ufc_jax.training.hooks.profiling import ProfileHook
from ufc_jax.training.hooks.progress import ProgressHook
from ufc_jax.training.hooks.stop_signals import StopSignalHook
from ufc_jax.training.loop import Stage


def make_hooks(
    stage: Stage,
    user_hooks: Sequence[TrainingHook] = (),
    profile: bool = False,
    check_lease: Callable[[], None] = lambda: None,
) -> list[TrainingHook]:
    return [
        DivergenceHook(stage.loss_may_grow),
        *([ProfileHook()] if profile else []),
        ProgressHook(),
        *([LogWriterHook()] if is_primary_host() else []),
        *user_hooks,
        # Evaluation precedes the checkpoint, because a finished stage never runs again.
        *([EvaluationHook(stage.evaluate)] if stage.evaluate else []),
        CheckpointHook(check_lease),
        StopSignalHook(),
    ]
