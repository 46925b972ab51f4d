"""The argument of `Control.evaluate_control`."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ufc_jax import metrics
from ufc_jax.data.dataset import Example, get_first_captions
from ufc_jax.data.images import Box, Size
from ufc_jax.metrics.estimates import estimate_means
from ufc_jax.metrics.pairs import MAX_PSNR


def get_center_box(size: Size) -> Box:
    width, height = size
    return width // 4, height // 3, width * 3 // 4, height * 2 // 3


@dataclasses.dataclass(frozen=True)
class ControlProbe(abc.ABC):
    """Generates the images of one table row, one for each held-out example.

    In a baseline row, `generate` returns the real images or their reconstructions, which is the
    result of following a control exactly.

    Attributes:
        model: The `Model` under evaluation.
        examples: The held-out examples. Their `features` hold the controls' `required_columns`.
        real_images: The examples' images, uint8 [n, height, width, 3].
        vgg: The weights to pass to `metrics.lpips`.
    """

    model: Any
    examples: Sequence[Example]
    real_images: np.ndarray
    vgg: str

    @property
    def captions(self) -> list[str]:
        """The first caption of each example."""
        return get_first_captions(self.examples)

    @property
    def center_box(self) -> Box:
        """A box of half the images' width and a third of their height."""
        return get_center_box(self.real_images.shape[2:0:-1])

    @staticmethod
    def shift_examples(values: Any) -> np.ndarray:
        """Replaces each example's value with a distant one's. Adjacent ones are often similar.

        Args:
            values: One value for each example.
        """
        return np.roll(values, len(values) // 2, axis=0)

    @staticmethod
    def average_scores(**scores: np.ndarray) -> dict[str, float]:
        """Returns the mean of each array of per-example `scores`, with a confidence interval."""
        return estimate_means(**scores)

    def compare_images(self, real: np.ndarray, generated: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the LPIPS and the PSNR of each pair of uint8 images.

        Args:
            real: Images [n, height, width, 3].
            generated: Images of the same shape.
        """
        psnr = np.minimum(metrics.psnr(real, generated), MAX_PSNR)
        return {"lpips": metrics.lpips(real, generated, self.vgg), "psnr": psnr}

    @abc.abstractmethod
    def generate(
        self, controls: Sequence[Mapping[str, Any]], prompts: Sequence[str] = ()
    ) -> np.ndarray:
        """Generates one image for each example.

        Args:
            controls: For each example, keyword arguments of `Model.generate`.
            prompts: For each example, a prompt. By default there is none.

        Returns:
            uint8 [n, height, width, 3].
        """

    @abc.abstractmethod
    def generate_without_controls(self, prompts: Sequence[str] = ()) -> np.ndarray:
        """Returns the images to compare those of `generate` with, for the same `prompts`."""
