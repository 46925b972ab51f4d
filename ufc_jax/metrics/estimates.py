"""Confidence intervals by the jackknife: a metric is recomputed without each tenth of the data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

GROUP_COUNT = 10
STUDENT_T_95 = 2.262  # two-sided, for GROUP_COUNT - 1 degrees of freedom

# Maps the size of a set to a boolean mask of the examples in one jackknife replicate.
MaskFn = Callable[[int], np.ndarray]


class Estimate(float):
    """A metric's value, with its jackknife replicates."""

    replicates: np.ndarray

    def __new__(cls, value: float, replicates: ArrayLike = ()) -> Self:
        self = super().__new__(cls, value)
        self.replicates = np.asarray(replicates, float)
        return self

    @property
    def margin(self) -> float | None:
        """The half-width of the 95% confidence interval, or None without finite replicates."""
        if not (len(self.replicates) and np.isfinite(self.replicates).all()):
            return None
        return STUDENT_T_95 * float(np.sqrt((GROUP_COUNT - 1) * self.replicates.var()))


def _get_replicates(value: float) -> np.ndarray:
    replicates = getattr(value, "replicates", ())
    return np.asarray(replicates) if len(replicates) else np.full(GROUP_COUNT, np.nan)


def estimate_with_jackknife(
    compute_metrics: Callable[[MaskFn], Mapping[str, float]], example_count: int
) -> dict[str, float]:
    """Returns an Estimate of each metric. Fewer than GROUP_COUNT examples give no interval."""

    def compute_without(group: int) -> Mapping[str, float]:
        return compute_metrics(lambda size: np.arange(size) % GROUP_COUNT != group)

    replicates = [*map(compute_without, range(GROUP_COUNT if example_count >= GROUP_COUNT else 0))]
    return {
        name: Estimate(value, [replicate[name] for replicate in replicates])
        for name, value in compute_without(group=-1).items()
    }


def estimate_means(**per_example_values: ArrayLike) -> dict[str, float]:
    """Returns an Estimate of the mean of each keyword argument."""
    arrays = {name: np.asarray(values, float) for name, values in per_example_values.items()}
    return estimate_with_jackknife(
        lambda get_mask: {name: x[get_mask(len(x))].mean() for name, x in arrays.items()},
        example_count=min(map(len, arrays.values()), default=0),
    )


def estimate_sample_mean(values: Sequence[float]) -> Estimate:
    """Averages a few measurements, with synthetic replicates that have their standard error."""
    mean, standard_error = np.mean(values), np.std(values, ddof=1) / np.sqrt(len(values))
    deviations = standard_error * np.resize([1, -1], GROUP_COUNT) / np.sqrt(GROUP_COUNT - 1)
    return Estimate(float(mean), mean + deviations)


def average_estimates(values: Sequence[float]) -> Estimate:
    return Estimate(float(np.mean(values)), np.mean([*map(_get_replicates, values)], axis=0))


def subtract_estimates(a: float, b: float) -> Estimate:
    """Returns the paired difference of two estimates that were computed on the same examples."""
    return Estimate(a - b, _get_replicates(a) - _get_replicates(b))
