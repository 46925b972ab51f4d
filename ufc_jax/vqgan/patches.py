"""A patch encoder and a transformer decoder, neither of which is in the paper.

Each code of the patch encoder depends only on its own patch. An aligned crop therefore gets the
same codes as it has inside the full image, which are the codes that stage two was trained on.
"""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from ufc_jax.nets.convolution import Conv
from ufc_jax.nets.layers import Dense, gelu
from ufc_jax.nets.transformer import Transformer, TransformerConfig
from ufc_jax.vqgan.config import Pixels, VqganConfig

ENCODER_BLOCK_COUNT = 2
HEAD_WIDTH = 32
FREQUENCIES = np.pi / 2 ** np.arange(1, 7, 0.5, dtype=np.float32)  # radians per grid cell


def _depth_to_space(x: Array, factor: int) -> Array:
    return rearrange(x, "n h w (p q c) -> n (h p) (w q) c", p=factor, q=factor)


def _make_sinusoidal_positions(
    row_count: int, column_count: int
) -> Float[Array, "rows columns features"]:
    """Unlike a learned table, these embeddings are defined for a grid of any size."""
    angles = np.indices((row_count, column_count), np.float32)[..., None] * FREQUENCIES
    return jnp.concatenate([*np.sin(angles), *np.cos(angles)], axis=-1)


class PatchEncoder(nn.Module):
    """A residual MLP, applied to each patch independently."""

    config: VqganConfig
    dtype: str
    remat: bool

    @nn.compact
    def __call__(self, pixels: Pixels) -> Array:
        stride, width = self.config.stride, 2 * self.config.widths[-1]
        x = rearrange(pixels, "n (h p) (w q) c -> n h w (p q c)", p=stride, q=stride)
        x = Dense(width, self.dtype, name="first")(x)
        for i in range(ENCODER_BLOCK_COUNT):
            y = Dense(width, self.dtype, name=f"up_{i}")(nn.LayerNorm(name=f"norm_{i}")(x))
            x += Dense(width, self.dtype, name=f"down_{i}")(gelu(y))
        x = nn.LayerNorm(name="norm")(x)
        return Dense(self.config.code_width, "float32", name="project")(x)


class TransformerDecoder(nn.Module):
    """A transformer over the code grid, followed by convolutional upsampling levels."""

    config: VqganConfig
    dtype: str
    remat: bool

    @nn.compact
    def __call__(self, vectors: Float[Array, "n h w d"]) -> Pixels:
        config, (*upsampling_widths, width) = self.config, self.config.widths
        batch_size, row_count, column_count, _ = vectors.shape
        sinusoids = _make_sinusoidal_positions(row_count, column_count)
        positions = Dense(width, self.dtype, 0.1, name="positions")(sinusoids)
        x = Conv(width, self.dtype, name="first")(vectors) + positions
        transformer = Transformer(
            TransformerConfig(config.layers, width, width // HEAD_WIDTH, dropout=0.0),
            self.dtype,
            self.remat,
            name="transformer",
        )
        lengths = jnp.full(batch_size, row_count * column_count)
        x = transformer(x.reshape(batch_size, -1, width), lengths).reshape(x.shape)
        for level, width in reversed([*enumerate(upsampling_widths)]):
            x = _depth_to_space(Dense(4 * width, self.dtype, name=f"resample_{level}")(x), 2)
            for i in range(config.blocks):
                y = Conv(width, self.dtype, name=f"conv_{level}_{i}_1")(nn.swish(x))
                x += Conv(width, self.dtype, name=f"conv_{level}_{i}_2")(nn.swish(y)) / 2
        init = nn.initializers.normal(1e-3)
        to_rgb = Conv(3 * config.patch**2, self.dtype, kernel_init=init, name="last")
        return _depth_to_space(to_rgb(nn.swish(x)).astype(jnp.float32), config.patch)
