"""The `Model` of a trained StackGAN, AttnGAN or DM-GAN."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from ufc_jax.contracts.model import Iteration
from ufc_jax.contracts.request import GenerationRequest
from ufc_jax.data.dataset import (
    Example,
    get_first_captions,
    select_demo_examples,
    select_evenly_spaced,
)
from ufc_jax.errors import UserError
from ufc_jax.gans.attngan import AttnGanGenerator
from ufc_jax.gans.figures import attention_sheet, stages_sheet
from ufc_jax.gans.gan import Gan, UpstreamModels, generate_in_batches
from ufc_jax.parallel.batched_inference import (
    concatenate_batches,
    make_example_keys,
    replicate_on_local_devices,
)
from ufc_jax.storage.runs import Run
from ufc_jax.text.model import TextModel
from ufc_jax.victr.generator_stage import SceneStage
from ufc_jax.victr.scene_reader import SceneReader

MAX_SCANNED_EXAMPLES = 100_000  # in the search for examples that have captions


class GanModel(TextModel):
    """A text-to-image GAN, as `ufc_jax.load` returns it.

    Args:
        run: The run or export that has the weights.
        spec: The generator's stage class.
        gan: The generator and its text encoder.
        upstream: The trained DAMSM, and any StackGAN stage I.

    Raises:
        UserError: If the generator was trained with other upstream weights.
    """

    reader: SceneReader

    def __init__(
        self, run: Run, spec: type[SceneStage], gan: Gan, upstream: UpstreamModels
    ) -> None:
        super().__init__(run, spec)
        run.check_sources(self.stage, upstream.fingerprints)
        self.gan, self.victr, self.matcher = gan, self.reader.victr, upstream.damsm
        frozen = upstream.get_frozen_weights(self.victr, gan.node_count)
        self.variables, self.frozen = replicate_on_local_devices((run.params(self.stage), frozen))

    def _generate_batches(
        self, request: GenerationRequest, all_stages: bool
    ) -> Iterator[tuple[list, list]]:
        if not all(text.strip() for text in request.texts):
            raise UserError(f"{self.name} needs text, but a prompt is empty.")
        tokens = self.tokens(request.texts, request.num)
        keys = make_example_keys(request.seed, len(request))
        return generate_in_batches(self.gan, self.variables, self.frozen, tokens, keys, all_stages)

    def stream(self, request: GenerationRequest) -> Iterator[Image.Image]:
        for (images,), _ in self._generate_batches(request, all_stages=False):
            yield from map(Image.fromarray, images)

    def pictures(self, request: GenerationRequest) -> list[Image.Image]:
        return [*self.stream(request)]

    def generate_traces(self, request: GenerationRequest) -> Iterator[list[Iteration]]:
        stage_images, attention = concatenate_batches(
            self._generate_batches(request, all_stages=True)
        )
        attention = [None] * (len(stage_images) - len(attention)) + attention

        def make_trace(index: int) -> Iterator[Iteration]:
            token_ids = self.reader.tokenize_text(request.texts[index // request.num])
            words = [self.tokenizer.decode([token_id]) for token_id in token_ids]
            for images, weights in zip(stage_images, attention, strict=True):
                maps = () if weights is None else np.moveaxis(weights[index], -1, 0)
                image, is_final = Image.fromarray(images[index]), images is stage_images[-1]
                yield Iteration(image, is_final, attention=[*zip(words, maps, strict=False)])

        return ([*make_trace(index)] for index in range(len(request)))

    def get_caveats(self, captions: Sequence[str]) -> dict[str, object]:
        has_damsm_loss = bool(self.config[self.stage].damsm_weight)  # which inflates R-precision
        return {"trained_against_its_damsm": has_damsm_loss} | super().get_caveats(captions)

    def sheets(self, examples: Sequence[Example]) -> dict[str, Image.Image]:
        captions = get_first_captions(example for example in examples if example.captions)
        figures = {"stages": stages_sheet(self, select_evenly_spaced(captions, 8))}
        if isinstance(self.gan.generator, AttnGanGenerator):
            figures["attention"] = attention_sheet(self, captions[0])
        return figures

    def make_sample_grid(
        self, examples: Sequence[Example], captions: Sequence[str] = (), column_count: int = 8
    ) -> Image.Image:
        candidates = examples if captions else select_evenly_spaced(examples, MAX_SCANNED_EXAMPLES)
        captioned = [example for example in candidates if example.captions]
        selected = select_demo_examples(captioned, captions, column_count)
        return stages_sheet(self, [caption for caption, _ in selected])
