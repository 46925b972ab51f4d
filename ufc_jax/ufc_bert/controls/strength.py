"""Editing without a mask: resamples the tokens that the other controls disagree with most.

Muse (Chang et al., 2023) edits in the same way.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from etils import epy

from ufc_jax.contracts.control import Metrics
from ufc_jax.errors import UserError
from ufc_jax.ufc_bert.controls.base import TransformerControl

with epy.lazy_imports():
    import jax
    import jax.numpy as jnp
    import numpy as np
    from PIL import Image, ImageChops

    from ufc_jax import metrics
    from ufc_jax.contracts import probe as probing
    from ufc_jax.data import images
    from ufc_jax.parallel import sharding
    from ufc_jax.ufc_bert import hook_types, inpainting, sequence

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Demo, DemoExample, Generation, Sample, SampleFunction
    from ufc_jax.ufc_bert.inputs import SamplerInputs

# The weight of the unconditional log probability. At 1, all tokens would tie without controls.
UNCONDITIONAL_WEIGHT = 0.9
EVALUATION_STRENGTH, DEMO_STRENGTH = 0.6, 0.8


class Edit(NamedTuple):
    strength: float
    editable: Any  # a mode "1" image


def _compute_disagreement(network: Any, variables: Any, inputs: Any) -> jax.Array:
    """Returns how much less likely the controls make each code in `inputs.preserved`.

    All codes are masked, because a token is likely given its neighbors regardless of the prompt.
    """

    def compute_log_probs(variables: Any, controls: Any, codes: jax.Array) -> jax.Array:
        logits = network.apply(variables, controls, jnp.full_like(codes, sequence.ABSENT)).logits
        return jnp.take_along_axis(jax.nn.log_softmax(logits), codes[..., None], -1)[..., 0]

    def compute_on_device(variables: Any, inputs: Any) -> jax.Array:
        unconditional, conditional = (
            compute_log_probs(variables, pack(inputs), inputs.preserved)
            for pack in (network.pack_negative_controls, network.pack_controls)
        )
        return UNCONDITIONAL_WEIGHT * unconditional - conditional

    return sharding.map_over_devices(compute_on_device)(variables, inputs)


def mask_least_likely(edit: Edit, generation: Generation, inputs: SamplerInputs) -> SamplerInputs:
    """Sets the fraction `edit.strength` of each row's editable codes to ABSENT."""
    model, layout = generation.model, generation.model.layout
    hidden = inpainting.InpaintingCanvas.from_image(
        generation.image, edit.editable, layout.image_size, "pad"
    ).hidden
    is_editable = inpainting.find_hidden_tokens(hidden, layout.stride)
    scores = model.apply_network(jax.jit(_compute_disagreement, static_argnums=0), inputs)
    rank = np.argsort(np.argsort(-np.where(is_editable, scores, -np.inf), kind="stable"))
    is_masked = rank < math.ceil(edit.strength * is_editable.sum() - 1e-6)
    return inputs._replace(preserved=np.where(is_masked, sequence.ABSENT, inputs.preserved))


class Strength(TransformerControl):
    help, parse = "the fraction of --image to resample, from 0 to 1", float
    widget_type, requires, stages = "canvas", ("image",), ("ufc_bert",)
    metric_columns = (
        ("lpips_to_source", "LPIPS to the source image", 1, 3),
        ("lpips_to_target", "LPIPS to the caption's image ↓", 1, 3),
    )

    @classmethod
    def parse_value(cls, value: Any) -> float:
        if not (isinstance(strength := super().parse_value(value), float) and 0 <= strength <= 1):
            raise UserError(f"strength must be a number from 0 to 1, got {value!r}.")
        return strength

    @classmethod
    def load_value(cls, value: float, generation: Generation) -> Edit | None:
        editable = generation.take_repaint(default=True)
        if value < 1:
            return Edit(value, editable)
        generation.repaint = editable  # resampling every editable token is plain inpainting
        return None

    @classmethod
    def prepare_inputs(
        cls, value: Edit, generation: Generation, inputs: SamplerInputs
    ) -> SamplerInputs:
        """Encodes the whole image, including any margins around it."""
        pixels = generation.make_inpainting(Image.new("1", generation.image.size)).filled
        return inputs.with_preserved(generation.model.vqgan.encode(pixels[None]).ravel())

    @classmethod
    def wrap_sampler(
        cls, value: Edit, generation: Generation, sample: SampleFunction
    ) -> SampleFunction:
        def sample_edits(inputs: SamplerInputs) -> Iterator[Sample]:
            for chunk in inputs.split_rows(hook_types.CHUNK_ROWS):
                yield from sample(mask_least_likely(value, generation, chunk))

        return sample_edits

    @classmethod
    def postprocess_image(
        cls,
        value: Edit,
        generation: Generation,
        image: Image.Image,
        preserved: np.ndarray,
    ) -> Image.Image:
        """Restores the source pixels of the preserved tokens, and all that are not editable."""
        layout, size = generation.model.layout, value.editable.size
        masked, nearest = (
            Image.fromarray(preserved.reshape(layout.grid) < 0),
            Image.Resampling.NEAREST,
        )
        masked = masked.resize(layout.image_size, nearest)
        masked = masked.resize(size, nearest, images.get_padded_box(size, layout.image_size))
        repaint = ImageChops.logical_and(masked, value.editable)
        return generation.make_inpainting(repaint).blend_and_paste(np.asarray(image))

    @classmethod
    def get_warmup_values(cls, image: Image.Image) -> dict[str, Any]:
        return {"image": image, cls.name: 0.5}

    @classmethod
    def evaluate_control(cls, probe: probing.ControlProbe) -> dict[str, Metrics]:
        """Edits each image toward the caption of another."""
        if not any(probe.captions):
            return {}
        edits = [{"image": image, cls.name: EVALUATION_STRENGTH} for image in probe.real_images]
        edited = probe.generate(edits, probe.shift_examples(probe.captions).tolist())
        source, target = (
            metrics.lpips(x, edited, probe.vgg)
            for x in (probe.real_images, probe.shift_examples(probe.real_images))
        )
        return {"Edit": probe.average_scores(lpips_to_source=source, lpips_to_target=target)}

    @classmethod
    def make_demo(cls, model: Any, example: DemoExample, other: DemoExample) -> Demo:
        title = f"An edit, at strength {DEMO_STRENGTH}"
        values = {"image": example.image, cls.name: DEMO_STRENGTH}
        return hook_types.Demo(title, other.caption, values, [(example.image, "image")])
