"""Computes the metrics of a task that generates one image for each held-out example."""

import collections
import logging
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from ufc_jax.console import make_progress_bar
from ufc_jax.contracts.eval_task import EvalTask
from ufc_jax.data.batches import load_pixels, split_into_chunks
from ufc_jax.data.dataset import Dataset, Example, get_first_captions, select_evenly_spaced
from ufc_jax.evaluation.networks import MetricNetworks, extract_features
from ufc_jax.evaluation.scorers import (
    MATCH_COUNT,
    CopyDetector,
    InceptionScorer,
    NearestMatch,
    RPrecisionScorer,
    compute_pair_metrics,
)
from ufc_jax.metrics.estimates import estimate_means, estimate_sample_mean
from ufc_jax.metrics.realism import RealismScorer
from ufc_jax.metrics.report import Metrics
from ufc_jax.metrics.text_alignment import TextAlignmentScorer
from ufc_jax.parallel.batched_inference import concatenate_batches
from ufc_jax.settings.common import get_resize_options

log = logging.getLogger(__name__)

CHUNK_SIZE = 64  # images per generation seed; fixed, so that no metric depends on `batch_size`
SEARCH_RATIO, MAX_SEARCH_COUNT = 20, 100_000  # of training images searched for copies
MIN_TIMED_BATCHES = 3


class TaskResult(NamedTuple):
    seed_metrics: list[Metrics]
    nearest_matches: list[NearestMatch]  # for the first seed


