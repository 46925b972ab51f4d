"""Scorers for `evaluate` and `score`. Each holds reference features and maps others to metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from ufc_jax import metrics
from ufc_jax.contracts.eval_task import ImageTextMatcher
from ufc_jax.data.batches import load_pixels, split_into_chunks
from ufc_jax.data.dataset import Example, get_first_captions
from ufc_jax.evaluation.networks import LoadImagesFn
from ufc_jax.metrics.estimates import MaskFn, estimate_means, estimate_with_jackknife
from ufc_jax.metrics.pairs import MAX_PSNR
from ufc_jax.metrics.realism import NearestNeighborIndex, compute_copy_threshold
from ufc_jax.metrics.report import Metrics
from ufc_jax.metrics.retrieval import compute_retrieval_probabilities
from ufc_jax.parallel.batched_inference import concatenate_batches
from ufc_jax.settings.common import get_resize_options
from ufc_jax.visualization.image_grid import GridCell, GridSection

MATCH_COUNT = 8  # per section of nearest.png


def compute_pair_metrics(
    real: np.ndarray, generated: np.ndarray, vgg: str
) -> dict[str, np.ndarray]:
    return {
        "lpips": metrics.lpips(real, generated, vgg),
        "psnr": np.minimum(metrics.psnr(real, generated), MAX_PSNR),
        "ssim": metrics.ssim(real, generated),
    }


class InceptionScorer:
    """Computes FID, KID and IS against `real_features`."""

    def __init__(self, real_features: np.ndarray) -> None:
        self.real_features = real_features
        self.real_statistics: dict[bytes, metrics.Statistics] = {}  # keyed by jackknife mask

    def __call__(self, features: np.ndarray, logits: np.ndarray) -> Metrics:
        def compute_metrics(get_mask: MaskFn) -> Metrics:
            mask, real_mask = get_mask(len(features)), get_mask(len(self.real_features))
            if (key := real_mask.tobytes()) not in self.real_statistics:
                self.real_statistics[key] = metrics.Statistics().add(self.real_features[real_mask])
            generated = metrics.Statistics().add(features[mask], logits[mask])
            return metrics.compare(self.real_statistics[key], generated)

        return estimate_with_jackknife(compute_metrics, min(len(features), len(self.real_features)))


class RPrecisionScorer:
    """Computes R-precision on the captions of `examples`. `matchers` is keyed by metric name."""

    def __init__(self, matchers: dict[str, ImageTextMatcher], examples: Sequence[Example]) -> None:
        self.matchers, self.examples, self.captions = (
            matchers,
            examples,
            get_first_captions(examples),
        )
        self.caption_embeddings = {k: x.embed_captions(self.captions) for k, x in matchers.items()}

    def embed_images(self, images: np.ndarray, pooled: dict[str, np.ndarray]) -> dict[str, Any]:
        return {key: x.embed_images(images, pooled) for key, x in self.matchers.items()}

    def __call__(self, image_embeddings: dict[str, np.ndarray]) -> Metrics:
        probabilities = {
            key: compute_retrieval_probabilities(image_embeddings[key], embeddings, self.captions)
            for key, embeddings in self.caption_embeddings.items()
        }
        return estimate_means(**probabilities)

    def score_real_images(self, data_config: ConfigDict) -> Metrics:
        chunks = split_into_chunks(self.examples, 64)
        batches = (load_pixels(chunk, *get_resize_options(data_config)) for chunk in chunks)
        return (
            self(concatenate_batches(self.embed_images(x, {}) for x in batches))
            if self.matchers
            else {}
        )


class NearestMatch(NamedTuple):
    distance: float
    generated: Any  # an image, or the Example that has it
    training_index: int


class CopyDetector:
    """Finds images whose features are closer to a training image's than 99% of real images' are.

    The threshold is calibrated on `held_out_features`, or if that is None, on each training image's
    distance to the nearest other one.
    """

    def __init__(
        self,
        training_examples: Sequence[Example],
        training_features: np.ndarray,
        held_out_features: np.ndarray | None,
    ) -> None:
        self.training_examples, self.training_features = training_examples, training_features
        self.index = NearestNeighborIndex(training_features)
        queries, rank = (
            (training_features, 1) if held_out_features is None else (held_out_features, 0)
        )
        self.threshold = compute_copy_threshold(self.index.find_neighbors(queries, rank)[1])

    def __call__(self, features: np.ndarray) -> Metrics:
        return estimate_means(copies=self.index.find_neighbors(features)[1] < self.threshold)

    def find_matches(self, features: np.ndarray, generated: Any) -> list[NearestMatch]:
        """Returns the MATCH_COUNT items of `generated` that are closest to a training image."""
        indices, distances = self.index.find_neighbors(features)
        closest = np.argsort(distances)[:MATCH_COUNT]
        return [NearestMatch(distances[i], generated[i], indices[i]) for i in closest]

    def make_grid_section(
        self, title: str, matches: Sequence[NearestMatch], load_images: LoadImagesFn
    ) -> GridSection:
        cells = []
        for distance, generated, index in matches:
            (real,) = load_images([example := self.training_examples[index]])
            label, is_copy = f"generated, distance {distance:.2f}", bool(distance < self.threshold)
            cells.append(GridCell(Image.fromarray(generated), label, is_copy))
            cells.append(GridCell(Image.fromarray(real), example.name))
        return f"{title}: the images closest to a training image. Copies are outlined.", cells
