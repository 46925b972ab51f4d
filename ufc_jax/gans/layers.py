"""The generators' config, output type and shared layers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ufc_jax.nets.convolution import Conv, Halve, Upsample
from ufc_jax.nets.layers import Dense, get_activation_dtype

FeatureMap = Float[Array, "batch height width channels"]

# Each is folded into an example's key, to give an independent random stream.
CONDITION_STREAM, NOISE_STREAM, STAGE_TWO_CONDITION_STREAM = range(3)


@dataclasses.dataclass(frozen=True)
class GeneratorConfig:
    """A generator's hyperparameters. `width` to `condition` are its `network` settings."""

    size: tuple[int, int]  # the final image's width and height, 4 times the first stage's
    width: int  # the base channel count
    blocks: int  # residual blocks per refinement stage
    doublings: int  # upsampling layers in the first stage
    noise: int  # the noise vector's dimension
    condition: int  # the condition vector's dimension
    roles: bool  # the `victr_roles` setting
    dtype: str

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The height and width of the first feature map."""
        return self.size[1] >> self.doublings + 2, self.size[0] >> self.doublings + 2


class GeneratorOutput(NamedTuple):
    images: list[FeatureMap]  # one per stage, in [-1, 1]
    attention: list[Float[Array, "batch height width words"]]  # one per stage with word attention
    kl: Float[Array, ""]  # the KL divergence of the condition from N(0, I)


def _sample_normal(keys: PRNGKeyArray, stream: int, width: int) -> Float[Array, "batch width"]:
    """Uses one key per example, so that an image does not depend on the rest of its batch."""
    return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, stream), (width,)))(keys)


class GeneratorBase(nn.Module):
    """The layers that the generators share. Activations are GLUs if `use_glu`, and else ReLUs."""

    config: GeneratorConfig
    training: bool = False

    use_glu = True

    @nn.nowrap
    def apply_batch_norm(self, x: Array) -> Array:
        """Under `jax.jit`, the statistics cover the global batch, however it is sharded."""
        dtype = get_activation_dtype(self.config.dtype)
        return nn.BatchNorm(not self.training, momentum=0.9, dtype=dtype)(x)

    @nn.nowrap
    def apply_block(self, layer_type: Callable[..., nn.Module], x: Array, width: int) -> Array:
        """Applies a layer, batch norm and the activation. The output has `width` channels."""
        layer = layer_type(width * (1 + self.use_glu), dtype=self.config.dtype, use_bias=False)
        x = self.apply_batch_norm(layer(x))
        return nn.glu(x) if self.use_glu else nn.relu(x)

    @nn.nowrap
    def apply_downsampling(self, x: FeatureMap) -> FeatureMap:
        return self.apply_block(Halve, x, 2 * x.shape[-1])

    @nn.nowrap
    def apply_upsampling(self, x: FeatureMap) -> FeatureMap:
        return self.apply_block(Upsample, x, x.shape[-1] // 2)

    @nn.nowrap
    def apply_conv(self, x: FeatureMap, width: int) -> FeatureMap:
        return Conv(width, self.config.dtype, use_bias=False)(x)

    @nn.nowrap
    def apply_residual_blocks(self, x: FeatureMap) -> FeatureMap:
        width = x.shape[-1]
        for _ in range(self.config.blocks):
            x += self.apply_batch_norm(self.apply_conv(self.apply_block(Conv, x, width), width))
            x = x if self.use_glu else nn.relu(x)
        return x

    @nn.nowrap
    def to_rgb(self, x: FeatureMap) -> FeatureMap:
        return jnp.tanh(self.apply_conv(x, 3).astype(jnp.float32))

    @nn.nowrap
    def sample_condition(
        self, sentence: Array, keys: PRNGKeyArray, stream: int = CONDITION_STREAM
    ) -> tuple[Array, Array]:
        """Conditioning augmentation. Returns the condition and its KL divergence per dimension."""
        width = self.config.condition
        moments = Dense(2 * width * (1 + self.use_glu), self.config.dtype, gain=0.5)(sentence)
        mean, log_variance = jnp.split(nn.glu(moments) if self.use_glu else moments, 2, axis=-1)
        kl = (mean**2 + jnp.exp(log_variance) - 1 - log_variance).mean() / 2
        return mean + jnp.exp(log_variance / 2) * _sample_normal(keys, stream, width), kl

    @nn.nowrap
    def apply_first_stage(
        self, sentence: Array, keys: PRNGKeyArray, width: int
    ) -> tuple[FeatureMap, Array]:
        """Returns the first image's feature map, with `width` channels, and the KL divergence."""
        config, (row_count, column_count) = self.config, self.config.grid_shape
        condition, kl = self.sample_condition(sentence, keys)
        x = jnp.concatenate([condition, _sample_normal(keys, NOISE_STREAM, config.noise)], -1)
        x = self.apply_block(nn.Dense, x, row_count * column_count * width << config.doublings)
        x = x.reshape(len(x), row_count, column_count, -1)
        for _ in range(config.doublings):
            x = self.apply_upsampling(x)
        return x, kl
