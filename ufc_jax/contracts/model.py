"""The interface of a loaded generator, for users, the studio and `evaluate`."""

import abc
import collections
import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from ufc_jax.contracts.control import Control, is_given
from ufc_jax.contracts.declaration import StageDeclaration
from ufc_jax.contracts.eval_task import EvalTask, EvalTaskTables, GeneratedBatch, ImageTextMatcher
from ufc_jax.contracts.request import GenerationRequest
from ufc_jax.data.dataset import Example, select_demo_examples
from ufc_jax.data.images import ImageLike
from ufc_jax.errors import UserError
from ufc_jax.storage.runs import Run
from ufc_jax.visualization.image_grid import GridCell, make_sectioned_grid

log = logging.getLogger(__name__)

Text = str | Sequence[str] | None


class Iteration(NamedTuple):
    """One step of the generation of an image.

    Attributes:
        image: The image after this step.
        chosen: Whether this step is the result.
        relevance: The estimator's score of the step's masked input, in [0, 1], if there is one.
        fidelity: The same for the fidelity estimator.
        score: The weighted mean of the two.
        attention: Each token of the prompt, with its attention weight in each region.
    """

    image: Image.Image
    chosen: bool
    relevance: float | None = None
    fidelity: float | None = None
    score: float | None = None
    attention: Sequence[tuple[str, np.ndarray]] = ()

    def format_label(self, step_number: int) -> str:
        if self.score is None:
            return f"{step_number}: {self.image.width}x{self.image.height}"
        scores = f"{self.score:.2f} (rel {self.relevance:.2f}, fdl {self.fidelity:.2f})"
        return f"{step_number}: score {scores}"


class EstimatorScores(NamedTuple):
    """Scores in [0, 1], one for each pair of a text and an image."""

    relevance: np.ndarray
    fidelity: np.ndarray


