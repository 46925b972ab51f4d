"""UFC-BERT and its autoregressive baseline, as loaded models."""

import abc
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from ufc_jax.contracts.control import Control
from ufc_jax.contracts.eval_task import EvalTask, EvalTaskTables, GeneratedBatch
from ufc_jax.contracts.model import EstimatorScores, Iteration
from ufc_jax.contracts.request import GenerationRequest
from ufc_jax.data.batches import split_into_chunks
from ufc_jax.data.dataset import Example, get_first_captions
from ufc_jax.data.images import ImageLike, fit_image, open_image
from ufc_jax.errors import UserError
from ufc_jax.parallel.batched_inference import (
    apply_batched,
    concatenate_batches,
    make_example_keys,
    replicate_on_local_devices,
)
from ufc_jax.settings.common import get_resize_options
from ufc_jax.settings.rules import select_dataclass_fields
from ufc_jax.storage.runs import Run
from ufc_jax.text.model import TextModel
from ufc_jax.ufc_bert import autoregressive, figures
from ufc_jax.ufc_bert.controls.builtin import list_controls
from ufc_jax.ufc_bert.eval import score_examples
from ufc_jax.ufc_bert.hook_types import Generation, Sample
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import StageTwoNetwork, make_frozen_collection, make_network
from ufc_jax.ufc_bert.sampling.batch_sampling import compute_max_batch_size, sample_in_batches
from ufc_jax.ufc_bert.sampling.pnag import SamplingTrace, get_chosen_codes
from ufc_jax.ufc_bert.sampling.samplers import (
    AnySampler,
    FunctionSampler,
    Sampler,
    make_mnag_sampler,
    make_sampler,
)
from ufc_jax.ufc_bert.sequence import SequenceSpec, make_sequence_spec
from ufc_jax.victr.generator_stage import SceneStage, get_node_count
from ufc_jax.victr.scene_reader import SceneReader
from ufc_jax.vqgan.reconstruction_task import ReconstructionTask
from ufc_jax.vqgan.stage import IMAGES_PER_CHUNK, VqganStage

ABLATIONS = {
    "MNAG": make_mnag_sampler(),
    "PNAG without relevance": Sampler(relevance_weight=0.0),
    "PNAG without fidelity": Sampler(relevance_weight=1.0),
    "PNAG (B=1)": Sampler(candidates=1),
    "PNAG (B=5)": Sampler(),
    "PNAG (B=10)": Sampler(candidates=10),
}
Postprocess = Callable[[np.ndarray, np.ndarray], Image.Image]


