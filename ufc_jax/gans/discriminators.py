"""Matching-aware discriminators, one per image resolution, and the adversarial losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from einops import repeat
from jaxtyping import Array, Bool, Float

from ufc_jax.gans.layers import FeatureMap, GeneratorConfig
from ufc_jax.gans.text_features import TextFeatures, apply_text_conditioner
from ufc_jax.nets.convolution import Conv, Halve
from ufc_jax.nets.layers import Dense, get_activation_dtype


class DiscriminatorSpec(NamedTuple):
    """The discriminators that a generator trains against."""

    scales: tuple[int, ...]  # each one's log2 resolution, relative to the first stage's image
    has_unconditional_head: bool = True


class DiscriminatorLogits(NamedTuple):
    """Positive logits classify an image as real."""

    matched: list[Float[Array, " batch"]]  # the conditional head's, then any unconditional head's
    mismatched: Float[Array, " batch"]  # conditioned on the previous example's caption


class Discriminator(nn.Module):
    generator_config: GeneratorConfig
    has_unconditional_head: bool
    width: int
    spectral_norm: bool
    scale: int

    @nn.nowrap
    def make_block(
        self, layer_type: Callable[..., nn.Module], width: int, is_first: bool = False
    ) -> Callable[[FeatureMap], FeatureMap]:
        dtype = self.generator_config.dtype
        conv: Any = layer_type(width, dtype=dtype, use_bias=self.spectral_norm)
        if self.spectral_norm:
            conv = partial(nn.SpectralNorm(conv), update_stats=True)
        if is_first or self.spectral_norm:
            return lambda x: nn.leaky_relu(conv(x), 0.2)
        norm = nn.BatchNorm(use_running_average=False, dtype=get_activation_dtype(dtype))
        return lambda x: nn.leaky_relu(norm(conv(x)), 0.2)

    @nn.compact
    def __call__(self, x: FeatureMap, sentence: Float[Array, "batch d"]) -> DiscriminatorLogits:
        top_level = self.generator_config.doublings - 1
        for level in range(top_level + self.scale + 1):
            x = self.make_block(Halve, self.width << level, is_first=not level)(x)
        for level in reversed(range(top_level, top_level + self.scale)):
            x = self.make_block(Conv, self.width << level)(x)
        joint_block = self.make_block(Conv, self.width << top_level)
        conditional_head = Dense(1, "float32")

        def apply_head(head: Dense, x: FeatureMap) -> Float[Array, " batch"]:
            return head(x.reshape(len(x), -1).astype(jnp.float32))[:, 0]

        def compute_conditional_logits(sentence: Array) -> Float[Array, " batch"]:
            tiled = repeat(sentence, "n d -> n h w d", h=x.shape[1], w=x.shape[2])
            return apply_head(conditional_head, joint_block(jnp.concatenate([x, tiled], -1)))

        matched = [compute_conditional_logits(sentence)]
        if self.has_unconditional_head:
            matched.append(apply_head(Dense(1, "float32"), x))
        return DiscriminatorLogits(matched, compute_conditional_logits(jnp.roll(sentence, 1, 0)))


class MultiScaleDiscriminator(nn.Module):
    generator_config: GeneratorConfig
    spec: DiscriminatorSpec
    width: int
    text_width: int
    spectral_norm: bool

    @nn.compact
    def __call__(
        self, images: Sequence[FeatureMap], text: TextFeatures
    ) -> list[DiscriminatorLogits]:
        config, (scales, has_unconditional_head) = self.generator_config, self.spec
        # The fusion weights are not shared, so that the generator cannot change these inputs.
        sentence = apply_text_conditioner(text, config.roles).sentence
        if self.text_width:
            sentence = nn.leaky_relu(Dense(self.text_width, config.dtype)(sentence), 0.2)
        make_discriminator = partial(
            Discriminator, config, has_unconditional_head, self.width, self.spectral_norm
        )
        return [
            make_discriminator(scale)(x, sentence) for scale, x in zip(scales, images, strict=True)
        ]


def compute_discriminator_loss(
    real: DiscriminatorLogits, fake: DiscriminatorLogits, is_mismatched: Bool[Array, " batch"]
) -> Array:
    """A real image with the previous example's caption is a negative only where `is_mismatched`."""
    positive_losses = [nn.softplus(-logits).mean() for logits in real.matched]
    negative_losses = [nn.softplus(logits).mean() for logits in fake.matched]
    mismatch_loss = (nn.softplus(real.mismatched) * is_mismatched).sum()
    negative_losses.append(mismatch_loss / jnp.maximum(is_mismatched.sum(), 1))
    return jnp.stack(positive_losses).mean() + jnp.stack(negative_losses).mean()


def compute_generator_loss(fake: DiscriminatorLogits) -> Array:
    """The non-saturating GAN loss, summed over the discriminator's heads."""
    return nn.softplus(-jnp.stack(fake.matched)).mean(1).sum()