class Evaluator:
    """Holds the real images' features, and compares generated images with them.

    FID, KID and IS use the held-out images as the reference, as the papers do. The realism metrics
    use training images, so that the held-out images can serve as their baseline.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        training_set: Dataset,
        data_config: ConfigDict,
        networks: MetricNetworks,
        subset_size: int,
        batch_size: int,
    ) -> None:
        self.examples, self.training_set, self.data_config = examples, training_set, data_config
        self.networks, self.batch_size = networks, batch_size
        self.subset = select_evenly_spaced(examples, subset_size)
        self.inception_scorer = InceptionScorer(self._extract_real(networks.inception, examples)[0])
        self.realism_scorer, self.text_scorer = None, None
        self.get_copy_detector = cache(self._build_copy_detector)
        if networks.dinov2:
            self.held_out_features = self._extract_real(networks.dinov2, examples)
            detector = self.get_copy_detector(training_set)
            reference = detector.training_features if detector else self.held_out_features
            self.realism_scorer = RealismScorer(
                np.array(select_evenly_spaced(reference, 2 * len(examples)))
            )
        self.text_indices = select_evenly_spaced(
            [i for i, x in enumerate(examples) if x.captions], subset_size
        )
        if networks.siglip and len(self.text_indices) > 1:
            captions = get_first_captions(examples[index] for index in self.text_indices)
            self.text_scorer = TextAlignmentScorer(networks.siglip, captions)

    def load_images(self, examples: Sequence[Example]) -> np.ndarray:
        return load_pixels(examples, *get_resize_options(self.data_config))

    def _extract_real(self, network: Any, examples: Sequence[Example]) -> Any:
        return extract_features(network, examples, self.load_images)

    def _build_copy_detector(self, training_set: Dataset) -> CopyDetector | None:
        if not self.networks.dinov2 or len(training_set) < 2:
            return None
        count = min(SEARCH_RATIO * len(self.examples), MAX_SEARCH_COUNT)
        examples = select_evenly_spaced(training_set, count)
        features = self._extract_real(self.networks.dinov2, examples)
        return CopyDetector(examples, features, self.held_out_features)

    def _score_realism(self, features: np.ndarray, detector: CopyDetector | None) -> Metrics:
        assert self.realism_scorer
        return self.realism_scorer(features) | (detector(features) if detector else {})

    def measure_real_images(
        self, copy_detector: CopyDetector | None, r_precision: RPrecisionScorer
    ) -> Metrics:
        """Computes the baseline row, in which real images replace the generated ones."""
        metrics = r_precision.score_real_images(self.data_config)
        if len(examples := select_evenly_spaced(self.training_set, len(self.examples))) > 1:
            metrics |= self.inception_scorer(*self._extract_real(self.networks.inception, examples))
        if self.networks.dinov2:
            metrics |= self._score_realism(self.held_out_features, copy_detector)
        if self.text_scorer:
            examples = [self.examples[index] for index in self.text_indices]
            metrics |= self.text_scorer(self._extract_real(self.networks.siglip, examples))
        return metrics

    def measure_task(
        self,
        name: str,
        task: EvalTask,
        seed_count: int,
        copy_detector: CopyDetector | None,
        r_precision: RPrecisionScorer,
    ) -> TaskResult:
        results = []
        for seed in range(seed_count if task.is_random else 1):
            log.info("%s...", label := f"{name}, seed {seed}" if task.is_random else name)
            results.append(self._measure_seed(label, task, seed, copy_detector, r_precision))
        return TaskResult([metrics for metrics, _ in results], results[0][1])

    def _measure_seed(
        self,
        label: str,
        task: EvalTask,
        seed: int,
        copy_detector: CopyDetector | None,
        r_precision: RPrecisionScorer,
    ) -> tuple[Metrics, list[NearestMatch]]:
        """Generates the images a chunk at a time, and retains only their features."""
        networks, chunks = self.networks, split_into_chunks(range(len(self.examples)), CHUNK_SIZE)
        batches, text_indices = collections.defaultdict[str, list](list), {*self.text_indices}
        matches, timings = list[NearestMatch](), []
        for chunk_index, indices in enumerate(make_progress_bar(chunks, label, leave=False)):
            real = self.load_images(examples := [self.examples[index] for index in indices])
            start_time = time.perf_counter()
            generated, task_values = task.generate_batch(
                get_first_captions(examples), real, seed * len(chunks) + chunk_index
            )
            if chunk_index and len(examples) == CHUNK_SIZE:  # other chunks include compilation
                timings.append((time.perf_counter() - start_time) / CHUNK_SIZE)
            batches["inception"].append(outputs := networks.inception(generated))
            pooled = {networks.inception.fingerprint: outputs[0]}
            batches["r_precision"].append(r_precision.embed_images(generated, pooled))
            batches["pairs"].append(
                compute_pair_metrics(real, generated, networks.vgg) | task_values
            )
            if networks.dinov2:
                batches["dinov2"].append(networks.dinov2(generated))
            if copy_detector:
                matches += copy_detector.find_matches(batches["dinov2"][-1], generated)
                matches = sorted(matches, key=lambda match: match.distance)[:MATCH_COUNT]
            if self.text_scorer and any(is_scored := [index in text_indices for index in indices]):
                batches["siglip"].append(self.text_scorer.network(generated[is_scored]))

        features = {name: concatenate_batches(parts) for name, parts in batches.items()}
        metrics = {
            **self.inception_scorer(*features["inception"]),
            **r_precision(features["r_precision"]),
            **estimate_means(**features["pairs"]),
            **task.compute_totals(),
        }
        if networks.dinov2:
            metrics |= self._score_realism(features["dinov2"], copy_detector)
        if self.text_scorer:
            metrics |= self.text_scorer(features["siglip"])
        if task.is_random:
            can_reuse = self.batch_size == CHUNK_SIZE and len(timings) >= MIN_TIMED_BATCHES
            metrics["seconds"] = estimate_sample_mean(
                timings if can_reuse else self._time_task(task)
            )
        return metrics, matches

    def _time_task(self, task: EvalTask) -> list[float]:
        """Returns the seconds per image for MIN_TIMED_BATCHES batches of `batch_size`."""
        real = self.load_images(examples := self.examples[: self.batch_size])

        def time_batch(seed: int) -> float:
            start_time = time.perf_counter()
            task.generate_batch(get_first_captions(examples), real, seed)
            return (time.perf_counter() - start_time) / len(examples)

        return [*map(time_batch, range(1 + MIN_TIMED_BATCHES))][1:]  # the first one compiles
