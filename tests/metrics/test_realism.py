"""Each realism metric detects its failure mode, and its confidence interval is calibrated."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from ufc_jax import UserError, metrics
from ufc_jax.evaluation.scorers import CopyDetector
from ufc_jax.metrics.estimates import estimate_means
from ufc_jax.metrics.features import normalize_rows
from ufc_jax.metrics.realism import RealismScorer

TRAINING, HELD_OUT, NOVEL = np.random.default_rng(0).normal(1, 1, (3, 400, 16))


def test_mode_collapse_has_high_precision_and_no_coverage():
    novel, collapsed = map(RealismScorer(TRAINING), (NOVEL, TRAINING[[0] * 400]))
    assert collapsed["precision"] == 1 and collapsed["coverage"] < 0.05 < 0.9 < novel["coverage"]
    assert abs(novel["dinov2_kernel"]) < novel["dinov2_kernel"].margin < collapsed["dinov2_kernel"]


def test_precision_and_coverage_on_a_line():
    real, generated = [[0], [1], [10], [12]], [[0.5], [5], [13]]
    assert metrics.precision_and_coverage(real, generated, 1) == pytest.approx((2 / 3, 3 / 4))
    with pytest.raises(UserError, match="neighbor_count=5"):
        metrics.precision_and_coverage(real, generated)


def test_kernel_distance_matches_a_loop():
    a, b = [*normalize_rows(TRAINING[:12])], [*normalize_rows(NOVEL[:9] - 1)]
    bandwidth = np.median(cdist(a, a))

    def average_kernel(xs, ys):
        squares = np.array([np.sum((x - y) ** 2) for x in xs for y in ys if x is not y])
        return np.exp(-squares / bandwidth**2).mean()

    expected = average_kernel(a, a) + average_kernel(b, b) - 2 * average_kernel(a, b)
    assert RealismScorer(TRAINING[:12])(NOVEL[:9] - 1)["dinov2_kernel"] == pytest.approx(expected)


@pytest.mark.parametrize("held_out", [HELD_OUT, None])
def test_training_images_are_copies_and_novel_images_are_not(held_out):
    detector, perturbed = CopyDetector([], TRAINING, held_out), TRAINING + (NOVEL - 1) / 20
    assert detector(TRAINING)["copies"] == detector(perturbed)["copies"] == 1
    assert detector(NOVEL)["copies"] < 0.04
    (match,) = detector.find_matches(TRAINING[[7]], ["image"])
    assert (match.generated, match.training_index) == ("image", 7)


def test_interval_of_a_mean_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    estimates = [estimate_means(x=rng.exponential(size=200))["x"] for _ in range(400)]
    assert 0.92 < np.mean([abs(x - 1) < x.margin for x in estimates]) < 0.98
    assert estimate_means(x=[1, 2, 3])["x"].margin is None


def test_interval_of_the_kernel_distance_is_calibrated():
    rng = np.random.default_rng(0)
    estimates = [
        RealismScorer(rng.normal(1, 1, (120, 8)))(rng.normal(0.5, 1, (60, 8)))["dinov2_kernel"]
        for _ in range(100)
    ]
    assert np.mean([abs(x - np.mean(estimates)) < x.margin for x in estimates]) > 0.88
    assert np.mean([x.margin for x in estimates]) < 3.5 * np.std(estimates)


def test_best_match_equals_an_exhaustive_search():
    image, patch = (np.random.default_rng(n).integers(256, size=(n, n + 1, 3)) for n in (9, 4))
    windows = np.lib.stride_tricks.sliding_window_view(image, patch.shape)
    squared_error = np.square(windows - patch).mean((3, 4, 5)).min()
    assert metrics.best_match(patch, image) == pytest.approx(10 * np.log10(255**2 / squared_error))
