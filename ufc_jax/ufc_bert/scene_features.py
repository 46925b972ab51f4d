"""Embeds a scene graph in the transformer's text input, with VICTR's frozen tables."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ufc_jax.nets.layers import Dense
from ufc_jax.ufc_bert.sequence import SequenceSpec
from ufc_jax.victr.embedding import EmbeddingTables, look_up
from ufc_jax.victr.fusion import Fusion, ObjectEmbeddings
from ufc_jax.victr.nodes import look_up_nodes


class SceneFeatures(nn.Module):
    layout: SequenceSpec
    roles: bool
    dtype: str

    @nn.compact
    def __call__(
        self, x: Float[Array, "b n d"], tokens: Int[Array, "b n"], scene: Int[Array, "b ids"]
    ) -> Float[Array, "b n d"]:
        """Adds `scene` to the embeddings `x` of `tokens`. It has no effect without text."""
        layout, tables = self.layout, self.variable("frozen", "tables", EmbeddingTables.zeros).value
        if not layout.max_nodes:
            is_word = tokens >= layout.first_text_token
            return x + self.attend_to_objects(x, is_word, look_up(tables, scene))
        features = look_up_nodes(tables, scene, layout.max_nodes).features
        nodes = Dense(x.shape[-1], self.dtype, name="nodes")(features)
        index = tokens[..., None] - layout.first_node_token
        return jnp.where(index < 0, x, jnp.take_along_axis(nodes, index.clip(0), axis=1))

    @nn.nowrap
    def attend_to_objects(
        self, x: Float[Array, "b n d"], is_word: Bool[Array, "b n"], objects: ObjectEmbeddings
    ) -> Float[Array, "b n d"]:
        """Returns the features that the paper's fusion adds to each word."""
        # The sentence features are unused, because the transformer aggregates the words itself.
        fused, _ = Fusion(self.roles)(nn.LayerNorm()(x), is_word, x[:, 0], objects)
        attended = nn.RMSNorm(use_scale=False)(fused[..., x.shape[-1] :])
        return Dense(x.shape[-1], self.dtype, 0.02)(attended) * is_word[..., None]
