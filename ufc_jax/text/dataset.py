"""Reads batches of images with their tokenized captions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ufc_jax.data.batches import EpochShuffle, load_pixels
from ufc_jax.data.dataset import Dataset
from ufc_jax.data.token_cache import TokenBatch, TokenCache, sample_caption_choices
from ufc_jax.settings.common import get_resize_options


class ImageTextBatch(NamedTuple):
    """A training batch.

    Attributes:
        pictures: uint8 images [n, height, width, 3], or their precomputed features.
        tokens: One caption per image. `tokens.text` holds the token ids, padded with -1.
    """

    pictures: PyTree
    tokens: TokenBatch


@dataclasses.dataclass(frozen=True)
class ImageTextDataset:
    """One split's images and tokenized captions.

    Attributes:
        data_config: The config's `data` section, which sets the image size and resize mode.
        dataset: The split's examples.
        tokens: The split's token cache.
        read_features: An optional function from example indices to what replaces their images.
    """

    data_config: ConfigDict
    dataset: Dataset
    tokens: TokenCache
    read_features: Callable[[Sequence[int]], PyTree] | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def load_images(self, indices: Sequence[int]) -> np.ndarray:
        """Returns the images at `indices`, as uint8 [n, height, width, 3]."""
        return load_pixels(self.dataset.take(indices), *get_resize_options(self.data_config))

    def read_examples(
        self, indices: Sequence[int], caption_choices: np.ndarray | None = None
    ) -> ImageTextBatch:
        """Returns the examples at `indices`. `caption_choices` defaults to each first caption."""
        images = (self.read_features or self.load_images)(indices)
        return ImageTextBatch(images, self.tokens.read_batch(indices, caption_choices))

    def batches(self, seed: int, size: int) -> Callable[[int, np.ndarray], ImageTextBatch]:
        """Makes the `batch` function of a `Stage`.

        Args:
            seed: The seed for shuffling, and for choosing among an image's captions.
            size: The global batch size.

        Returns:
            A function from a step and indices into that step's global batch to those examples.
        """
        shuffle = EpochShuffle(seed, len(self), size, self.dataset.get_blocks())

        def read_batch(step: int, batch_indices: np.ndarray) -> ImageTextBatch:
            indices = [*shuffle.get_batch_indices(step)[batch_indices]]
            return self.read_examples(
                indices, sample_caption_choices(seed, step, size)[batch_indices]
            )

        return read_batch
