"""Stops all hosts at the same step on SIGINT, SIGTERM or an unreadable image."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import override

from ufc_jax.errors import Stopped, UserError
from ufc_jax.parallel.collectives import all_reduce_max
from ufc_jax.training.hooks.base import DATA_ERROR_SIGNAL, TrainingContext, TrainingHook


class StopSignalHook(TrainingHook):
    """Must follow `CheckpointHook`, which saves the step that this hook stops at."""

    @override
    @contextlib.contextmanager
    def enter_stage(self, context: TrainingContext) -> Iterator[None]:
        def handle_signal(number: int, _: object) -> None:
            context.local_stop_signal = number

        is_main_thread = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread else ():
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
            yield
        # A signal can arrive during the final evaluation or checkpoint.
        if stop_signal := all_reduce_max(context.local_stop_signal):
            message = f"Finished {context.stage_name}. The same command runs the remaining stages."
            raise Stopped(message, stop_signal)

    @override
    def is_due(self, context: TrainingContext) -> bool:
        return context.stop_signal > 0

    @override
    def after_step(self, context: TrainingContext) -> None:
        status = f"Saved {context.stage_name} at step {context.step}."
        if context.stop_signal == DATA_ERROR_SIGNAL:
            cause = context.data_error or "Another host could not read its data."
            raise UserError(f"{cause}\n{status} Restore the file to resume.")
        raise Stopped(f"{status} The same command resumes.", context.stop_signal)
