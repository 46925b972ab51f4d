"""DM-GAN (Zhu et al., 2019): AttnGAN with a dynamic memory instead of word attention."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ufc_jax.gans.attngan import AttentionWeights, AttnGanGenerator, attend_to_words
from ufc_jax.gans.layers import FeatureMap
from ufc_jax.gans.text_features import TextFeatures


class DynamicMemory(nn.Module):
    @nn.compact
    def __call__(
        self, regions: FeatureMap, text: TextFeatures
    ) -> tuple[FeatureMap, AttentionWeights]:
        width = regions.shape[-1]

        def apply_dense_relu(name: str, x: jax.Array, output_width: int) -> jax.Array:
            return nn.relu(nn.Dense(output_width, name=name)(x))

        # The writing gate interpolates between each word and the pooled image features.
        pooled = jax.lax.stop_gradient(regions.mean((1, 2), jnp.float32))[:, None]
        word_gate, image_gate = (nn.Dense(1, use_bias=False, name=name) for name in "ab")
        write_gate = nn.sigmoid(word_gate(text.words) + image_gate(pooled))
        memory = write_gate * apply_dense_relu("m_w", text.words, 2 * width)
        memory += (1 - write_gate) * apply_dense_relu("m_r", pooled, 2 * width)

        # Key addressing and value reading.
        keys, values = (apply_dense_relu(name, memory, width) for name in ("key", "value"))
        context, weights = attend_to_words(regions, keys, values, text.is_word)

        gate_inputs = jnp.concatenate([context, regions], -1)
        response_gate = nn.sigmoid(nn.Dense(1, name="response")(gate_inputs))
        regions = (response_gate * context + (1 - response_gate) * regions).astype(regions.dtype)
        return jnp.concatenate([regions, regions], -1), weights  # the width of `WordAttention`


class DmGanGenerator(AttnGanGenerator):
    @nn.nowrap
    def make_attention(self) -> nn.Module:
        return DynamicMemory()
