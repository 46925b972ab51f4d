"""Sizes stage two's microbatches from the distribution of its rows' lengths."""

import itertools
import math
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from ufc_jax.nets.attention import round_capacity
from ufc_jax.training.gradient_accumulation import MicrobatchShape
from ufc_jax.ufc_bert.masking import CONTROL_MIXES
from ufc_jax.ufc_bert.sequence import SPECIAL_TOKEN_COUNT, SequenceSpec
from ufc_jax.ufc_bert.settings import MAX_REFERENCES

# Standard deviations of spare capacity: a step rarely needs an extra microbatch.
MARGIN_STDDEVS = 3
MASKED_FRACTION_MEAN, MASKED_FRACTION_VARIANCE = 0.56, 0.09  # of `sample_mask`


class Moments(NamedTuple):
    mean: float
    variance: float

    def compute_sum_bound(self, count: float) -> float:
        """Returns a value that the sum of `count` samples rarely exceeds."""
        return count * self.mean + MARGIN_STDDEVS * math.sqrt(count * self.variance)

    def apply_probability(self, probability: float) -> Moments:
        """Returns the moments of a variable that is this one with `probability`, else 0."""
        mean = probability * self.mean
        return Moments(mean, probability * (self.variance + self.mean**2) - mean**2)


def estimate_logit_capacity(layout: SequenceSpec, example_count: float) -> int:
    """Returns a bound on the masked tokens of `example_count` examples, and at least one target."""
    fractions = Moments(MASKED_FRACTION_MEAN, MASKED_FRACTION_VARIANCE)
    return layout.target_length * math.ceil(fractions.compute_sum_bound(example_count))


def estimate_control_length(layout: SequenceSpec, caption_lengths: np.ndarray) -> Moments:
    """Estimates the number of control tokens that `sample_controls` gives an example."""
    sides = (range(1, side + 1) for side in layout.reference_grid)
    areas = 1 + np.prod([*itertools.product(*sides)], axis=1)  # each with a separator
    counts = np.arange(1, MAX_REFERENCES + 1)
    variance = counts.mean() * areas.var() + counts.var() * areas.mean() ** 2
    text = Moments(caption_lengths.mean() + layout.max_nodes, caption_lengths.var())
    references = Moments(counts.mean() * areas.mean() - 1, variance)
    probabilities = np.array([*CONTROL_MIXES.values()]) @ np.array([*CONTROL_MIXES])
    mean, variance = np.add(
        *map(Moments.apply_probability, (text, references), probabilities, strict=True)
    )
    return Moments(SPECIAL_TOKEN_COUNT + mean, variance)


def compute_microbatch_shape(
    stage_config: ConfigDict,
    layout: SequenceSpec,
    row_count: int,
    caption_lengths: np.ndarray | None,
) -> MicrobatchShape:
    """Returns the shape for `row_count` rows on the current mesh, with a capacity in tokens.

    `caption_lengths` is a sample from the dataset. If it is None, the mean length of the controls
    is assumed to be at most `control_length`.
    """
    if caption_lengths is None:
        mean, variance = estimate_control_length(layout, np.array([layout.text_length]))
        mean = min(mean, stage_config.control_length)
    else:
        mean, variance = estimate_control_length(layout, caption_lengths)
    row, count = Moments(layout.target_length + mean, variance), stage_config.accumulate or 1
    row_count //= max(jax.sharding.get_abstract_mesh().size, 1)
    unused = (count - 1) * row.mean / 2  # a microbatch ends between two rows
    capacity = max((row.compute_sum_bound(row_count) + unused) / count, layout.max_row_length)
    capacity = round_capacity(capacity, layout.max_row_length)
    return MicrobatchShape(min(capacity // layout.target_length, row_count), (capacity,), count)
