"""Compares generated with real features: precision, coverage, kernel distance and copies."""

import numpy as np
from numpy.typing import ArrayLike

from ufc_jax.data.dataset import select_evenly_spaced
from ufc_jax.errors import UserError
from ufc_jax.metrics.distributions import frechet_distance
from ufc_jax.metrics.estimates import MaskFn, estimate_with_jackknife
from ufc_jax.metrics.features import normalize_rows

NEIGHBOR_COUNT = 5
MAX_GENERATED_COUNT = 4096  # these are compared with up to twice as many real images
COPY_QUANTILE = 0.01  # the fraction of held-out real images that count as copies
ROUNDING_DISTANCE = 1e-3  # bounds the distance between the features of identical images


def _compute_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T
    return np.sqrt(squares.clip(0, out=squares), out=squares)


def _compute_radii(real_distances: np.ndarray, neighbor_count: int) -> np.ndarray:
    if len(real_distances) <= neighbor_count:
        raise UserError(
            f"Precision and coverage need more than neighbor_count={neighbor_count} real images,"
            f" but got {len(real_distances)}."
        )
    return np.partition(real_distances, neighbor_count, axis=1)[:, neighbor_count]


def precision_and_coverage(
    real: ArrayLike, generated: ArrayLike, neighbor_count: int = NEIGHBOR_COUNT
) -> tuple[float, float]:
    """Computes precision and coverage as in Naeem et al. (2020).

    Args:
        real: The real images' features [n, width].
        generated: The generated images' features [m, width].
        neighbor_count: A real image's neighborhood extends to this many other real images.

    Returns:
        The fraction of generated images inside any neighborhood, and the fraction of neighborhoods
        that contain a generated image.

    Raises:
        UserError: If `real` has no more than `neighbor_count` rows.
    """
    real, generated = np.asarray(real, np.float64), np.asarray(generated, np.float64)
    radii = _compute_radii(_compute_distances(real, real), neighbor_count)
    is_near = _compute_distances(generated, real) < radii
    return float(is_near.any(1).mean()), float(is_near.any(0).mean())


def _average_off_diagonal(kernel: np.ndarray, mask: np.ndarray) -> float:
    return (mask @ kernel @ mask - kernel.diagonal() @ mask) / (mask.sum() * (mask.sum() - 1))


class RealismScorer:
    """Compares DINOv2 features with real ones. Only the Fréchet distance uses unnormalized rows."""

    def __init__(self, real_features: np.ndarray) -> None:
        self.real_features = np.array(
            select_evenly_spaced(real_features, 2 * MAX_GENERATED_COUNT), float
        )
        self.real = normalize_rows(self.real_features)
        distances = _compute_distances(self.real, self.real)
        self.radii = _compute_radii(distances, min(NEIGHBOR_COUNT, len(distances) - 1))
        self.bandwidth = max(float(np.median(distances)), ROUNDING_DISTANCE)
        self.real_kernel = self._apply_kernel(distances)

    def _apply_kernel(self, distances: np.ndarray) -> np.ndarray:
        return np.exp(-np.square(distances / self.bandwidth))

    def __call__(self, features: np.ndarray) -> dict[str, float]:
        features = np.array(select_evenly_spaced(features, MAX_GENERATED_COUNT), float)
        generated = normalize_rows(features)
        distances = _compute_distances(generated, self.real)
        is_near, cross_kernel = distances < self.radii, self._apply_kernel(distances)
        generated_kernel = self._apply_kernel(_compute_distances(generated, generated))

        def compute_metrics(get_mask: MaskFn) -> dict[str, float]:
            mask, real_mask = get_mask(len(generated)), get_mask(len(self.real))
            real_term = _average_off_diagonal(self.real_kernel, real_mask)
            generated_term = _average_off_diagonal(generated_kernel, mask)
            cross_term = mask @ cross_kernel @ real_mask / (mask.sum() * real_mask.sum())
            return {
                "dinov2_frechet": frechet_distance(self.real_features[real_mask], features[mask]),
                "dinov2_kernel": real_term + generated_term - 2 * cross_term,
                "precision": is_near[mask].any(1).mean(),
                "coverage": is_near[mask][:, real_mask].any(0).mean(),
            }

        return estimate_with_jackknife(compute_metrics, min(len(generated), len(self.real)))


class NearestNeighborIndex:
    """Exact nearest-neighbor search over L2-normalized features."""

    def __init__(self, features: np.ndarray) -> None:
        self.keys = normalize_rows(features)

    def find_neighbors(self, features: np.ndarray, rank: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index and distance of each row's neighbor. `rank=1` skips the nearest."""
        queries = normalize_rows(features)
        chunks = np.array_split(queries, -(-len(queries) // 256))  # bounds the memory
        indices = np.concatenate(
            [np.argpartition(-(x @ self.keys.T), rank)[:, rank] for x in chunks]
        )
        return indices, np.linalg.norm(queries - self.keys[indices], axis=1)


def compute_copy_threshold(held_out_distances: np.ndarray) -> float:
    """Returns the distance to a training image that only 1% of held-out images fall below."""
    return max(np.quantile(held_out_distances, COPY_QUANTILE), ROUNDING_DISTANCE)
