"""The studio's operations on a model, independent of HTTP."""

import base64
import itertools
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ufc_jax.contracts.control import Control, is_given
from ufc_jax.contracts.image_writer import ImageWriter
from ufc_jax.contracts.model import Iteration, Model
from ufc_jax.data.images import get_upright_size
from ufc_jax.errors import UserError
from ufc_jax.pipeline.loading import load
from ufc_jax.storage.files import compute_fingerprint
from ufc_jax.storage.opening import is_workdir, open_run
from ufc_jax.storage.runs import StepSelector
from ufc_jax.studio.forms import (
    DEFAULT_IMAGE_COUNT,
    MAX_IMAGE_COUNT,
    MAX_TEXT_LENGTH,
    FormValue,
    GenerationForm,
    restore_form,
)
from ufc_jax.studio.output_directory import OutputDirectory, encode_png
from ufc_jax.studio.sampler_widget import SamplerWidget

HISTORY_PAGE_SIZE = 60
THUMBNAIL_SIZE = 192  # pixels along the longest side

Json = dict[str, Any]


def _encode_data_url(image: Image.Image, max_side: int | None = None) -> str:
    return f"data:image/png;base64,{base64.b64encode(encode_png(image, max_side)).decode()}"


def _describe_iteration(iteration: Iteration) -> Json:
    scores = {"relevance": iteration.relevance, "fidelity": iteration.fidelity}
    scores = {name: float(x) for name, x in scores.items() if x is not None and not math.isnan(x)}
    image = _encode_data_url(iteration.image, THUMBNAIL_SIZE)
    return {"image": image, "chosen": bool(iteration.chosen), **scores}


def _describe_control(control: type[Control]) -> Json:
    return {
        "name": control.name,
        "help": control.help,
        "widget_type": control.widget_type,
        "is_image": control.is_picture,
        "max_count": control.max_count,
        "choices": [*map(str, control.choices)],
    }


