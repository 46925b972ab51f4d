"""Shows a progress bar, and logs the training metrics' means and the throughput."""

import collections
import contextlib
import logging
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import override

from clu.metrics import Average
from tqdm import tqdm

from ufc_jax.console import make_progress_bar
from ufc_jax.parallel import devices
from ufc_jax.parallel.collectives import is_primary_host
from ufc_jax.training.hooks.base import TrainingContext, TrainingHook
from ufc_jax.training.peak_rates import get_peak_flops

log = logging.getLogger(__name__)

THROUGHPUT_FORMATS = {
    "examples_per_second": "{:,.1f} examples/s",
    "share_of_peak": "{:.0%} of peak",
    "data_wait": "{:.0%} data wait",
    "peak_memory_gb": "{:.1f} GB",
}


class ProgressHook(TrainingHook):
    """Logs a row every `log_every` steps."""

    @override
    @contextlib.contextmanager
    def enter_stage(self, context: TrainingContext) -> Iterator[None]:
        self.peak_flops = get_peak_flops(context.mesh.devices.flat[0].device_kind)
        self.batch_size, self.paused_seconds = context.stage_config.get("batch_size", 0), 0.0
        options = {"initial": context.step, "total": context.stage_config.steps, "unit": "step"}
        with make_progress_bar(None, context.stage_name, is_primary_host(), **options) as self.bar:
            self._start_interval(context)
            yield

    def _start_interval(self, context: TrainingContext) -> None:
        self.averages: dict[str, list[Average]] = collections.defaultdict(list)
        self.start_step, self.start_time = context.step, context.training_seconds
        self.start_data_wait, self.flop_count = context.durations["data_wait"], 0.0

    @override
    def before_step(self, context: TrainingContext) -> None:
        if self.paused_seconds != context.durations["paused"]:
            self.paused_seconds = context.durations["paused"]
            self.bar.unpause()

    @override
    def on_step_metrics(
        self, context: TrainingContext, step: int, metrics: Mapping[str, Average]
    ) -> None:
        padding = float(metrics["padding"].total) if "padding" in metrics else 0
        self.flop_count += context.step_flop_count * (1 - padding)
        self.bar.update()
        for name, average in metrics.items():
            self.averages[name].append(average)

    @override
    def is_due(self, context: TrainingContext) -> bool:
        return context.is_interval_end(context.stage_config.log_every)

    @override
    def after_step(self, context: TrainingContext) -> None:
        row = {name: float(reduce(Average.merge, x).compute()) for name, x in self.averages.items()}
        row |= self._compute_throughput(context)
        self._start_interval(context)
        context.log_metrics(row)
        formats = {"loss": "loss {:.3f}"} | (THROUGHPUT_FORMATS if self.batch_size else {})
        summary = ", ".join(text.format(row[name]) for name, text in formats.items() if name in row)
        self.bar.set_postfix_str(summary)
        if self.bar.disable:
            step, step_count = context.step, context.stage_config.steps
            time_left = tqdm.format_interval((step_count - step) / row["steps_per_second"])
            log.info(
                "%s %d/%d: %s, %s left", context.stage_name, step, step_count, summary, time_left
            )

    def _compute_throughput(self, context: TrainingContext) -> dict[str, float]:
        seconds = context.training_seconds - self.start_time
        steps_per_second = (context.step - self.start_step) / seconds
        throughput = {
            "steps_per_second": steps_per_second,
            "examples_per_second": steps_per_second * self.batch_size,
            "share_of_peak": self.flop_count / seconds / self.peak_flops,
            "data_wait": (context.durations["data_wait"] - self.start_data_wait) / seconds,
            "peak_memory_gb": devices.get_peak_memory() / 1e9,
        }
        if throughput["share_of_peak"] > 1:  # the measured peak is too low
            del throughput["share_of_peak"]
        return throughput
