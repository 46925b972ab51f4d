"""The text features that condition the generators and discriminators, with or without VICTR."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ufc_jax.nets.layers import normalize_l2
from ufc_jax.victr.fusion import Fusion, ObjectEmbeddings
from ufc_jax.victr.nodes import NodeFeatures


class TextFeatures(NamedTuple):
    words: Float[Array, "batch length d"]  # zero at padding
    is_word: Bool[Array, "batch length"]
    sentence: Float[Array, "batch d"]
    objects: ObjectEmbeddings | None = None  # the scene graph's embeddings, with `victr`
    nodes: NodeFeatures | None = None  # replaces `objects`, with `victr_nodes`


class TextConditioner(nn.Module):
    """Fuses DAMSM's text features with any scene graph, and normalizes them.

    With `objects`, the outputs are VICTR-W and VICTR-S (section 3.5). With `nodes`, the nodes are
    appended to the words, and their sum is concatenated to the sentence vector.
    """

    roles: bool

    @nn.compact
    def __call__(self, text: TextFeatures) -> TextFeatures:
        width = text.sentence.shape[-1]
        words, is_word, sentence = text.words, text.is_word, text.sentence
        if text.nodes:
            # After a linear projection, the sum would not encode which object has which role.
            hidden_layer = nn.Dense(4 * width, kernel_init=nn.initializers.normal(0.5))
            nodes = nn.Dense(width)(nn.gelu(hidden_layer(text.nodes.features)))
            nodes *= text.nodes.present[..., None]
            is_word = jnp.concatenate([is_word, text.nodes.present], 1)
            sentence = jnp.concatenate([sentence, nodes.sum(1)], -1)
            words = jnp.concatenate([words, nodes], 1)
        if text.objects:
            words, sentence = Fusion(self.roles)(words, is_word, sentence, text.objects)

        def normalize_parts(x: Array) -> Array:
            # The scene's part is a sum that grows with the caption, and would dominate the text's.
            parts = jnp.split(x, [width], -1)
            return jnp.concatenate([width**0.5 * normalize_l2(part, 1e-6) for part in parts], -1)

        return TextFeatures(normalize_parts(words), is_word, normalize_parts(sentence))


def apply_text_conditioner(text: TextFeatures, roles: bool) -> TextFeatures:
    """Adds a `TextConditioner` to the calling module, under the key that checkpoints use."""
    return TextConditioner(roles, name="Features_0")(text)
