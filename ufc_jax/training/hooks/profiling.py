"""Records a JAX profile of five training steps."""

import contextlib
import logging
from collections.abc import Iterator
from typing import override

import jax

from ufc_jax.storage.records import get_log_directory
from ufc_jax.training.hooks.base import TrainingContext, TrainingHook

log = logging.getLogger(__name__)

WARMUP_STEP_COUNT, PROFILED_STEP_COUNT = 10, 5


class ProfileHook(TrainingHook):
    @override
    @contextlib.contextmanager
    def enter_stage(self, context: TrainingContext) -> Iterator[None]:
        # The warm-up is shortened if few steps remain.
        self.steps = context.steps[: WARMUP_STEP_COUNT + PROFILED_STEP_COUNT][-PROFILED_STEP_COUNT:]
        with contextlib.ExitStack() as self.trace:  # an error ends the trace too
            yield

    @override
    def before_step(self, context: TrainingContext) -> None:
        if context.step == self.steps[0]:
            trace = jax.profiler.trace(
                get_log_directory(context.directory), create_perfetto_trace=True
            )
            location = context.directory / "plugins/profile"
            self.trace.callback(log.info, "%s: its profile is in %s", context.stage_name, location)
            with context.measure_time("paused"):
                self.trace.enter_context(trace)

    @override
    def is_due(self, context: TrainingContext) -> bool:
        return context.step == self.steps[-1]

    @override
    def after_step(self, context: TrainingContext) -> None:
        self.trace.close()
