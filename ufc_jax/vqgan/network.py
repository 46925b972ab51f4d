"""The VQGAN's networks (Esser et al., 2021). With `patch=1`, they match the paper."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from ufc_jax.nets.attention import compute_attention
from ufc_jax.nets.convolution import Conv, Norm, Upsample
from ufc_jax.nets.layers import Dense
from ufc_jax.vqgan.config import Pixels, VqganConfig
from ufc_jax.vqgan.patches import PatchEncoder, TransformerDecoder
from ufc_jax.vqgan.quantiser import Quantised


class ResidualBlock(nn.Module):
    width: int
    groups: int
    dtype: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = x
        for i in (1, 2):
            y = Norm(self.groups, swish=True, name=f"norm{i}")(y)
            y = Conv(self.width, self.dtype, name=f"conv{i}")(y)
        if x.shape[-1] != self.width:
            x = Dense(self.width, self.dtype, name="shortcut")(x)
        return x + y


class AttentionBlock(nn.Module):
    groups: int
    dtype: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = partial(Dense, x.shape[-1], self.dtype)
        y = rearrange(Norm(self.groups, name="norm")(x), "n h w c -> n 1 (h w) c")
        q, k, v = (dense(name=name)(y) for name in "qkv")
        return x + dense(name="mix")(compute_attention(q, k, v, self.dtype)).reshape(x.shape)


class ConvNetworkBase(nn.Module):
    """The layers that the convolutional encoder and decoder share."""

    config: VqganConfig
    dtype: str
    remat: bool

    @nn.nowrap
    def apply_residual_block(self, x: Array, width: int, name: str) -> Array:
        block_type = nn.remat(ResidualBlock) if self.remat else ResidualBlock
        return block_type(width, self.config.groups, self.dtype, name=name)(x)

    @nn.nowrap
    def apply_level(self, x: Array, level: int, block_count: int) -> Array:
        for i in range(block_count):
            x = self.apply_residual_block(x, self.config.widths[level], f"block_{level}_{i}")
            if level in self.config.attention_levels:
                x = AttentionBlock(self.config.groups, self.dtype, name=f"attention_{level}_{i}")(x)
        return x

    @nn.nowrap
    def apply_middle_blocks(self, x: Array) -> Array:
        x = self.apply_residual_block(x, x.shape[-1], "middle_0")
        if self.config.middle_attention:
            x = AttentionBlock(self.config.groups, self.dtype, name="middle_attention")(x)
        return self.apply_residual_block(x, x.shape[-1], "middle_1")


class ConvEncoder(ConvNetworkBase):
    @nn.compact
    def __call__(self, pixels: Pixels) -> Array:
        config, conv = self.config, partial(Conv, dtype=self.dtype)
        x = (pixels + 1) / 2 if config.pixels_from_zero else pixels
        x = rearrange(x, "n (h p) (w q) c -> n h w (p q c)", p=config.patch, q=config.patch)
        x = conv(config.widths[0], name="first")(x)
        for level, width in enumerate(config.widths):
            x = self.apply_level(x, level, config.blocks)
            if level < len(config.widths) - 1:
                x = conv(width, stride=2, padding=((0, 1), (0, 1)), name=f"resample_{level}")(x)
        x = Norm(config.groups, swish=True, name="norm")(self.apply_middle_blocks(x))
        x = conv(config.latent_width, name="last")(x)
        return Dense(config.code_width, "float32", name="project")(x.astype(jnp.float32))


class ConvDecoder(ConvNetworkBase):
    @nn.compact
    def __call__(self, vectors: Array) -> Pixels:
        config, conv = self.config, partial(Conv, dtype=self.dtype)
        x = Dense(config.latent_width, "float32", name="project")(vectors)
        x = self.apply_middle_blocks(conv(config.widths[-1], name="first")(x))
        for level, width in reversed(list(enumerate(config.widths))):
            x = self.apply_level(x, level, config.blocks + 1)
            if level:
                x = Upsample(width, self.dtype, name=f"resample_{level}")(x)
        to_rgb = conv(3 * config.patch**2, kernel_init=nn.initializers.normal(1e-3), name="last")
        x = to_rgb(Norm(config.groups, swish=True, name="norm")(x)).astype(jnp.float32)
        x = 2 * x - 1 if config.pixels_from_zero else x
        return rearrange(x, "n h w (p q c) -> n (h p) (w q) c", p=config.patch, q=config.patch)


ENCODERS = {"convolutions": ConvEncoder, "patches": PatchEncoder}
DECODERS = {"convolutions": ConvDecoder, "transformer": TransformerDecoder}


class Autoencoder(nn.Module):
    config: VqganConfig
    dtype: str
    remat: bool = False

    def setup(self) -> None:
        self.encoder = ENCODERS[self.config.encoder](self.config, self.dtype, self.remat)
        self.quantiser = self.config.make_quantizer()
        self.decoder = DECODERS[self.config.decoder](self.config, self.dtype, self.remat)

    def encode(self, pixels: Pixels) -> Int[Array, "n h w"]:
        return self.quantiser(self.encoder(pixels)).codes

    def decode(self, codes: Int[Array, "n h w"]) -> Pixels:
        return self.decoder(self.quantiser.look_up(codes))

    def __call__(self, pixels: Pixels) -> tuple[Pixels, Quantised]:
        quantized = self.quantiser(self.encoder(pixels))
        return self.decoder(quantized.vectors), quantized


class PatchDiscriminator(nn.Module):
    """The PatchGAN discriminator (Isola et al., 2017)."""

    width: int
    layer_count: int
    dtype: str

    @nn.compact
    def __call__(self, pixels: Pixels) -> Float[Array, "n h w 1"]:
        """Returns one logit per patch. Positive logits classify a patch as real."""
        x = pixels
        for layer in range(self.layer_count + 1):
            width, stride = self.width * min(2**layer, 8), 2 if layer < self.layer_count else 1
            x = Conv(width, self.dtype, 4, stride)(x)
            # Group norm replaces batch norm, so the logits are independent of the batch.
            x = nn.leaky_relu(Norm()(x) if layer else x, 0.2)
        return Conv(1, self.dtype, 4)(x).astype(jnp.float32)
