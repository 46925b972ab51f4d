"""Collects each control's evaluation table, and measures the diversity between seeds."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ufc_jax import metrics
from ufc_jax.console import make_progress_bar
from ufc_jax.contracts.model import Model, TextToImageTask
from ufc_jax.contracts.probe import ControlProbe
from ufc_jax.data.dataset import Example
from ufc_jax.evaluation.tables import REAL_ROW, MetricTables
from ufc_jax.metrics.estimates import estimate_means

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ModelProbe(ControlProbe):
    task: TextToImageTask
    seed: int

    def generate(
        self, controls: Sequence[Mapping[str, Any]], prompts: Sequence[str] = ()
    ) -> np.ndarray:
        count, images = len(self.examples), []
        for index, values in enumerate(make_progress_bar(controls, "controls", leave=False)):
            prompt = prompts[index] if len(prompts) else ""
            parsed = {name: self.model.controls[name].parse_value(x) for name, x in values.items()}
            images.append(self.task.generate_images([prompt], self.seed * count + index, **parsed))
        return np.concatenate(images)

    def generate_without_controls(self, prompts: Sequence[str] = ()) -> np.ndarray:
        if len(prompts):
            return self.task.generate_images(prompts, 2 * self.seed)
        return self.generate([{}] * len(self.examples))

    def generate_pair(self) -> list[np.ndarray]:
        return [
            self.task.generate_images(self.captions, 2 * self.seed + offset) for offset in range(2)
        ]


@dataclasses.dataclass(frozen=True)
class BaselineProbe(ControlProbe):
    """Returns fixed images. Another example's stands for no control, and for another seed."""

    images: np.ndarray

    def generate(
        self, controls: Sequence[Mapping[str, Any]], prompts: Sequence[str] = ()
    ) -> np.ndarray:
        return self.images

    def generate_without_controls(self, prompts: Sequence[str] = ()) -> np.ndarray:
        return self.shift_examples(self.images)

    def generate_pair(self) -> list[np.ndarray]:
        return [self.images, self.shift_examples(self.images)]


def evaluate_controls(
    model: Model,
    generators: Mapping[str, TextToImageTask],
    examples: Sequence[Example],
    real_images: np.ndarray,
    vgg: str,
    seed_count: int,
) -> MetricTables:
    """Returns the controls' tables, with a row for each of `generators` and each baseline."""
    data, tables = (model, examples, real_images, vgg), MetricTables()
    real = BaselineProbe(*data, real_images)
    rows: dict[str, Sequence[ModelProbe | BaselineProbe]] = {
        name: [ModelProbe(*data, task, seed) for seed in range(seed_count)]
        for name, task in generators.items()
    }
    for name, task in model.reconstructions().items():
        rows[name] = [BaselineProbe(*data, task.generate_batch(real.captions, real_images, 0)[0])]
    for name, probes in (rows | {REAL_ROW: [real]}).items():
        log.info("%s, under each control...", name)
        for probe in probes:
            results = [control.evaluate_control(probe) for control in model.controls.values()]
            first, second = probe.generate_pair()
            results.append({"Seeds": estimate_means(variety=metrics.lpips(first, second, vgg))})
            for title, row in (item for result in results for item in result.items()):
                tables.setdefault(title, {}).setdefault(name, []).append(row)
    return tables


def get_metric_columns(models: Iterable[Model]) -> dict[str, tuple[str, int, int]]:
    controls = (control for model in models for control in model.controls.values())
    return {column[0]: column[1:] for control in controls for column in control.metric_columns}
