"""Resolves the `path` and `step` arguments of `evaluate` to a list of labeled models."""

from typing import Any, NamedTuple

from ufc_jax.contracts.model import Model
from ufc_jax.errors import UserError
from ufc_jax.filesystem import PathLike
from ufc_jax.pipeline.loading import load_stage_model, open_stage
from ufc_jax.settings.common import get_resize_options
from ufc_jax.storage.runs import Run, StepSelector

ModelSource = PathLike | Model


class EvalModel(NamedTuple):
    label: str
    run: Run
    model: Model | None  # None for a run that has encoders and no generator

    @property
    def training_data(self) -> Any:
        """The in-memory data that the model was trained on, or else its path, or else None."""
        in_memory = self.model and self.model.data
        return (self.run.config.data.path or None) if in_memory is None else in_memory

    @property
    def required_columns(self) -> list[str]:
        controls = self.model.controls.values() if self.model else ()
        return sorted({name for control in controls for name in control.required_columns})


def _load_eval_model(source: ModelSource, step: StepSelector) -> EvalModel:
    if isinstance(source, Model):
        if step is not None:
            raise UserError(f"step={step} needs a path, since a loaded model has a fixed step.")
        return EvalModel(source.run.path, source.run, source)
    spec, run = open_stage(source, step)
    label = str(source) if step is None else f"{source} at {step}"
    return EvalModel(label, run, None if spec.is_matcher else load_stage_model(spec, run))


def load_eval_models(path: Any, step: Any) -> list[EvalModel]:
    """Either argument may be a list. A single value applies to every item of the other."""
    sources, steps = ([*x] if isinstance(x, list | tuple) else [x] for x in (path, step))
    count = max(len(sources), len(steps))
    if not count or {len(sources), len(steps)} - {1, count}:
        raise UserError(
            f"Got {len(sources)} models and {len(steps)} steps. Pass at least one model, and either"
            " one step for all or one for each."
        )
    models = [
        _load_eval_model(sources[index % len(sources)], steps[index % len(steps)])
        for index in range(count)
    ]
    if count > 1 and (labels := [x.label for x in models if not x.model]):
        raise UserError(f"{labels[0]} has no generator, so it must be evaluated on its own.")
    if len(resize_options := {get_resize_options(x.run.config.data) for x in models}) > 1:
        raise UserError(
            "Models that are compared need the same data.width, data.height and data.fit, not"
            f" {sorted(resize_options)}."
        )
    if len({x.label for x in models}) < count:
        return [x._replace(label=f"{x.label} ({number})") for number, x in enumerate(models, 1)]
    return models
