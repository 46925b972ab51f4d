"""Outpainting: a window of the model's size slides along a larger canvas and inpaints it."""

import contextlib
import math
import operator
import reprlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from etils import epy

from ufc_jax.contracts.control import Metrics
from ufc_jax.errors import UserError
from ufc_jax.ufc_bert.controls.base import BOX_FORMAT, TransformerControl, parse_box

with epy.lazy_imports():
    import numpy as np
    from PIL import Image, ImageOps

    from ufc_jax.contracts import probe as probing
    from ufc_jax.data import images
    from ufc_jax.ufc_bert import hook_types, inpainting

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Demo, DemoExample, Generation, Sample, SampleFunction
    from ufc_jax.ufc_bert.inputs import SamplerInputs

MAX_MARGIN = 2**31 - 1  # pixels; the largest side of an image
MAX_CANVAS_WINDOWS = 64  # the canvas's area over the window's


def list_windows(hidden: np.ndarray, size: images.Size) -> list[tuple[slice, slice]]:
    """Orders windows outward from the least hidden one. Neighbors overlap by half or more."""
    sides = np.array(size[::-1])
    excess = hidden.shape - sides
    corners = np.linspace(0, excess, math.ceil(np.max(2 * excess / sides)) + 1).round().astype(int)
    windows = [np.s_[top : top + size[1], left : left + size[0]] for top, left in corners]
    first = np.argmin([hidden[window].sum() for window in windows])
    return [windows[i] for i in np.argsort(np.abs(np.arange(len(windows)) - first), kind="stable")]


def _outpaint_canvases(
    canvas: inpainting.InpaintingCanvas,
    generation: Generation,
    sample: SampleFunction,
    inputs: SamplerInputs,
) -> np.ndarray:
    """Returns one completed canvas for each row of `inputs`."""
    model, is_unknown = generation.model, canvas.hidden
    canvases = canvas.filled[None].repeat(len(inputs.keys), 0)
    spatial_names = [name for name, control in model.controls.items() if control.is_spatial]
    for index, window in enumerate(list_windows(is_unknown, model.layout.image_size)):
        if (hidden := is_unknown[window]).any():
            filled, distance = inpainting.fill_hidden(canvases[:, *window], hidden)
            window_inputs = inputs.crop_features(spatial_names, window)._replace(
                keys=inputs.keys + np.array([0, index << 24], np.uint32),  # above any image index
                preserved=inpainting.encode_preserved(filled, hidden, model.vqgan),
            )
            pixels = np.stack([x.pixels for x in sample(window_inputs)])
            canvases[:, *window] = inpainting.blend_seam(pixels, filled, distance)
            is_unknown[window] = False
    return canvases


class Extend(TransformerControl):
    help, parse = f"pixels to add to --image: {BOX_FORMAT}", parse_box
    widget_type, stages = "canvas", ("ufc_bert",)
    requires, conflicts_with = ("image",), ("strength",)

    @classmethod
    def parse_value(cls, value: Any) -> images.Box:
        margins = super().parse_value(value)
        with contextlib.suppress(TypeError, ValueError):
            left, top, right, bottom = map(operator.index, margins)
            if all(0 <= margin <= MAX_MARGIN for margin in (left, top, right, bottom)):
                return left, top, right, bottom
        raise UserError(
            f"extend is four integers from 0 to {MAX_MARGIN:,}, {BOX_FORMAT}, but got"
            f" {reprlib.repr(value)}."
        )

    @classmethod
    def load_value(cls, value: images.Box, generation: Generation) -> inpainting.InpaintingCanvas:
        """Scales the canvas to cover the model's size, like a training image before its crop."""
        image, window_size = generation.image, generation.size
        size = image.width + value[0] + value[2], image.height + value[1] + value[3]
        scale = max(window_size[0] / size[0], window_size[1] / size[1])
        generation.size = round(size[0] * scale), round(size[1] * scale)
        max_area = MAX_CANVAS_WINDOWS * math.prod(window_size)
        if math.prod(size) > images.MAX_PIXELS or math.prod(generation.size) > max_area:
            raise UserError(
                f"extend would give {size[0]}x{size[1]}. A result has at most"
                f" {images.MAX_PIXELS:,} pixels, and is at most {MAX_CANVAS_WINDOWS} of the"
                " model's images long."
            )
        repaint = ImageOps.expand(generation.take_repaint(default=False), value, 255)
        image = ImageOps.expand(image, value)
        return inpainting.InpaintingCanvas.from_image(image, repaint, generation.size, "crop")

    @classmethod
    def wrap_sampler(
        cls,
        value: inpainting.InpaintingCanvas,
        generation: Generation,
        sample: SampleFunction,
    ) -> SampleFunction:
        def sample_canvases(inputs: SamplerInputs) -> Iterator[Sample]:
            for chunk in inputs.split_rows(hook_types.CHUNK_ROWS):
                canvases = _outpaint_canvases(value, generation, sample, chunk)
                yield from map(hook_types.Sample, canvases, chunk.preserved, strict=True)

        return sample_canvases

    @classmethod
    def postprocess_image(
        cls,
        value: inpainting.InpaintingCanvas,
        generation: Generation,
        image: Image.Image,
        preserved: np.ndarray,
    ) -> Image.Image:
        return value.paste_repainted(np.asarray(image))

    @classmethod
    def evaluate_control(cls, probe: probing.ControlProbe) -> dict[str, Metrics]:
        """Extends the center of each image to the whole."""
        real, (left, top, right, bottom) = probe.real_images, probe.center_box
        margins = left, top, real.shape[2] - right, real.shape[1] - bottom
        centers = real[:, top:bottom, left:right]
        extended = probe.generate([{"image": x, cls.name: margins} for x in centers]).copy()
        extended[:, top:bottom, left:right] = centers
        return {"Extension": probe.average_scores(**probe.compare_images(real, extended))}

    @classmethod
    def make_demo(cls, model: Any, example: DemoExample, other: DemoExample) -> Demo:
        """Extends the top left corner, so that the result has the size of the other cells."""
        width, height = example.image.size
        margins = 0, 0, width // 3, height // 3
        corner = example.image.crop((0, 0, width - margins[2], height - margins[3]))
        shown = [(ImageOps.expand(corner, margins, hook_types.UNKNOWN_COLOR), "image")]
        values = {"image": corner, cls.name: margins}
        return hook_types.Demo("An extension", example.caption, values, shown)
