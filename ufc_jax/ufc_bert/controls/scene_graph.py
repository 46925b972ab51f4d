"""The prompt's scene graph, which VICTR parses and embeds. Neither paper combines the two."""

from typing import TYPE_CHECKING, Any

from etils import epy
from ml_collections import ConfigDict

from ufc_jax.ufc_bert.controls.base import TransformerControl

with epy.lazy_imports():
    import flax.linen as nn
    import jax
    import jax.numpy as jnp

    from ufc_jax.ufc_bert import masking, scene_features, sequence
    from ufc_jax.victr import embedding

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.sequence import (
        ControlSequence,
        ExampleRandomness,
        Features,
        Segment,
        SequenceSpec,
    )

SCRAMBLE_PROBABILITY = 0.5  # of a caption that has nodes, so that the model learns to read those


def _get_node_mask(scene: jax.Array, layout: SequenceSpec) -> jax.Array:
    return embedding.SceneFields.from_ids(scene).present[: layout.max_nodes]


class SceneGraph(TransformerControl):
    """Adds a token for each object, or with `victr_nodes=0` fuses the objects into the words."""

    name, is_user_input = "scene_graph", False

    @classmethod
    def is_enabled(cls, config: ConfigDict, stage: str) -> bool:
        return bool(config[stage].get("victr"))

    @classmethod
    def transform_example(
        cls, example: Features, randomness: ExampleRandomness, layout: SequenceSpec
    ) -> Features:
        scene = jnp.where(randomness.has_text, example[sequence.SCENE], sequence.ABSENT)
        text = example[sequence.TEXT]
        if layout.max_nodes:
            choice_key, order_key = jax.random.split(jax.random.fold_in(randomness.text_key, 1))
            is_scrambled = jax.random.bernoulli(choice_key, SCRAMBLE_PROBABILITY)
            is_scrambled &= _get_node_mask(scene, layout).any()
            text = jnp.where(
                is_scrambled, masking.scramble_caption(order_key, text, layout.vocab_size), text
            )
        return example | {sequence.SCENE: scene, sequence.TEXT: text}

    @classmethod
    def make_module(cls, network: Any) -> nn.Module:
        arguments = network.layout, network.victr_roles, network.dtype
        return scene_features.SceneFeatures(*arguments, name="scenes")

    @classmethod
    def make_segments(cls, example: Features, layout: SequenceSpec) -> list[Segment]:
        if sequence.SCENE not in example:  # the unconditional pass of guidance
            return []
        is_present = _get_node_mask(example[sequence.SCENE], layout)
        tokens = jnp.where(
            is_present, layout.first_node_token + jnp.arange(layout.max_nodes), sequence.PAD
        )
        return [sequence.Segment(tokens, jnp.zeros_like(tokens), is_text=True)]

    @classmethod
    def embed_tokens(cls, module: nn.Module, x: jax.Array, controls: ControlSequence) -> jax.Array:
        scene = controls.features.get(sequence.SCENE)
        return x if scene is None else module(x, controls.tokens, scene)
