"""FID, KID and the Inception Score, computed from features in float64 on the host."""

import dataclasses
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ufc_jax.errors import UserError

KID_SAMPLE_SIZE = 4096


def _compute_entropy(probabilities: np.ndarray) -> float:
    return float(-np.sum(probabilities * np.log(probabilities.clip(1e-300))))


def _check_counts(*counts: int) -> None:
    if min(counts) < 2:
        raise UserError(f"FID and KID need at least two images in each set, not {min(counts)}.")


@dataclasses.dataclass
class Statistics:
    """Accumulates what FID, KID and IS need from a set of images, in constant memory.

    Create it with no arguments, `add` each batch, and pass two of them to `compare`.

    Attributes:
        count: The number of images added.
        feature_sum: The sum of their features.
        outer_product_sum: The sum of their features' outer products.
        probability_sum: The sum of their class probabilities.
        entropy_sum: The sum of those probabilities' entropies.
        sample: The features of up to 4,096 uniformly sampled images, for KID.
    """

    count: int = 0
    feature_sum: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))
    outer_product_sum: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))
    probability_sum: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))
    entropy_sum: float = 0.0
    sample: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))

    def add(self, features: ArrayLike, logits: ArrayLike | None = None) -> Self:
        """Adds a batch of images.

        Args:
            features: An array [n, width].
            logits: Class logits [n, classes]. Only the Inception Score needs them.

        Returns:
            This object.

        Raises:
            UserError: If `features` is not a matrix of finite values.
        """
        rows = np.asarray(features, np.float64)
        if rows.ndim != 2 or not np.isfinite(rows).all():
            raise UserError(
                f"features must be a finite array [n, width], but it has shape {rows.shape} and"
                f" {np.sum(~np.isfinite(rows))} non-finite values."
            )
        self.feature_sum = self.feature_sum + rows.sum(0)
        self.outer_product_sum = self.outer_product_sum + rows.T @ rows
        if free_count := max(KID_SAMPLE_SIZE - self.count, 0):
            self.sample = np.vstack([self.sample.reshape(-1, rows.shape[1]), rows[:free_count]])
        # Reservoir sampling, seeded by each row's index so that the batch size has no effect.
        for index, row in enumerate(rows[free_count:], self.count + free_count):
            if (slot := np.random.default_rng(index).integers(index + 1)) < KID_SAMPLE_SIZE:
                self.sample[slot] = row
        if logits is not None:
            from scipy.special import softmax  # slow to import

            probabilities = softmax(np.asarray(logits, np.float64), axis=1)
            self.probability_sum = self.probability_sum + probabilities.sum(0)
            self.entropy_sum += _compute_entropy(probabilities)
        self.count += len(rows)
        self.__dict__.pop("_covariance_factor", None)
        return self

    @cached_property
    def _covariance_factor(self) -> np.ndarray:
        """A matrix R with at most `count` columns, such that R @ R.T is the covariance."""
        _check_counts(self.count)
        if self.count <= min(self.sample.shape):  # `sample` has every row, so center those
            return (self.sample - self.feature_sum / self.count).T / np.sqrt(self.count - 1)
        scatter = self.outer_product_sum - np.outer(self.feature_sum, self.feature_sum) / self.count
        eigenvalues, eigenvectors = np.linalg.eigh(scatter / (self.count - 1))
        is_nonzero = eigenvalues > 1e-13 * np.trace(self.outer_product_sum) / self.count
        return eigenvectors[:, is_nonzero] * np.sqrt(eigenvalues[is_nonzero])

    def inception_score(self) -> float:
        """Returns the Inception Score of the logits added so far, as a single split."""
        marginal_entropy = _compute_entropy(self.probability_sum / self.count)
        return float(np.exp(marginal_entropy - self.entropy_sum / self.count))


def _compute_frechet_distance(a: Statistics, b: Statistics) -> float:
    factor_a, factor_b = a._covariance_factor, b._covariance_factor
    # The trace of sqrt(AB) is the sum of these singular values, which are real at any rank.
    trace_sqrt = np.linalg.svd(factor_a.T @ factor_b, compute_uv=False).sum()
    covariance_term = np.square(factor_a).sum() + np.square(factor_b).sum() - 2 * trace_sqrt
    mean_term = np.square(a.feature_sum / a.count - b.feature_sum / b.count).sum()
    return max(float(mean_term + covariance_term), 0.0)


def frechet_distance(features_a: ArrayLike, features_b: ArrayLike) -> float:
    """Computes the Fréchet distance between Gaussians fitted to two sets of features.

    Args:
        features_a: An array [n, width].
        features_b: An array [m, width].

    Returns:
        The squared distance. For Inception's features, this is FID.

    Raises:
        UserError: If a set has fewer than two rows, or a value that is not finite.
    """
    return _compute_frechet_distance(Statistics().add(features_a), Statistics().add(features_b))


def kernel_distance(features_a: ArrayLike, features_b: ArrayLike) -> float:
    """Computes the squared maximum mean discrepancy of two sets, with the cubic kernel.

    Args:
        features_a: An array [n, width].
        features_b: An array [m, width].

    Returns:
        An unbiased estimate, which can be slightly negative. For Inception's features, this is KID.

    Raises:
        UserError: If a set has fewer than two rows.
    """
    a, b = np.asarray(features_a, np.float64), np.asarray(features_b, np.float64)
    _check_counts(len(a), len(b))

    def apply_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x @ y.T / x.shape[1] + 1) ** 3

    def average_within_set(x: np.ndarray) -> float:
        values = apply_kernel(x, x)
        return (values.sum() - values.trace()) / (len(x) * (len(x) - 1))

    return float(average_within_set(a) + average_within_set(b) - 2 * apply_kernel(a, b).mean())


def compare(real: Statistics, generated: Statistics) -> dict[str, float]:
    """Computes FID, KID and the Inception Score from accumulated statistics.

    Args:
        real: The statistics of the real images.
        generated: The statistics of the generated images, including their logits.

    Returns:
        A dict with the keys "fid", "kid" and "inception_score".

    Raises:
        UserError: If a set has fewer than two images.
    """
    return {
        "fid": _compute_frechet_distance(real, generated),
        "kid": kernel_distance(real.sample, generated.sample),
        "inception_score": generated.inception_score(),
    }
