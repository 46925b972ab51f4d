"""AttnGAN (Xu et al., 2018): word attention refines the first image at two higher resolutions."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ufc_jax.gans.discriminators import DiscriminatorSpec
from ufc_jax.gans.layers import FeatureMap, GeneratorBase, GeneratorOutput
from ufc_jax.gans.text_features import TextFeatures, apply_text_conditioner

AttentionWeights = Float[Array, "batch height width words"]
WordFeatures = Float[Array, "batch words d"]


def attend_to_words(
    regions: FeatureMap,
    keys: WordFeatures,
    values: WordFeatures,
    is_word: Bool[Array, "batch words"],
) -> tuple[FeatureMap, AttentionWeights]:
    """Dot-product attention with the image regions as queries. Returns the context and weights."""
    keys, values = keys.astype(regions.dtype), values.astype(regions.dtype)
    logits = jnp.einsum("nhwc,nic->nhwi", regions, keys, preferred_element_type=jnp.float32)
    weights = nn.softmax(logits, where=is_word[:, None, None])
    return jnp.einsum("nhwi,nic->nhwc", weights.astype(regions.dtype), values), weights


class WordAttention(nn.Module):
    """Concatenates each region with its word-context vector (equation 2)."""

    @nn.compact
    def __call__(
        self, regions: FeatureMap, text: TextFeatures
    ) -> tuple[FeatureMap, AttentionWeights]:
        words = nn.Dense(regions.shape[-1], use_bias=False, name="u")(text.words)
        context, weights = attend_to_words(regions, words, words, text.is_word)
        return jnp.concatenate([regions, context], -1), weights


class AttnGanGenerator(GeneratorBase):
    discriminator_spec = DiscriminatorSpec(scales=(0, 1, 2))

    @nn.nowrap
    def make_attention(self) -> nn.Module:
        return WordAttention()

    @nn.compact
    def __call__(self, text: TextFeatures, keys: PRNGKeyArray) -> GeneratorOutput:
        text = apply_text_conditioner(text, self.config.roles)
        x, kl = self.apply_first_stage(text.sentence, keys, self.config.width)
        images, attention = [self.to_rgb(x)], []
        for _ in range(2):
            x, weights = self.make_attention()(x, text)
            x = self.apply_upsampling(self.apply_residual_blocks(x))
            images.append(self.to_rgb(x))
            attention.append(weights)
        return GeneratorOutput(images, attention, kl)
