import numpy as np
import pytest
from scipy.linalg import sqrtm
from scipy.special import softmax
from scipy.stats import entropy

from ufc_jax import UserError, metrics

rng = np.random.default_rng(0)
A, B = rng.standard_normal((300, 12)) @ rng.standard_normal((12, 12)), rng.random((200, 12))


def accumulate_statistics(features, batch_size):
    statistics = metrics.Statistics()
    for batch in np.split(features, range(batch_size, len(features), batch_size)):
        statistics.add(batch, logits=batch)
    return statistics


def test_fid_matches_the_textbook_formula():
    a, b = np.cov(A.T), np.cov(B.T)
    expected = np.square(A.mean(0) - B.mean(0)).sum() + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert metrics.frechet_distance(A, B) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("image_count", [2, 10])
def test_fid_with_fewer_images_than_features(image_count):
    features = np.float32(rng.random((image_count, 512)))
    assert 0 <= metrics.frechet_distance(features, features) < 1e-6
    assert metrics.frechet_distance(features, features + 1) == pytest.approx(512, rel=1e-5)
    assert metrics.frechet_distance(np.ones((3, 4)), np.zeros((3, 4))) == 4


def test_kid_matches_a_loop():
    def average_kernel(xs, ys):
        return np.mean([(x @ y / 12 + 1) ** 3 for x in xs for y in ys if x is not y])

    a, b = list(A[:9]), list(B[:7])
    expected = average_kernel(a, a) + average_kernel(b, b) - 2 * average_kernel(a, b)
    assert metrics.kernel_distance(a, b) == pytest.approx(expected)


def test_inception_score_is_the_exponential_of_the_mean_kl_divergence():
    probabilities = softmax(A, axis=1)
    expected = np.exp(np.mean([entropy(row, probabilities.mean(0)) for row in probabilities]))
    assert accumulate_statistics(A, 64).inception_score() == pytest.approx(expected)


@pytest.mark.parametrize("batch_size", [1, 7, 128])
def test_statistics_are_independent_of_batch_size_and_bounded(batch_size, monkeypatch):
    monkeypatch.setattr("ufc_jax.metrics.distributions.KID_SAMPLE_SIZE", 50)
    a, b = accumulate_statistics(A, batch_size), accumulate_statistics(B, batch_size)
    expected = metrics.compare(accumulate_statistics(A, 300), accumulate_statistics(B, 200))
    assert metrics.compare(a, b) == pytest.approx(expected, rel=1e-9)
    assert (a.count, len(a.sample)) == (300, 50)
    assert 15 < np.isin(a.sample[:, 0], A[150:, 0]).sum() < 35  # about half from the second half


def test_single_image_is_rejected():
    with pytest.raises(UserError, match="at least two"):
        metrics.frechet_distance(A[:1], B)
