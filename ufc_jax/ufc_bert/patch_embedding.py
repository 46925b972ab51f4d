"""Embeds an image-shaped input as one feature vector for each target token."""

import flax.linen as nn
from einops import rearrange
from jaxtyping import Array, Float

from ufc_jax.nets.convolution import Conv
from ufc_jax.nets.layers import Dense, gelu

HIDDEN_WIDTH = 64


class PatchEmbedding(nn.Module):
    patch_size: int
    width: int
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width c"]) -> Float[Array, "batch n d"]:
        x = rearrange(x, "b (h p) (w q) c -> b h w (p q c)", p=self.patch_size, q=self.patch_size)
        x = gelu(Dense(HIDDEN_WIDTH, self.dtype, name="patch")(x))
        x += gelu(Conv(HIDDEN_WIDTH, self.dtype, name="around")(x))
        # Zero-initialized, so that adding this module to a trained model changes no output.
        return Dense(self.width, self.dtype, 0.0, name="last")(x.reshape(len(x), -1, HIDDEN_WIDTH))
