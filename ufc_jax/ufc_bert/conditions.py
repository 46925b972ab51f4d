"""The simple case of a control: one array, whose features are added to the target tokens."""

import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from ufc_jax.errors import UserError
from ufc_jax.ufc_bert.controls.base import TransformerControl
from ufc_jax.ufc_bert.hook_types import Generation
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.sequence import OptionalInput, SequenceSpec


class Condition(TransformerControl, nn.Module):  # type: ignore[misc]  # both have a `name`
    """A control that is also the Flax module that embeds it.

    A subclass defines `__call__`, and either `draw`, to compute its input from each training
    image, or `required_columns`, to read it from the dataset. It may override any other part of
    `TransformerControl`.

    Attributes:
        input_shape: The shape of one value in its column. Unused if `draw` is defined.
        layout: The sizes of the network's input sequence.
        width: The number of features that `__call__` must return.
        dtype: The network's compute dtype.
    """

    input_shape: ClassVar[tuple[int, ...]] = ()

    layout: SequenceSpec
    width: int
    dtype: str

    @staticmethod
    def draw(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Computes the input from a training image.

        Args:
            pixels: uint8 [height, width, 3].
            rng: A generator that depends only on the seed, the step and the row.
        """
        raise NotImplementedError

    @classmethod
    def read(cls, value: Any, config: ConfigDict) -> np.ndarray:
        """Converts a parsed value, from a user or from the column, to the network's input.

        Args:
            value: The result of `parse_value`.
            config: The model's config.

        Returns:
            The index of `value` in `choices` if there are any, and otherwise `value` as an array.

        Raises:
            UserError: If `value` is not one of `choices`.
        """
        if not cls.choices:
            return np.asarray(value, None if cls.parse is int else np.float32)
        if np.ndim(value) or value not in cls.choices:
            raise UserError(f"{cls.name} must be one of {cls.choices}, got {value!r}.")
        return np.asarray([*cls.choices].index(value), np.int32)

    def __call__(self, x: Array) -> Float[Array, "batch #n width"]:
        """Maps a batch of inputs to features for each target token, or one vector for all."""
        raise NotImplementedError

    @classmethod
    def _make_blank(cls, width: int, height: int) -> np.ndarray:
        if cls.draw is not Condition.draw:
            pixels = np.zeros((height, width, 3), np.uint8)
            return np.zeros_like(cls.draw(pixels, np.random.default_rng(0)))
        return np.zeros(
            cls.input_shape, np.int32 if cls.choices or cls.parse is int else np.float32
        )

    @classmethod
    def _read_checked(cls, value: Any, config: ConfigDict) -> np.ndarray:
        """Returns `read`'s result with the shape and dtype that the network is trained on."""
        blank = cls._make_blank(config.data.width, config.data.height)
        try:
            array = np.asarray(cls.read(value, config))
        except UserError:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(f"{cls.name} cannot be {reprlib.repr(value)}: {error}") from error
        if array.shape != blank.shape:
            raise UserError(f"{cls.name} must have shape {blank.shape}, got {array.shape}.")
        is_inexact = blank.dtype.kind != "f" and np.any(array.astype(blank.dtype) != array)
        if is_inexact or not np.isfinite(array).all():
            raise UserError(f"{cls.name} must be finite {blank.dtype}, got {reprlib.repr(value)}.")
        if cls.parse is int and blank.dtype.kind == "i" and array.min() < 0:  # `nn.Embed` wraps
            raise UserError(f"{cls.name} must be 0 or more, got {reprlib.repr(value)}.")
        return array.astype(blank.dtype)

    @classmethod
    def make_blank_input(cls, layout: SequenceSpec) -> np.ndarray:
        return cls._make_blank(*layout.image_size)

    @classmethod
    def make_training_input(
        cls, example: Mapping[str, Any], rng: np.random.Generator, config: ConfigDict
    ) -> np.ndarray:
        if cls.draw is not Condition.draw:
            return cls.draw(example["image"], rng)
        (column,) = cls.required_columns
        return cls._read_checked(cls.parse_value(example[column]), config)

    @classmethod
    def make_module(cls, network: Any) -> nn.Module:
        return cls(
            network.layout,
            network.transformer_config.width,
            network.dtype,
            name=f"condition_{cls.name}",
        )

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> np.ndarray:
        return cls._read_checked(value, generation.model.config)

    @classmethod
    def prepare_inputs(
        cls, value: np.ndarray, generation: Generation, inputs: SamplerInputs
    ) -> SamplerInputs:
        module = cls.make_module(generation.model.network)
        params = generation.model.variables["params"].get(module.name, {})
        # An index beyond an `nn.Embed` table gives NaN, which would decode to arbitrary codes.
        if not np.isfinite(module.bind({"params": params})(value[None])).all():
            raise UserError(f"{cls.name}={value} is outside the range that the model can embed.")
        return inputs.with_feature(cls.name, OptionalInput(value, np.True_))
