"""The guide: an image that the result is aligned with. It is a dataset column or a sketch."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from etils import epy
from ml_collections import ConfigDict

from ufc_jax.contracts.control import Metrics
from ufc_jax.settings.common import SKETCH
from ufc_jax.ufc_bert.controls.base import TransformerControl

with epy.lazy_imports():
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    import numpy as np
    from PIL import Image

    from ufc_jax import metrics
    from ufc_jax.contracts import probe as probing
    from ufc_jax.data import dataset, images
    from ufc_jax.nets import layers
    from ufc_jax.ufc_bert import hook_types, host_inputs, patch_embedding, sequence, sketches

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Demo, DemoExample, Generation
    from ufc_jax.ufc_bert.inputs import SamplerInputs
    from ufc_jax.ufc_bert.sequence import ExampleRandomness, Features, SequenceSpec


def _get_encoding(model: Any) -> images.GuideEncoding:
    """Returns how the training guides were converted to 8 bits."""
    return images.GuideEncoding(*model.record.get("guide_encoding", ()))


def _get_resize_mode(generation: Generation) -> str:
    """A guide is aligned with the source image, which is never cropped."""
    return "pad" if generation.image else generation.resize_mode


class Guide(TransformerControl):
    """The image that `data.guide` names, such as a depth map or a segmentation."""

    help = "a sketch, or another image that the result is aligned with"
    is_picture = is_spatial = True
    metric_columns = (
        ("lpips_without", "Without the guide", 1, 3),
        ("guide_gain", "Gain ↑", 1, 3),
    )

    @classmethod
    def is_enabled(cls, config: ConfigDict, stage: str) -> bool:
        return config.data.get("guide", "") not in ("", SKETCH)

    @classmethod
    def make_blank_input(cls, layout: SequenceSpec) -> np.ndarray:
        return np.zeros((*layout.image_size[::-1], 3), np.uint8)

    @classmethod
    def make_training_input(
        cls, example: Mapping[str, Any], rng: np.random.Generator, config: ConfigDict
    ) -> np.ndarray:
        return example[cls.name]

    @classmethod
    def make_record(cls, data: dataset.Dataset) -> dict[str, Any]:
        return {"guide_encoding": data.guide_encoding}

    @classmethod
    def make_module(cls, network: Any) -> nn.Module:
        arguments = network.layout.stride, network.transformer_config.width, network.dtype
        return patch_embedding.PatchEmbedding(*arguments, name=f"condition_{cls.name}")

    @classmethod
    def embed(cls, module: nn.Module, value: jax.Array) -> jax.Array:
        return module(layers.to_unit_range(value))

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> np.ndarray:
        image = images.open_image(value, encoding=_get_encoding(generation.model))
        return np.asarray(images.fit_image(image, generation.size, _get_resize_mode(generation)))

    @classmethod
    def prepare_inputs(
        cls, value: np.ndarray, generation: Generation, inputs: SamplerInputs
    ) -> SamplerInputs:
        return inputs.with_feature(cls.name, sequence.OptionalInput(value, np.True_))

    @classmethod
    def get_warmup_values(cls, image: Image.Image) -> dict[str, Any]:
        return {cls.name: image}

    @classmethod
    def make_example_guide(cls, model: Any, example: dataset.Example) -> Image.Image:
        """Returns a guide for `example` like those of training."""
        source = host_inputs.get_column(example, cls.name)
        source = dataclasses.replace(source, encoding=_get_encoding(model))
        return Image.fromarray(host_inputs.DecodedExample(source, model.config)["image"])

    @classmethod
    def evaluate_control(cls, probe: probing.ControlProbe) -> dict[str, Metrics]:
        guides = [{cls.name: cls.make_example_guide(probe.model, x)} for x in probe.examples]
        generated = probe.generate(guides, probe.captions)
        guided, unguided = (
            metrics.lpips(probe.real_images, x, probe.vgg)
            for x in (generated, probe.generate_without_controls(probe.captions))
        )
        gain = unguided - guided
        return {
            "Guide": probe.average_scores(lpips=guided, lpips_without=unguided, guide_gain=gain)
        }

    @classmethod
    def make_demo(cls, model: Any, example: DemoExample, other: DemoExample) -> Demo:
        guide = cls.make_example_guide(model, example.source)
        return hook_types.Demo("A guide", example.caption, {cls.name: guide}, [(guide, cls.name)])


class Sketch(Guide):
    """A line drawing, which training synthesizes from each image. Its input is a boolean map."""

    name, widget_type = Guide.name, "sketch"

    @classmethod
    def is_enabled(cls, config: ConfigDict, stage: str) -> bool:
        return config.data.get("guide") == SKETCH

    @classmethod
    def make_blank_input(cls, layout: SequenceSpec) -> np.ndarray:
        return np.zeros(layout.image_size[::-1], bool)

    @classmethod
    def make_training_input(
        cls, example: Mapping[str, Any], rng: np.random.Generator, config: ConfigDict
    ) -> np.ndarray:
        """Drops the sketch on the host, so that only the images in use are decoded."""
        if rng.random() >= sequence.INPUT_PROBABILITY:
            return np.zeros((config.data.height, config.data.width), bool)
        return sketches.synthesize_sketch(example["image"], rng)

    @classmethod
    def transform_example(
        cls, example: Features, randomness: ExampleRandomness, layout: SequenceSpec
    ) -> Features:
        ink = example[cls.name].value
        return example | {cls.name: sequence.OptionalInput(ink, ink.any())}

    @classmethod
    def embed(cls, module: nn.Module, value: jax.Array) -> jax.Array:
        """A blank sketch adds nothing, even if it is marked as present."""
        ink = jnp.float32(value)
        # One channel for ink in each direction, because a patch alone cannot tell what is enclosed.
        sides = (jax.lax.cummax(ink, axis, reverse) for axis in (1, 2) for reverse in (False, True))
        features = module(jnp.stack([ink, *(side / 2 for side in sides)], axis=-1))
        return jnp.where(value.any((1, 2))[:, None, None], features, 0)

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> np.ndarray:
        return sketches.read_sketch(value, generation.size, _get_resize_mode(generation))

    @classmethod
    def make_example_guide(cls, model: Any, example: dataset.Example) -> Image.Image:
        pixels = host_inputs.DecodedExample(example, model.config)["image"]
        ink = sketches.synthesize_sketch(pixels, np.random.default_rng(zlib.crc32(pixels)))
        return Image.fromarray(~ink).convert("RGB")
