"""The paper's visual control: patches of codes that follow the text in the input sequence."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etils import epy

from ufc_jax.contracts.control import Metrics
from ufc_jax.errors import UserError
from ufc_jax.ufc_bert.controls.base import BOX_FORMAT, TransformerControl, parse_box
from ufc_jax.ufc_bert.settings import MAX_REFERENCES

with epy.lazy_imports():
    import jax
    import jax.numpy as jnp
    import numpy as np
    from PIL import Image, ImageDraw

    from ufc_jax import metrics
    from ufc_jax.contracts import probe as probing
    from ufc_jax.data import dataset, images
    from ufc_jax.ufc_bert import figures, hook_types, masking, sequence
    from ufc_jax.visualization import image_grid

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Demo, DemoExample, Generation
    from ufc_jax.ufc_bert.inputs import SamplerInputs
    from ufc_jax.ufc_bert.sequence import ExampleRandomness, Features, Segment, SequenceSpec


def _parse_reference(text: str) -> Any:
    path, _, box = text.rpartition("@")
    return (path, parse_box(box)) if path and "," in box and not Path(text).exists() else text


def _load_reference(reference: Any) -> tuple[Image.Image, images.Box | None]:
    source, box, *extra = reference if isinstance(reference, tuple | list) else (reference, None)
    if extra:
        raise UserError("A reference with a box is a pair, as in references=[(image, box)].")
    image = images.open_image(source)
    return image, None if box is None else images.check_box(box, image.size)


def _encode_in_context(
    image: Image.Image, box: images.Box, layout: SequenceSpec, vqgan: Any, resize_mode: str
) -> np.ndarray | None:
    """Slices the box from the whole image's codes, as training does. None if it is too large."""
    size, corners = np.array(layout.image_size), np.reshape(box, (2, 2))
    scale = (np.max if resize_mode == "crop" else np.min)(size / image.size)
    excess = np.array(image.size) * scale - size
    # The crop is centered unless that would cut off the box.
    offset = np.clip(excess / 2, corners[1] * scale - size, corners[0] * scale)
    sides = np.maximum(np.round((corners[1] - corners[0]) * scale / vqgan.config.stride), 1)
    if np.any(sides[::-1] > layout.reference_grid):
        return None
    origin = np.round((corners.mean(0) * scale - offset) / vqgan.config.stride - sides / 2)
    left, top = np.clip(origin, 0, layout.grid[::-1] - sides).astype(int)
    x, y = np.divide(offset, excess, out=np.full(2, 0.5), where=excess > 1e-6)
    codes = vqgan.encode(
        np.asarray(images.fit_image(image, tuple(size), resize_mode, (x, y)))[None]
    )[0]
    return codes[top : top + int(sides[1]), left : left + int(sides[0])]


def _encode_crop(crop: Image.Image, layout: SequenceSpec, vqgan: Any) -> np.ndarray:
    """Encodes `crop` on its own, scaled to fit `layout.reference_grid`."""
    stride, (width, height) = vqgan.config.stride, layout.image_size
    sides = np.array(crop.size[::-1])
    scaled_sides = np.round(sides * np.min(layout.reference_grid / sides))
    rows, columns = np.maximum(scaled_sides, 1).astype(int)
    pixels = np.asarray(images.fit_image(crop, (columns * stride, rows * stride), "crop"))
    # Mirror padding brings it to the only size that the encoder was trained on.
    margins = ((0, height - rows * stride), (0, width - columns * stride), (0, 0))
    return vqgan.encode(np.pad(pixels, margins, "symmetric")[None])[0, :rows, :columns]


def encode_reference(
    image: Image.Image, box: images.Box | None, layout: SequenceSpec, vqgan: Any, resize_mode: str
) -> np.ndarray:
    """Returns the codes in the top left corner of a `layout.reference_grid` of ABSENT."""
    codes = box and _encode_in_context(image, box, layout, vqgan, resize_mode)
    if codes is None:
        codes = _encode_crop(image.crop(box), layout, vqgan)
    margins = [(0, margin) for margin in np.subtract(layout.reference_grid, codes.shape)]
    return np.pad(codes, margins, constant_values=sequence.ABSENT)