class Model(abc.ABC):
    """A loaded generator. A subclass must implement only `pictures`.

    Args:
        run: The run or export to load.
        spec: The stage that trained the model.

    Attributes:
        config: The run's config.
        controls: The class of each control that the model accepts, by name.
        examples: Suggested prompts.
        matcher: The model's own encoders for R-precision, if it has any.
        data: The in-memory training data, if `train` returned this model.
    """

    reads_text = True
    is_quiet = False
    matcher: ImageTextMatcher | None = None
    data: Any = None

    def __init__(self, run: Run, spec: type[StageDeclaration]) -> None:
        self.run, self.config, self.stage = run, run.config, spec.name
        self.name = spec.get_title(run.config)
        self.checkpoint: int = run.get_record(spec.name)["step"]
        self.controls = {control.name: control for control in self.offers(run.config)}
        self.examples = list(run.examples)

    @classmethod
    def offers(cls, config: ConfigDict | None) -> list[type[Control]]:
        """Lists the model's controls besides text.

        Args:
            config: The model's config, or None for every control that a config could enable.
        """
        return []

    @abc.abstractmethod
    def pictures(self, request: GenerationRequest) -> list[Image.Image]:
        """Generates all images of a request.

        Args:
            request: The result of `request`.
        """

    def stream(self, request: GenerationRequest) -> Iterator[Image.Image]:
        """Yields the images of `pictures` one by one. Built-in models hold one batch at a time.

        Args:
            request: The result of `request`.
        """
        return iter(self.pictures(request))

    def generate_traces(self, request: GenerationRequest) -> Iterator[list[Iteration]]:
        return ([Iteration(image, chosen=True)] for image in self.pictures(request))

    def generate(
        self,
        text: Text = None,
        references: Sequence[Any] = (),
        image: ImageLike | None = None,
        mask: ImageLike | None = None,
        num: int = 1,
        seed: int = 0,
        sampler: Any = None,
        negative: str = "",
        **controls: Any,
    ) -> list[Image.Image]:
        """Generates images from any combination of text and the model's controls.

        An image argument is a path, a PIL image or a uint8 array.

        Args:
            text: A prompt, a list of prompts, or None.
            references: Up to three images or (image, (left, top, right, bottom)) pairs.
            image: An image to inpaint, edit or extend.
            mask: An image that is white where `image` is to be repainted.
            num: The number of images for each prompt.
            seed: The random seed, from 0 to 2**32 - 1.
            sampler: A name, a `Sampler` or a function. None selects the config's.
            negative: A prompt that guidance steers away from.
            **controls: Other entries of `model.controls`, such as `keep`, `strength`, `extend`,
                `guide` and `guidance`. A string is parsed like the flag of the same name.

        Returns:
            `num` images for each prompt in turn.

        Raises:
            UserError: If the model lacks a control, or a value is invalid.
        """
        controls.update(references=references, image=image, mask=mask)
        return self.pictures(
            self.request(text, num, seed, sampler=sampler, negative=negative, **controls)
        )

    def trace(
        self,
        text: str | None = None,
        references: Sequence[Any] = (),
        image: ImageLike | None = None,
        mask: ImageLike | None = None,
        seed: int = 0,
        sampler: Any = None,
        negative: str = "",
        **controls: Any,
    ) -> list[Iteration]:
        """Generates one image like `generate`, and returns every step.

        Args:
            text: A prompt, or None.
            references: Up to three images or (image, (left, top, right, bottom)) pairs.
            image: An image to inpaint, edit or extend.
            mask: An image that is white where `image` is to be repainted.
            seed: The random seed, from 0 to 2**32 - 1.
            sampler: A name, a `Sampler` or a function. None selects the config's.
            negative: A prompt that guidance steers away from.
            **controls: Other entries of `model.controls`, such as `keep`, `strength`, `extend`,
                `guide` and `guidance`. A string is parsed like the flag of the same name.

        Returns:
            The steps in order. The one whose `chosen` is True is the result of `generate`.

        Raises:
            UserError: If the model lacks a control, or a value is invalid.
        """
        controls.update(references=references, image=image, mask=mask)
        request = self.request(
            [text or ""], 1, seed, sampler=sampler, negative=negative, **controls
        )
        return next(self.generate_traces(request))

    def request(
        self, text: Text = None, num: int = 1, seed: int = 0, **controls: Any
    ) -> GenerationRequest:
        """Parses and validates the arguments of `generate`, and logs warnings about the prompts.

        Args:
            text: A prompt, a list of prompts, or None.
            num: The number of images for each prompt.
            seed: The random seed.
            **controls: The value of each control. None, "" and [] omit it.

        Returns:
            The argument for `pictures` or `stream`.

        Raises:
            UserError: If the model lacks a control, or a value is invalid.
        """
        values = {name: value for name, value in controls.items() if is_given(value)}
        if unknown := [name for name in values if name not in self.controls]:
            supported = ", ".join(["text", *self.controls])
            raise UserError(f"{self.name} takes no {' and no '.join(unknown)}, only {supported}.")
        values = {name: self.controls[name].parse_value(value) for name, value in values.items()}
        for control in (self.controls[name] for name in values):
            if missing := [name for name in control.requires if name not in values]:
                raise UserError(f"{control.name} requires {' and '.join(missing)}.")
            if conflicts := [name for name in control.conflicts_with if name in values]:
                raise UserError(f"{control.name} cannot be combined with {conflicts[0]}.")
        for control in self.controls.values():
            values = control.resolve_values(values, self)
        texts = [text or ""] if text is None or isinstance(text, str) else list(text)
        prompts = [value for name, value in values.items() if self.controls[name].is_prompt]
        request = GenerationRequest(texts, num, seed, values, prompts)
        self.log_prompt_warnings([] if self.is_quiet else request.prompts)
        return request

    def check_inputs(self, request: GenerationRequest) -> None:  # noqa: B027
        """Raises UserError for an unreadable or invalid input, without generating.

        Args:
            request: The result of `request`.
        """

    def log_prompt_warnings(self, prompts: Sequence[str]) -> None:
        # Warnings that differ only in quoted text and numbers are logged once.
        groups = collections.defaultdict[str, list[str]](list)
        for prompt, count in collections.Counter(prompts).items():
            for warning in self.get_prompt_warnings(prompt):
                groups[re.sub(r"'.*'|\d+", "", warning)] += [warning] * count
        for first, *others in groups.values():
            log.warning("%s%s", first, f" (and {len(others):,} more like it)" if others else "")

    @contextlib.contextmanager
    def suppress_warnings(self) -> Iterator[None]:
        """Disables prompt warnings, for text that is not a user's or was already checked."""
        was_quiet, self.is_quiet = self.is_quiet, True
        try:
            yield
        finally:
            self.is_quiet = was_quiet

    def judge(self, texts: str | Sequence[str], images: Sequence[ImageLike]) -> EstimatorScores:
        """Scores images with the model's relevance and fidelity estimators.

        Args:
            texts: One prompt for each image, or one for all.
            images: Paths, PIL images or uint8 arrays.

        Returns:
            The arrays `relevance` and `fidelity`, with values in [0, 1].

        Raises:
            UserError: If the model has no estimators, or the lengths differ.
        """
        raise UserError(f"{self.name} has no estimators to judge with.")

    def get_prompt_warnings(self, text: str) -> list[str]:
        return []

    def illustrate_prompt(self, text: str) -> Image.Image | None:
        return None

    def tables(self, samplers: Sequence[Any], ablations: bool) -> EvalTaskTables:
        """Returns the tasks that `evaluate` measures, by table title and row name.

        Args:
            samplers: The samplers to compare.
            ablations: Whether to add the paper's ablation table.
        """
        if samplers or ablations:
            raise UserError(f"{self.name} has no samplers to compare.")
        return {"Table 2": {self.name: TextToImageTask(self)}}

    def reconstructions(self) -> dict[str, EvalTask]:
        """Returns a task for each autoencoder that the model decodes with, as an upper bound."""
        return {}

    def get_caveats(self, captions: Sequence[str]) -> dict[str, object]:
        return {}

    def sheets(self, examples: Sequence[Example]) -> dict[str, Image.Image]:
        """Returns the figures of `evaluate`, by name.

        Args:
            examples: The held-out examples.
        """
        return {"samples": self.make_sample_grid(examples)}

    def make_sample_grid(
        self, examples: Sequence[Example], captions: Sequence[str] = (), column_count: int = 8
    ) -> Image.Image:
        selected = select_demo_examples(examples, captions, 2 * column_count)
        prompts = [caption for caption, _ in selected]
        cells = [*map(GridCell, self.generate(prompts), prompts, strict=True)]
        return make_sectioned_grid([("Text", cells)], column_count)


@dataclasses.dataclass(frozen=True)
class TextToImageTask(EvalTask):
    model: Model
    controls: tuple[tuple[str, Any], ...] = ()  # for every image, such as a sampler

    @classmethod
    def from_controls(cls, model: Model, **controls: Any) -> TextToImageTask:
        return cls(model, tuple(model.request(**controls).controls.items()))

    def generate_images(self, texts: Sequence[str], seed: int, **controls: Any) -> np.ndarray:
        request = GenerationRequest(texts, seed=seed, controls=dict(self.controls) | controls)
        return np.array(self.model.pictures(request))

    def generate_batch(
        self, captions: Sequence[str], real_images: np.ndarray, seed: int
    ) -> GeneratedBatch:
        return self.generate_images(captions, seed), {}
