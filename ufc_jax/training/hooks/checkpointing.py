"""Decides when to save a checkpoint. storage/ writes and retains them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import override

from ufc_jax.storage.records import get_finished_steps
from ufc_jax.storage.saving import CheckpointSaver
from ufc_jax.training.hooks.base import TrainingContext, TrainingHook


@dataclasses.dataclass
class CheckpointHook(TrainingHook):
    """Saves every `checkpoint_every` steps, at each new best score, and before stopping."""

    check_lease: Callable[[], None]  # raises if another process has taken over the workdir

    @override
    @contextlib.contextmanager
    def enter_stage(self, context: TrainingContext) -> Iterator[None]:
        self.saver = CheckpointSaver(context.directory, get_finished_steps(context.targets))
        with self.saver:
            yield

    @override
    def before_step(self, context: TrainingContext) -> None:
        self.saver.raise_background_error()

    @override
    def is_due(self, context: TrainingContext) -> bool:
        is_scheduled = context.is_interval_end(context.stage_config.checkpoint_every)
        return is_scheduled or context.step == context.best_step or context.stop_signal > 0

    @override
    def after_step(self, context: TrainingContext) -> None:
        self.check_lease()
        for hook in context.hooks:
            hook.before_checkpoint(context)
        self.saver.save(context.step, context.state, context.scores.get(context.step))
