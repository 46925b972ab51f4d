"""Adds to each training batch the inputs that controls compute on the host."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ufc_jax.data.batches import load_example_pixels, map_in_parallel
from ufc_jax.data.dataset import Example
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.errors import UserError
from ufc_jax.settings.common import get_resize_options
from ufc_jax.text.dataset import ImageTextDataset
from ufc_jax.ufc_bert.controls.base import TransformerControl


def get_column(example: Example, column: str) -> Any:
    if (value := example.features.get(column)) is None:
        raise UserError(f"{example.name} has no {column}, which this model reads from the data.")
    return value


@dataclasses.dataclass
class DecodedExample(dict[str, Any]):
    """An example's "image" and columns. An image is decoded and resized on first access."""

    example: Example
    config: ConfigDict

    def __missing__(self, column: str) -> Any:
        value = self.example if column == "image" else get_column(self.example, column)
        if isinstance(value, Example):
            value = load_example_pixels(value, *get_resize_options(self.config.data))
        return self.setdefault(column, value)


def make_batch_function(
    controls: Sequence[type[TransformerControl]],
    examples: ImageTextDataset,
    config: ConfigDict,
    batch_size: int,
) -> Callable[[int, np.ndarray], TokenBatch]:
    """Returns the function from a step and its row indices to those rows of its batch."""
    # Reading `Example`s in place of pixels decodes only the images that a control accesses.
    examples = dataclasses.replace(examples, read_features=examples.dataset.take)
    read_batch = examples.batches(config.seed, batch_size)

    def make_inputs(example: Example, rng: np.random.Generator) -> dict[str, np.ndarray]:
        decoded = DecodedExample(example, config)
        return {x.name: x.make_training_input(decoded, rng, config) for x in controls}

    def make_batch(step: int, rows: np.ndarray) -> TokenBatch:
        selected, tokens = read_batch(step, rows)
        rngs = [np.random.default_rng([config.seed, step, 2, row]) for row in rows]
        inputs = map_in_parallel(
            lambda pair: make_inputs(*pair), [*zip(selected, rngs, strict=True)]
        )
        return tokens._replace(conditions={k: np.stack([x[k] for x in inputs]) for k in inputs[0]})

    return make_batch
