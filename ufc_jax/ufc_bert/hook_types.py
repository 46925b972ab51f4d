"""The types that a control's generation and demo hooks exchange with the model."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ufc_jax.data.dataset import Example
from ufc_jax.data.images import Size
from ufc_jax.ufc_bert.inpainting import InpaintingCanvas
from ufc_jax.ufc_bert.inputs import SamplerInputs

CHUNK_ROWS = 256  # that a wrapped sampler processes at a time, to bound memory and latency
UNKNOWN_COLOR = "#bbbbbb"  # in a demo, marks the region that the model fills in


class Sample(NamedTuple):
    """One generated image before postprocessing."""

    pixels: np.ndarray  # uint8 [height, width, 3]
    preserved: np.ndarray  # the codes that the sampler was given
    trace: Any = None  # the sampler's `SamplingTrace`, if it has one


SampleFunction = Callable[[SamplerInputs], Iterator[Sample]]


@dataclasses.dataclass
class Generation:
    """The state that the controls of one request share. Their `load_value` hooks fill it in.

    Attributes:
        model: The `StageTwoModel`.
        size: The width and height of the canvas, in the model's pixels.
        resize_mode: How training resized images: "crop" or "pad".
        sampler: None selects the config's.
        image: The source image, if the request has one.
        repaint: A mode "1" mask of the part of `image` to inpaint.
    """

    model: Any
    size: Size
    resize_mode: str
    sampler: Any = None
    image: Any = None
    repaint: Image.Image | None = None

    @cached_property
    def inpainting(self) -> InpaintingCanvas | None:
        return self.make_inpainting(self.repaint) if self.repaint else None

    def make_inpainting(self, repaint: Image.Image) -> InpaintingCanvas:
        return InpaintingCanvas.from_image(self.image, repaint, self.size, self.resize_mode)

    def take_repaint(self, default: bool) -> Image.Image:
        """Removes and returns `repaint`, for a control that repaints the image itself.

        Args:
            default: The value of every pixel if there is no mask.
        """
        repaint, self.repaint = self.repaint, None
        return repaint or Image.new("1", self.image.size, 255 * default)


class DemoExample(NamedTuple):
    """A dataset example for the sample grid, with its image at the model's size."""

    source: Example
    caption: str
    image: Image.Image


class Demo(NamedTuple):
    """One call of `generate` in the sample grid."""

    title: str  # of its row
    prompt: str
    values: dict[str, Any]  # of the controls
    inputs: Sequence[tuple[Image.Image, str]] = ()  # the images to show first, with their labels