def sample_references(key: jax.Array, layout: SequenceSpec, codes: jax.Array) -> jax.Array:
    """Samples one to MAX_REFERENCES rectangles of the target's `codes`."""
    shape = (MAX_REFERENCES, 1, 1, 2)
    count, sides, corners = masking.sample_uniforms(key, (), shape, shape)
    sides = 1 + masking.scale_to_index(sides, jnp.array(layout.reference_grid))
    corners = masking.scale_to_index(corners, jnp.array(layout.grid) - sides + 1)
    cells = np.moveaxis(np.indices(layout.reference_grid), 0, -1)
    is_used = jnp.arange(MAX_REFERENCES) <= masking.scale_to_index(count, MAX_REFERENCES)
    rows, columns = jnp.moveaxis(corners + cells, -1, 0)
    is_present = (cells < sides).all(-1) & is_used[:, None, None]
    return jnp.where(is_present, codes.reshape(layout.grid)[rows, columns], sequence.ABSENT)


def _make_demo(title: str, *examples: DemoExample) -> Demo:
    box = probing.get_center_box(examples[0].image.size)
    shown = [(example.image.copy(), "reference") for example in examples]
    for image, _ in shown:
        ImageDraw.Draw(image).rectangle(
            box, outline=image_grid.HIGHLIGHT_COLOR, width=1 + image.width // 128
        )
    return hook_types.Demo(title, "", {References.name: [(x.image, box) for x in examples]}, shown)


def references_sheet(model: Any, examples: Sequence[dataset.Example]) -> Image.Image:
    """Shows images generated from patches of two and of three images, as in the paper's Figure 4.

    Args:
        model: A UFC-BERT model.
        examples: The examples to take the patches from.
    """
    selected = figures.select_examples(model, examples, (), 10)
    demos = [_make_demo("Two references", *selected[i : i + 2]) for i in (0, 2)]
    demos += [_make_demo("Three references", *selected[i : i + 3]) for i in (4, 7)]
    return figures.render_demos(model, demos, 8)


class References(TransformerControl):
    help, parse = f"IMAGE, or IMAGE@{BOX_FORMAT}; up to three", _parse_reference
    flag, max_count, is_picture, widget_type = "reference", MAX_REFERENCES, True, "references"
    metric_columns = (
        ("reference_match", "Best match, dB ↑", 1, 1),
        ("match_without", "Without the reference, dB", 1, 1),
        ("reference_gain", "Gain, dB ↑", 1, 1),
    )

    @classmethod
    def transform_example(
        cls, example: Features, randomness: ExampleRandomness, layout: SequenceSpec
    ) -> Features:
        patches = sample_references(randomness.visual_key, layout, example[sequence.CODES])
        return example | {cls.name: jnp.where(randomness.has_visual, patches, sequence.ABSENT)}

    @classmethod
    def make_segments(cls, example: Features, layout: SequenceSpec) -> list[Segment]:
        segments = []
        for index, patch in enumerate(example.get(cls.name, ())):
            codes = patch.ravel()
            if index:
                separator = jnp.where((codes >= 0).any(), sequence.SEP, sequence.PAD)
                segments.append(sequence.Segment.from_special_tokens(separator))
            tokens = jnp.where(codes >= 0, sequence.FIRST_CODE + codes, sequence.PAD)
            first_position = 1 + layout.text_length + index * len(codes)
            segments.append(sequence.Segment(tokens, first_position + jnp.arange(len(codes))))
        return segments

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> list:
        return [*map(_load_reference, value)]

    @classmethod
    def prepare_inputs(
        cls, value: list, generation: Generation, inputs: SamplerInputs
    ) -> SamplerInputs:
        arguments = generation.model.layout, generation.model.vqgan, generation.resize_mode
        patches = np.stack([encode_reference(image, box, *arguments) for image, box in value])
        return inputs.with_feature(cls.name, patches)

    @classmethod
    def get_warmup_values(cls, image: Image.Image) -> dict[str, Any]:
        return {cls.name: [image]}

    @classmethod
    def evaluate_control(cls, probe: probing.ControlProbe) -> dict[str, Metrics]:
        """Passes the center of each image with no prompt, which would describe the same content."""
        left, top, right, bottom = box = probe.center_box
        patches = probe.real_images[:, top:bottom, left:right]
        generated = probe.generate([{cls.name: [(image, box)]} for image in probe.real_images])
        match, baseline = (
            np.array([*map(metrics.best_match, patches, x, strict=True)])
            for x in (generated, probe.generate_without_controls())
        )
        scores = {"reference_match": match, "match_without": baseline}
        return {"Reference": probe.average_scores(**scores, reference_gain=match - baseline)}

    @classmethod
    def make_demo(cls, model: Any, example: DemoExample, other: DemoExample) -> Demo:
        return _make_demo("A reference patch", other)

    @classmethod
    def make_figures(
        cls, model: Any, examples: Sequence[dataset.Example]
    ) -> dict[str, Image.Image]:
        return {cls.name: references_sheet(model, examples)}
