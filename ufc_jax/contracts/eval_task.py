"""The interfaces that `evaluate` measures: image generators, and image-text encoders."""

import abc
from collections.abc import Sequence

import numpy as np

GeneratedBatch = tuple[np.ndarray, dict[str, np.ndarray]]  # uint8 images, and per-image metrics


class EvalTask(abc.ABC):
    """One row of a table: a way to generate an image for each held-out example."""

    is_random = True  # if so, it is timed and measured with each seed

    @abc.abstractmethod
    def generate_batch(
        self, captions: Sequence[str], real_images: np.ndarray, seed: int
    ) -> GeneratedBatch: ...

    def compute_totals(self) -> dict[str, float]:
        """Returns metrics that aggregate over all batches generated so far."""
        return {}


EvalTaskTables = dict[str, dict[str, EvalTask]]  # by title and row; equal tasks run once


class ImageTextMatcher(abc.ABC):
    """Embeds images and captions in one space, for R-precision."""

    @abc.abstractmethod
    def embed_captions(self, captions: Sequence[str]) -> np.ndarray: ...

    @abc.abstractmethod
    def embed_images(self, images: np.ndarray, pooled: dict[str, np.ndarray]) -> np.ndarray:
        """Embeds uint8 `images` [n, height, width, 3].

        `pooled` holds their precomputed Inception features, by the network's fingerprint.
        """
