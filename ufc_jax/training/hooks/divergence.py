"""Stops a stage whose metrics are not finite, or whose loss has exploded."""

import collections
import math
import statistics
from collections.abc import Mapping
from typing import override

from clu.metrics import Average

from ufc_jax.errors import make_divergence_error
from ufc_jax.training.hooks.base import TrainingContext, TrainingHook

WINDOW_STEPS = 20  # of the median loss, which ignores short spikes
GROWTH_LIMIT = 10  # times the first loss, or times 1 if that is larger


class DivergenceHook(TrainingHook):
    def __init__(self, loss_may_grow: bool) -> None:
        self.loss_may_grow, self.first_loss = loss_may_grow, 0.0
        self.losses = collections.deque[float](maxlen=WINDOW_STEPS)

    @override
    def on_step_metrics(
        self, context: TrainingContext, step: int, metrics: Mapping[str, Average]
    ) -> None:
        for name, average in metrics.items():
            if not math.isfinite(average.total):
                raise make_divergence_error(context.stage_name, f"'{name}' is not finite", step)
        if "loss" in metrics and not self.loss_may_grow:
            loss = float(metrics["loss"].total)
            self.first_loss = self.first_loss if self.losses else loss
            self.losses.append(loss)
            median = statistics.median_low(self.losses)
            if median > GROWTH_LIMIT * max(abs(self.first_loss), 1):
                cause = f"the loss has diverged from {self.first_loss:.3g} to {median:.3g}"
                raise make_divergence_error(context.stage_name, cause, step)
