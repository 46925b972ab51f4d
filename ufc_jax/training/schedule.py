"""The learning rate schedule and the start of delayed losses, which survive changes to `steps`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike
from ml_collections import ConfigDict

from ufc_jax.storage.records import StepTarget

REWARMUP_FRACTION = 0.1  # of the added steps, for a stage without `warmup_steps`


def get_start_step(stage_config: ConfigDict, start_fraction: float) -> int:
    return round(start_fraction * stage_config.steps)


def adjust_start_fraction(start_fraction: float, targets: Sequence[StepTarget]) -> float:
    """Returns 0 if the loss started before `steps` was changed, so that it stays enabled."""
    for target, next_target in itertools.pairwise(targets):
        if round(start_fraction * target.steps) < next_target.start_step:
            return 0.0
    return start_fraction


class LearningRateSchedule(NamedTuple):
    """Linear warm-up, a constant rate, and linear decay, so that a run can be extended.

    The fields are inputs of the compiled step, so new values need no compilation.
    """

    peak_rate: ArrayLike = np.float32(0)
    end_step: ArrayLike = np.int32(1)
    warmup_slope: ArrayLike = np.float32(1)
    decay_slope: ArrayLike = np.float32(1)
    start_step: ArrayLike = np.int32(0)
    start_scale: ArrayLike = np.float32(0)  # the fraction of `peak_rate` before `start_step`

    @classmethod
    def from_config(
        cls, stage_config: ConfigDict, targets: Sequence[StepTarget] = ()
    ) -> LearningRateSchedule:
        """Returns the last target's schedule. Each one starts at its predecessor's last rate."""
        schedule, peak_rate = cls(), np.float32(stage_config.learning_rate)
        for start, end in targets or [StepTarget(0, stage_config.steps)]:
            scale = float(schedule.get_scale(jnp.int32(start - 1))) if start else 0.0
            rewarmup_steps = REWARMUP_FRACTION * (end - start) if start else 0
            warmup_steps = stage_config.get("warmup_steps", 0) or rewarmup_steps
            decay_steps = stage_config.get("decay_share", 0) * end
            decay_steps = min(decay_steps, (end - start) / scale) if scale else decay_steps
            warmup, decay = (1 / np.float32(max(x, 1)) for x in (warmup_steps, decay_steps))
            schedule = cls(
                peak_rate, np.int32(end), warmup, decay, np.int32(start), np.float32(scale)
            )
        return schedule

    def get_scale(self, step: Array) -> Array:
        """Returns the learning rate as a fraction of `peak_rate`."""
        warmup = self.start_scale + (step + 1 - self.start_step) * self.warmup_slope
        return jnp.minimum(1, jnp.minimum(warmup, (self.end_step - step) * self.decay_slope))

    def get_learning_rate(self, step: Array) -> Array:
        return self.get_scale(step) * self.peak_rate
