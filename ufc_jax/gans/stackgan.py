"""StackGAN (Zhang et al., 2017): stage I generates a small image, and stage II refines it."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ufc_jax.gans.discriminators import DiscriminatorSpec
from ufc_jax.gans.layers import (
    STAGE_TWO_CONDITION_STREAM,
    FeatureMap,
    GeneratorBase,
    GeneratorOutput,
)
from ufc_jax.gans.text_features import TextFeatures, apply_text_conditioner
from ufc_jax.nets.convolution import Conv


class StageOneGenerator(GeneratorBase):
    use_glu = False
    discriminator_spec = DiscriminatorSpec(scales=(0,), has_unconditional_head=False)

    @nn.compact
    def __call__(self, text: TextFeatures, keys: PRNGKeyArray) -> GeneratorOutput:
        sentence = apply_text_conditioner(text, self.config.roles).sentence
        x, kl = self.apply_first_stage(sentence, keys, self.config.width // 2)
        return GeneratorOutput([self.to_rgb(x)], [], kl)


class StageTwoGenerator(GeneratorBase):
    """Takes stage I's images instead of noise."""

    use_glu = False
    discriminator_spec = DiscriminatorSpec(scales=(2,))

    @nn.compact
    def __call__(
        self, text: TextFeatures, keys: PRNGKeyArray, stage_one_images: FeatureMap
    ) -> GeneratorOutput:
        sentence = apply_text_conditioner(text, self.config.roles).sentence
        condition, kl = self.sample_condition(sentence, keys, STAGE_TWO_CONDITION_STREAM)
        # The bottleneck is 4 times `grid_shape`, the paper's 16x16. A smaller one loses the input.
        downsampling_count = max(self.config.doublings - 2, 0)
        x = nn.relu(self.apply_conv(stage_one_images, self.config.width))
        for _ in range(downsampling_count):
            x = self.apply_downsampling(x)
        tiled = jnp.broadcast_to(condition[:, None, None], (*x.shape[:3], self.config.condition))
        x = self.apply_block(Conv, jnp.concatenate([x, tiled], -1), x.shape[-1])
        x = self.apply_residual_blocks(x)
        for _ in range(downsampling_count + 2):
            x = self.apply_upsampling(x)
        return GeneratorOutput([stage_one_images, self.to_rgb(x)], [], kl)
