"""The hooks through which a control takes part in training, the network and generation."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ml_collections import ConfigDict

from ufc_jax.contracts.control import Control
from ufc_jax.errors import UserError

if TYPE_CHECKING:
    import flax.linen as nn
    import jax
    import numpy as np
    from PIL import Image

    from ufc_jax.data import dataset
    from ufc_jax.ufc_bert.hook_types import Demo, DemoExample, Generation, SampleFunction
    from ufc_jax.ufc_bert.inputs import SamplerInputs
    from ufc_jax.ufc_bert.sequence import (
        ControlSequence,
        ExampleRandomness,
        Features,
        Segment,
        SequenceSpec,
    )

BOX_FORMAT = "left,top,right,bottom"


def parse_box(text: str) -> tuple[int, ...]:
    if text.count(",") != 3:
        raise UserError(f"expected four integers, {BOX_FORMAT}.")
    return tuple(map(int, text.split(",")))


class TransformerControl(Control):
    """A control of UFC-BERT or its autoregressive baseline. Every hook is optional.

    An example is a dict of `Features`, in which a control stores its input under its `name`.

    Attributes:
        stages: The stages that support the control.
        is_user_input: False if the model derives the control from the prompt.
        is_spatial: Whether its input is [height, width, ...], aligned with the generated image.
    """

    stages: ClassVar[tuple[str, ...]] = ("ufc_bert", "autoregressive")
    is_user_input: ClassVar[bool] = True
    is_spatial: ClassVar[bool] = False

    @classmethod
    def is_enabled(cls, config: ConfigDict, stage: str) -> bool:
        """Returns whether the model of `stage` has this control under `config`."""
        return True

    # Training

    @classmethod
    def make_blank_input(cls, layout: SequenceSpec) -> np.ndarray | None:
        """Returns an array with the shape and dtype of `make_training_input`'s, if it has one.

        Args:
            layout: The sizes of the input sequence.
        """
        return None

    @classmethod
    def make_training_input(
        cls, example: Mapping[str, Any], rng: np.random.Generator, config: ConfigDict
    ) -> np.ndarray:
        """Computes the input for one training example on the host. Needs `make_blank_input`.

        Args:
            example: The uint8 [height, width, 3] pixels under "image", and the `required_columns`.
            rng: A generator that depends only on the seed, the step and the row.
            config: The run's config.
        """
        raise NotImplementedError

    @classmethod
    def transform_example(
        cls, example: Features, randomness: ExampleRandomness, layout: SequenceSpec
    ) -> Features:
        """Samples or drops the control in one training example, inside the jitted step.

        By default, an input from `make_training_input` is dropped at a fixed rate.

        Args:
            example: The example's features.
            randomness: Its PRNG keys, and whether it keeps its text and visual controls.
            layout: The sizes of the input sequence.
        """
        return randomness.drop_input(example, cls.name) if cls.name in example else example

    @classmethod
    def make_record(cls, data: dataset.Dataset) -> dict[str, Any]:
        """Returns the JSON entries that generation will find in `model.record`.

        Args:
            data: The dataset that the stage is trained on.
        """
        return {}

    # The network

    @classmethod
    def make_module(cls, network: Any) -> nn.Module | None:
        """Returns the Flax module with the control's parameters in `network`, a transformer."""
        return None

    @classmethod
    def embed(cls, module: nn.Module, value: jax.Array) -> jax.Array:
        """Maps a batch of inputs to [batch, n or 1, width], which is added to the target tokens.

        Args:
            module: The result of `make_module`.
            value: The inputs, with a leading batch axis.
        """
        return module(value)

    @classmethod
    def make_segments(cls, example: Features, layout: SequenceSpec) -> list[Segment]:
        """Returns the control's own tokens in one example. `layout` must reserve their length.

        Args:
            example: The example's features.
            layout: The sizes of the input sequence.
        """
        return []

    @classmethod
    def embed_tokens(cls, module: nn.Module, x: jax.Array, controls: ControlSequence) -> jax.Array:
        """Updates `x`, the [batch, length, width] embeddings of `controls.tokens`.

        Args:
            module: The result of `make_module`.
            x: The embeddings so far.
            controls: The batch's control tokens and features.
        """
        return x

    # Generation. These run only for the controls that are passed.

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> Any:
        """Reads and validates the parsed `value` without running a network.

        Args:
            value: The result of `parse_value`.
            generation: The state that the request's controls share.

        Returns:
            The `value` argument of the next three hooks, or None to skip them.
        """
        return value

    @classmethod
    def prepare_inputs(
        cls, value: Any, generation: Generation, inputs: SamplerInputs
    ) -> SamplerInputs:
        """Returns `inputs`, which has one row for each image, with the control added.

        Args:
            value: The result of `load_value`.
            generation: The state that the request's controls share.
            inputs: The sampler's inputs so far.
        """
        return inputs

    @classmethod
    def wrap_sampler(
        cls, value: Any, generation: Generation, sample: SampleFunction
    ) -> SampleFunction:
        """Returns a replacement for `sample`, which yields a `Sample` for each row of inputs.

        Args:
            value: The result of `load_value`.
            generation: The state that the request's controls share.
            sample: The sampler, wrapped by any earlier controls.
        """
        return sample

    @classmethod
    def postprocess_image(
        cls, value: Any, generation: Generation, image: Image.Image, preserved: np.ndarray
    ) -> Image.Image:
        """Returns the result for a decoded `image`, whose sampler was given `preserved` codes.

        Args:
            value: The result of `load_value`.
            generation: The state that the request's controls share.
            image: The image, processed by any earlier controls.
            preserved: One code for each target token, or -1 where it was sampled.
        """
        return image

    # Figures

    @classmethod
    def make_demo(cls, model: Any, example: DemoExample, other: DemoExample) -> Demo | None:
        """Returns a call that shows the control on `example`, for its row of the sample grid.

        Args:
            model: The model that will run the call.
            example: The example to take the control's input from.
            other: A different example, for a contrasting caption or image.
        """
        return None

    @classmethod
    def make_figures(
        cls, model: Any, examples: Sequence[dataset.Example]
    ) -> dict[str, Image.Image]:
        """Returns additional figures for the report of `evaluate`, by name.

        Args:
            model: The model under evaluation.
            examples: The held-out examples.
        """
        return {}