def _validate_length(name: str, text: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(f"{name} has {len(text):,} characters; the maximum is {MAX_TEXT_LENGTH:,}.")


class StudioBackend:
    """Holds a model and an output directory, and no state of any page."""

    def __init__(self, source: str, output_path: Path, step: StepSelector = None) -> None:
        self.source, self.initial_step, self.model = source, step, load(source, step)
        self.output_directory = OutputDirectory(output_path)
        self.is_run = is_workdir(self.model.run.path)
        self.identity = compute_fingerprint(source, self.model.name, [*self.model.controls])
        self.sampler_widget = SamplerWidget(self.model)

    def compile_defaults(self) -> None:
        """Compiles generation from text alone, and with each control's warm-up values."""
        model, data_config = self.model, self.model.config.data
        image = Image.new("RGB", (data_config.width, data_config.height), "white")
        warmup_values = (control.get_warmup_values(image) for control in model.controls.values())
        for values in ({}, *filter(None, warmup_values)):
            with model.suppress_warnings():
                prompt = next(iter(model.examples), "")
                next(model.generate_traces(model.request(prompt, DEFAULT_IMAGE_COUNT, **values)))

    def list_checkpoints(self) -> list[str]:
        """Reads the run's current checkpoints: "best" if it exists, then the newest step first."""
        if not self.is_run:
            return []
        run, stage = open_run(self.model.run.path), self.model.stage
        return [
            *(["best"] if run.find_best_step(stage) else []),
            *map(str, sorted(run.list_steps(stage))[::-1]),
        ]

    def describe_model(self) -> Json:
        model = self.model
        return {
            "name": model.name,
            "identity": self.identity,
            "image_size": {"width": model.config.data.width, "height": model.config.data.height},
            "reads_text": model.reads_text,
            "examples": model.examples,
            "controls": [*map(_describe_control, model.controls.values())],
            "default_guidance": self.sampler_widget.default_guidance,
            "checkpoints": self.list_checkpoints(),
            "step": str(self.initial_step or ""),
            "default_image_count": DEFAULT_IMAGE_COUNT,
            "max_image_count": MAX_IMAGE_COUNT,
        }

    def _describe_result(self, name: str, metadata: Json) -> Json:
        form, warnings, step = restore_form(self.model, self.sampler_widget, metadata)
        return {
            "name": name,
            "version": str((self.output_directory.path / name).stat().st_mtime_ns),
            "form": form.model_dump(),
            "restore_warnings": warnings,
            "step": step,
        }

    def get_history_page(self, before: str = "") -> Json:
        results = self.output_directory.iterate_results(before)
        page = [self._describe_result(*x) for x in itertools.islice(results, HISTORY_PAGE_SIZE)]
        return {"results": page, "has_more": any(results)}

    def _select_checkpoint(self, step: str) -> Model:
        if self.is_run:
            run, stage = open_run(self.model.run.path), self.model.stage
            run.select_step(stage, step or None)
            if (resolved_step := run.get_record(stage)["step"]) != self.model.checkpoint:
                self.model = load(self.source, resolved_step)
        return self.model

    def _validate_form(self, form: GenerationForm) -> dict[str, FormValue]:
        """Returns the values of the controls that are not empty."""
        if form.model not in ("", self.identity):
            raise UserError("The server now has another model than this page. Reload the page.")
        _validate_length("The prompt", form.text)
        values = {name: x for name, x in sorted(form.controls.items()) if x and is_given(x)}
        for name, value in values.items():
            if not (control := self.model.controls.get(name)):
                raise UserError(f"{self.model.name} has no control {name!r}.")
            if isinstance(value, str) and not control.max_count:
                _validate_length(name, value)
            elif isinstance(value, str) or len(value) > control.max_count:
                limit = control.max_count
                expected = f"a list of at most {limit}" if limit else "a string"
                raise UserError(f"{name} must be {expected}.")
        return values

    def _save_uploads(self, values: dict[str, FormValue], files: Sequence[bytes]) -> None:
        """Saves the uploaded images, and replaces each file index in `values` with a path."""

        def save_upload(control: type[Control], item: str) -> str:
            index, separator, box = item.partition("@")
            if index not in map(str, range(len(files))):
                raise UserError(f"The request has no uploaded file for {control.name}.")
            base_path = values.get(control.aligned_with)
            size = get_upright_size(Path(str(base_path)).read_bytes()) if base_path else None
            return f"{self.output_directory.save_input(files[int(index)], size)}{separator}{box}"

        controls = [x for x in self.model.controls.values() if x.is_picture and x.name in values]
        # An aligned image needs the saved path of its base image.
        for control in sorted(controls, key=lambda x: bool(x.aligned_with)):
            if isinstance(value := values[control.name], list):
                values[control.name] = [save_upload(control, item) for item in value]
            else:
                values[control.name] = save_upload(control, value)

    def _format_command(self, form: GenerationForm, values: dict[str, FormValue]) -> str:
        model = self.model
        is_final_step = not (form.step or model.run.describe_unfinished_stage(model.stage))
        flags: list[tuple[str, object]] = [
            ("model", self.source),
            ("step", None if is_final_step else model.checkpoint),
            ("out", self.output_directory.path),
            ("text", form.text),
            ("num", form.num),
            ("seed", form.seed),
        ]
        for name, value in values.items():
            items = [value] if isinstance(value, str) else value
            flags += [(model.controls[name].flag, item) for item in items]
        words = [f"--{name}={shlex.quote(str(value))}" for name, value in flags if is_given(value)]
        return " ".join(["python -m ufc_jax.main generate", *words])

    def generate_images(self, form: GenerationForm, files: Sequence[bytes] = ()) -> Json:
        """Generates and saves the form's images. Returns them with a command that repeats them."""
        values, model = self._validate_form(form), self._select_checkpoint(form.step)
        self._save_uploads(values, files)
        with model.suppress_warnings():
            request = model.request(form.text, form.num, form.seed, **values)
        traces = []

        def record_trace(trace: list[Iteration]) -> Image.Image:
            traces.append([*map(_describe_iteration, trace)])  # thumbnails, to limit memory
            return next(iteration.image for iteration in trace if iteration.chosen)

        images = map(record_trace, model.generate_traces(request))
        paths = [*ImageWriter(self.output_directory.path).write_images(model, request, images)]
        results = []
        for path, iterations in zip(paths, traces, strict=True):
            metadata = self.output_directory.read_metadata(path.name) or {}
            results.append(self._describe_result(path.name, metadata) | {"iterations": iterations})
        illustration = model.illustrate_prompt(form.text)
        return {
            "results": results,
            "warnings": [x for text in request.prompts for x in model.get_prompt_warnings(text)],
            "illustration": illustration and _encode_data_url(illustration),
            "command": self._format_command(form, values),
        }