class StageTwoModel(TextModel):
    """Generates codes with a transformer and decodes them. It runs the hooks of its controls."""

    controls: dict[str, Any]  # `TransformerControl` subclasses
    reader: SceneReader

    def __init__(self, run: Run, spec: type[SceneStage]) -> None:
        super().__init__(run, spec)
        self.vqgan, self.victr = VqganStage.load(run), self.reader.victr
        run.check_sources(self.stage, {"vqgan": self.vqgan.fingerprint})
        max_nodes = get_node_count(self.config[self.stage])
        text_sizes = len(self.tokenizer), self.reader.feature_width, max_nodes
        self.layout = make_sequence_spec(self.config, self.vqgan.config, *text_sizes)
        self.record = run.get_record(self.stage)
        self.network: Any = self.make_network(self.config, self.layout)
        frozen = make_frozen_collection(self.layout, self.vqgan, self.victr)
        self.variables = replicate_on_local_devices(
            self.network.make_variables(run.params(self.stage), frozen)
        )

    @classmethod
    @abc.abstractmethod
    def make_network(cls, config: ConfigDict, layout: SequenceSpec) -> StageTwoNetwork: ...

    @abc.abstractmethod
    def _sample_batches(
        self, inputs: SamplerInputs, sampler: Any
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Yields each batch's codes, with its `SamplingTrace` if the model has one."""

    def sample_codes(
        self, inputs: SamplerInputs, sampler: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Samples each row's codes [n, target length], and returns them with its step count."""
        return concatenate_batches(
            (codes, trace.iteration_count if trace else np.full(len(codes), codes.shape[1]))
            for codes, trace in self._sample_batches(inputs, sampler)
        )

    def apply_network(self, function: Callable, inputs: SamplerInputs) -> np.ndarray:
        """Runs the jitted `function(network, variables, inputs)` on batches of `inputs`."""
        bound = partial(function, self.network, self.variables)
        return apply_batched(bound, inputs.trim_padding(), compute_max_batch_size(self.network))

    def _sample_images(self, sampler: Any, inputs: SamplerInputs) -> Iterator[Sample]:
        preserved = iter(inputs.preserved)
        for codes, trace in self._sample_batches(inputs, sampler):
            for row, pixels in enumerate(self.decode_codes(codes)):
                yield Sample(pixels, next(preserved), jax.tree.map(operator.itemgetter(row), trace))

    def _load_controls(self, request: GenerationRequest) -> tuple[Generation, dict[Any, Any]]:
        """Returns the shared state, and the loaded value of each control that has further work."""
        generation, values = Generation(self, *get_resize_options(self.config.data)), {}
        for name, control in self.controls.items():
            if name in request.controls:
                values[control] = control.load_value(request.controls[name], generation)
        return generation, {control: x for control, x in values.items() if x is not None}

    def check_inputs(self, request: GenerationRequest) -> None:
        self._load_controls(request)

    def encode_prompts(self, request: GenerationRequest) -> SamplerInputs:
        keys = make_example_keys(request.seed, len(request))
        return SamplerInputs.from_tokens(self.layout, self.tokens(request.texts, request.num), keys)

    def _run_controls(self, request: GenerationRequest) -> tuple[Iterator[Sample], Postprocess]:
        """Returns the lazily generated samples, and the function from pixels to a result."""
        generation, values = self._load_controls(request)
        inputs = self.encode_prompts(request)
        sample = partial(self._sample_images, generation.sampler)
        for control, value in values.items():
            inputs = control.prepare_inputs(value, generation, inputs)
            sample = control.wrap_sampler(value, generation, sample)

        def postprocess_pixels(pixels: np.ndarray, preserved: np.ndarray) -> Image.Image:
            image = Image.fromarray(pixels)
            for control, value in values.items():
                image = control.postprocess_image(value, generation, image, preserved)
            return image

        return sample(inputs), postprocess_pixels

    def stream(self, request: GenerationRequest) -> Iterator[Image.Image]:
        samples, postprocess = self._run_controls(request)
        return (postprocess(sample.pixels, sample.preserved) for sample in samples)

    def generate_traces(self, request: GenerationRequest) -> Iterator[list[Iteration]]:
        samples, postprocess = self._run_controls(request)
        for result, preserved, trace in samples:
            if not trace:
                yield [Iteration(postprocess(result, preserved), chosen=True)]
                continue
            scores = np.stack([trace.relevance, trace.fidelity, trace.score], axis=1).tolist()
            steps = self.decode_codes(trace.codes[: trace.iteration_count])
            steps[trace.chosen_index] = result  # another batch size would round differently
            yield [
                Iteration(postprocess(pixels, preserved), bool(i == trace.chosen_index), *scores[i])
                for i, pixels in enumerate(steps)
            ]

    def pictures(self, request: GenerationRequest) -> list[Image.Image]:
        return [*self.stream(request)]

    def reconstructions(self) -> dict[str, EvalTask]:
        return {"VQGAN": ReconstructionTask(self.vqgan)}

    def decode_codes(self, codes: np.ndarray) -> np.ndarray:
        return np.array(self.vqgan.decode(codes.reshape(-1, *self.layout.grid)))


@dataclasses.dataclass(frozen=True)
class SamplingTask(EvalTask):
    model: StageTwoModel
    sampler: AnySampler | None = None

    def generate_batch(
        self, captions: Sequence[str], real_images: np.ndarray, seed: int
    ) -> GeneratedBatch:
        inputs = self.model.encode_prompts(GenerationRequest(captions, seed=seed))
        codes, iterations = self.model.sample_codes(inputs, self.sampler)
        has_steps = not isinstance(self.sampler, FunctionSampler)
        return self.model.decode_codes(codes), {"iterations": iterations} if has_steps else {}


class AutoregressiveModel(StageTwoModel):
    @classmethod
    def offers(cls, config: ConfigDict | None) -> list[type[Control]]:
        return list_controls(config, "autoregressive")

    @classmethod
    def make_network(cls, config: ConfigDict, layout: SequenceSpec) -> StageTwoNetwork:
        return autoregressive.Autoregressive.from_config(config, layout)

    def _sample_batches(
        self, inputs: SamplerInputs, sampler: Any
    ) -> Iterator[tuple[np.ndarray, None]]:
        batches = autoregressive.sample_in_batches(self.network, self.variables, inputs)
        return ((codes, None) for codes in batches)


class UfcBertModel(StageTwoModel):
    def __init__(self, run: Run, spec: type[SceneStage], baseline: type[SceneStage]) -> None:
        super().__init__(run, spec)
        self.baseline_stage = baseline  # which Table 2 compares this model with

    @classmethod
    def offers(cls, config: ConfigDict | None) -> list[type[Control]]:
        return list_controls(config)

    @classmethod
    def make_network(cls, config: ConfigDict, layout: SequenceSpec) -> StageTwoNetwork:
        return make_network(config, layout)

    def resolve_sampler(self, value: Any, guidance: float | None = None) -> AnySampler:
        """Returns the sampler for a name, a `Sampler`, a function, or None for the config's."""
        return make_sampler(
            value or Sampler(**select_dataclass_fields(Sampler, self.config.sampler)), guidance
        )

    def _sample_batches(
        self, inputs: SamplerInputs, sampler: Any
    ) -> Iterator[tuple[np.ndarray, SamplingTrace]]:
        for trace in sample_in_batches(
            self.network, self.resolve_sampler(sampler), self.variables, inputs
        ):
            yield np.asarray(get_chosen_codes(trace)), trace

    def judge(self, texts: str | Sequence[str], images: Sequence[ImageLike]) -> EstimatorScores:
        if isinstance(images, str | Image.Image) or not hasattr(images, "__len__"):
            raise UserError(f"images must be a list, got {type(images).__name__}.")
        texts = self.request([texts] * len(images) if isinstance(texts, str) else texts).texts
        if len(texts) != len(images):
            raise UserError(f"judge takes pairs, not {len(texts)} texts and {len(images)} images.")
        resize_options = get_resize_options(self.config.data)
        chunks = (
            [fit_image(open_image(x), *resize_options) for x in chunk]
            for chunk in split_into_chunks(images, IMAGES_PER_CHUNK)
        )
        codes = np.concatenate([self.vqgan.encode(np.array(chunk)) for chunk in chunks])
        codes = codes.reshape(len(texts), -1)
        inputs = SamplerInputs.from_tokens(self.layout, self.tokens(texts)).trim_padding()
        inputs = inputs._replace(preserved=codes)
        _, *logits = score_examples(self.network, self.variables, inputs, codes)
        return EstimatorScores(*(1 / (1 + np.exp(-x)) for x in logits))

    def tables(self, samplers: Sequence[Any], ablations: bool) -> EvalTaskTables:
        """Without `samplers`, Table 2 has rows for `pnag`, `fast` and the config's sampler."""
        by_name = {
            getattr(x, "__name__", str(x)): self.resolve_sampler(x)
            for x in samplers or ("pnag", "fast")
        }
        if not samplers and self.resolve_sampler(None) not in by_name.values():
            by_name["the config's sampler"] = self.resolve_sampler(None)
        table: dict[str, EvalTask] = {
            f"UFC-BERT, {name}": SamplingTask(self, x) for name, x in by_name.items()
        }
        if self.run.find_record(self.baseline_stage.name):
            table = {"Autoregressive": SamplingTask(self.baseline_stage.load(self.run))} | table
        tables: EvalTaskTables = {"Table 2": table}
        if ablations:
            tables["Table 3"] = {name: SamplingTask(self, x) for name, x in ABLATIONS.items()}
        return tables

    def sheets(self, examples: Sequence[Example]) -> dict[str, Image.Image]:
        caption = next(filter(None, get_first_captions(examples)), None)
        sheets = {"controls": self.make_sample_grid(examples)}
        for control in self.controls.values():
            sheets |= control.make_figures(self, examples)
        return sheets | {"trace": figures.trace_sheet(self.trace(caption, sampler="pnag"))}

    def make_sample_grid(
        self, examples: Sequence[Example], captions: Sequence[str] = (), column_count: int = 8
    ) -> Image.Image:
        return figures.control_sheet(self, examples, captions, column_count)
