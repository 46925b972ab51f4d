"""Adds image quality metrics to a stage's evaluations, so they can select its best checkpoint."""

from functools import partial

import numpy as np
from jaxtyping import PyTree

from ufc_jax.contracts.stage import StageSpec
from ufc_jax.data.batches import load_pixels
from ufc_jax.data.dataset import get_first_captions, select_evenly_spaced
from ufc_jax.errors import UserError
from ufc_jax.metrics.features import Dinov2, Siglip, compute_cached_features
from ufc_jax.metrics.realism import RealismScorer
from ufc_jax.metrics.report import Metrics, get_column
from ufc_jax.metrics.text_alignment import TextAlignmentScorer
from ufc_jax.settings.common import get_resize_options
from ufc_jax.training.loop import Stage, StageEvalResult


class QualityMetricsEvaluator:
    """Computes the metrics in a stage's `measures` and `best_by`. It loads their networks early."""

    def __init__(self, spec: StageSpec) -> None:
        self.best_by = spec.s.get("best_by", "loss")
        names = {*spec.s.get("measures", ()), self.best_by} - {"loss"}
        self.names = sorted(names) if spec.steps and spec.s.get("review_every") else []
        if not self.names:
            return
        settings, corpus = spec.config.measuring, spec.job.corpus
        examples = select_evenly_spaced(corpus.get_split("validation"), settings.pictures)
        self.image_count = len(examples)
        if self.image_count < 2:
            raise UserError(
                f"{spec.name}.measures needs at least 2 held-out images, but the data has"
                f" {self.image_count}. Raise data.held_out, or add a validation split."
            )
        text_names = {name for name in names if name.startswith("siglip")}
        self.text_scorer = (
            TextAlignmentScorer(Siglip(settings.siglip), get_first_captions(examples))
            if text_names
            else None
        )
        self.dinov2 = Dinov2(settings.dinov2) if names - text_names else None
        if self.dinov2:
            real_examples = select_evenly_spaced(corpus.get_split("train"), 2 * self.image_count)
            real_images = load_pixels(real_examples, *get_resize_options(spec.config.data))
            features = compute_cached_features(self.dinov2, self.dinov2.fingerprint, real_images)
            self.realism_scorer = RealismScorer(features)

    def wrap_stage(self, stage: Stage) -> Stage:
        """Returns `stage` with these metrics added to its `evaluate`."""
        return (
            stage._replace(evaluate=partial(self._evaluate_params, stage)) if self.names else stage
        )

    def _evaluate_params(self, stage: Stage, params: PyTree) -> StageEvalResult:
        assert stage.evaluate and stage.draw
        held_out, samples, _ = stage.evaluate(params)
        metrics = self._score_images(stage.draw(params, self.image_count))
        sign = "-" if get_column(self.best_by).is_higher_better else ""
        return StageEvalResult({**held_out, **metrics}, samples, sign + self.best_by)

    def _score_images(self, images: np.ndarray) -> Metrics:
        metrics = self.realism_scorer(self.dinov2(images)) if self.dinov2 else {}
        metrics |= self.text_scorer(self.text_scorer.network(images)) if self.text_scorer else {}
        return {name: metrics[name] for name in self.names}
