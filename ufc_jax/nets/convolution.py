"""Convolutional layers, reformulated to run faster than their textbook definitions.

Flax derives checkpoint keys from the class names in this module, so they must not change.
"""

from collections.abc import Sequence
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, reduce, repeat
from jaxtyping import Array, Float

from ufc_jax.nets.autodiff import with_custom_backward
from ufc_jax.nets.layers import (
    add_bias,
    compute_derivative,
    get_activation_dtype,
    get_platform,
    matmul,
    to_row_major,
)
from ufc_jax.nets.winograd import TILE_HEIGHT, apply_winograd_conv

Padding = str | tuple[tuple[int, int], tuple[int, int]]

LECUN_NORMAL = nn.initializers.lecun_normal()
# After 2x upsampling, three taps read two input pixels per axis: [output parity, pixel, tap].
TAP_FOLDING = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], np.float32)

conv_nhwc = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _apply_conv(x: Array, kernel: Array, stride: int = 1, padding: Padding = "SAME") -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return conv_nhwc(x, kernel, (stride, stride), padding, precision=precision)


# Differentiation uses the direct convolution, which compiles much faster.
_apply_winograd = jax.custom_jvp(partial(apply_winograd_conv, _apply_conv))
_apply_winograd.defjvp(partial(jax.jvp, _apply_conv))


def _should_use_winograd(x: Array, kernel: Array) -> bool:
    # In a smaller convolution, the transforms cost as much as the multiplications that they save.
    is_large = min(kernel.shape[2:]) >= 128 and min(x.shape[1:3]) >= 32
    return (
        get_platform() == "cpu" and is_large and len(kernel) == 3 and not x.shape[1] % TILE_HEIGHT
    )


def _add_bias_param(layer: nn.Module, y: Array) -> Array:
    return add_bias(y, layer.param("bias", nn.initializers.zeros, y.shape[-1:]))


class Conv(nn.Module):
    """Equivalent to `nn.Conv`, whose bias gradient a GPU would sum over all pixels in bfloat16."""

    features: int
    dtype: str
    size: int = 3
    stride: int = 1
    padding: Padding = "SAME"
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = LECUN_NORMAL

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n y x o"]:
        kernel = self.param(
            "kernel", self.kernel_init, (self.size, self.size, x.shape[-1], self.features)
        )
        dtype = get_activation_dtype(self.dtype)  # a CPU always convolves in float32
        x, kernel = x.astype(dtype), kernel.astype(dtype)
        if (self.stride, self.padding) == (1, "SAME") and _should_use_winograd(x, kernel):
            y = _apply_winograd(x, kernel)
        else:
            y = _apply_conv(x, kernel, self.stride, self.padding)
        return _add_bias_param(self, y) if self.use_bias else y


def _apply_swish(x: Array, gain: Array, shift: Array) -> Array:
    return nn.swish(x * gain + shift).astype(x.dtype)


def _compute_swish_gradients(inputs: Sequence[Array], grad: Array) -> tuple[Array, ...]:
    """Computes x's gradient in one pass, and those of `gain` and `shift` in a second.

    Each pass recomputes swish's derivative, which on an accelerator costs less than storing it.
    """
    x, gain, shift = inputs
    x_copy = jax.lax.optimization_barrier(x)
    inner, inner_copy = (grad * compute_derivative(nn.swish, y * gain + shift) for y in (x, x_copy))
    terms = inner_copy * x_copy, inner_copy
    column_sums = jax.lax.reduce(terms, (0.0, 0.0), partial(jax.tree.map, jax.lax.add), (1,))
    return (inner * gain).astype(x.dtype), *(y.sum(1)[:, None, None] for y in column_sums)


_apply_fused_swish = with_custom_backward(_apply_swish, _compute_swish_gradients)


class Norm(nn.Module):
    """GroupNorm, optionally followed by swish."""

    groups: int = 32
    swish: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w c"]:
        def average_groups(x: Array) -> Array:
            # Reducing over pixels first reads them in memory order.
            means = reduce(x.mean((1, 2)), "n (g k) -> n g", "mean", g=self.groups)
            return repeat(means, "n g -> n 1 1 (g k)", k=x.shape[-1] // self.groups)

        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        y = x.astype(jnp.float32)
        mean = average_groups(y)
        gain = scale * jax.lax.rsqrt(jnp.maximum(average_groups(y * y) - mean * mean, 0) + 1e-6)
        shift = bias - mean * gain
        if self.swish:
            return (_apply_swish if get_platform() == "cpu" else _apply_fused_swish)(x, gain, shift)
        return (y * gain + shift).astype(x.dtype)


class Halve(nn.Module):
    """A 4x4 convolution with stride 2, computed as space-to-depth and a 2x2 convolution.

    On a CPU, the strided convolution's gradient is ten times slower for small images.
    """

    features: int
    dtype: str
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "n 2*h 2*w c"]) -> Float[Array, "n h w o"]:
        x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        conv = Conv(self.features, self.dtype, size=2, padding="VALID", use_bias=self.use_bias)
        return conv(rearrange(x, "n (h a) (w b) c -> n h w (a b c)", a=2, b=2))


class Upsample(nn.Module):
    """Nearest-neighbor 2x upsampling and a 3x3 convolution, folded into 4/9 of the FLOPs."""

    features: int
    dtype: str
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n 2*h 2*w o"]:
        kernel = self.param("kernel", LECUN_NORMAL, (3, 3, x.shape[-1], self.features))
        upsample = _upsample_with_matmul if get_platform() == "cpu" else _upsample_with_convolution
        y = upsample(x, kernel, self.dtype)
        return _add_bias_param(self, y) if self.use_bias else y


def _apply_transposed_conv(x: Array, kernel: Array) -> Array:
    # Written as a strided convolution's transpose, so that XLA uses cuDNN for both gradients.
    count, height, width, _ = x.shape
    output_type = jax.ShapeDtypeStruct((count, 2 * height, 2 * width, kernel.shape[2]), x.dtype)
    return jax.linear_transpose(lambda y: _apply_conv(y, kernel, 2), output_type)(x)[0]


def _compute_transposed_conv_gradients(inputs: Sequence[Array], grad: Array) -> tuple[Array, Array]:
    x_grad, backward = jax.vjp(lambda kernel: _apply_conv(grad, kernel, 2), inputs[1])
    return x_grad, backward(inputs[0])[0]


def _upsample_with_convolution(x: Array, kernel: Float[Array, "3 3 c o"], dtype: str) -> Array:
    taps = rearrange(TAP_FOLDING, "a p i -> (p a) i")[::-1]
    folded = jnp.einsum("pi,qj,ijco->pqoc", taps, taps, kernel, precision="highest")
    convolve = with_custom_backward(_apply_transposed_conv, _compute_transposed_conv_gradients)
    return convolve(x.astype(dtype), folded.astype(dtype)).astype(x.dtype)


def _upsample_with_matmul(x: Array, kernel: Float[Array, "3 3 c o"], dtype: str) -> Array:
    _, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = [x[:, p : p + height + 1, q : q + width + 1] for p, q in np.ndindex(2, 2)]
    folded = jnp.einsum(
        "api,bqj,ijco->pqcabo", TAP_FOLDING, TAP_FOLDING, kernel, precision="highest"
    )
    y = matmul(
        jnp.concatenate(windows, -1).reshape(-1, 4 * channels),
        to_row_major(folded.reshape(4 * channels, -1)),
        dtype,
    ).reshape(-1, height + 1, width + 1, 2, 2, kernel.shape[-1])
    subpixels = [y[:, a : a + height, b : b + width, a, b] for a, b in np.ndindex(2, 2)]
    return rearrange(subpixels, "(a b) n h w o -> n (h a) (w b) o", a=2)
