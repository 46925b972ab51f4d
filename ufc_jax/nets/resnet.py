"""The first three stages of ResNet-18 (He et al., 2016), for an inexpensive perceptual loss."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from ufc_jax.errors import UserError
from ufc_jax.nets.convolution import conv_nhwc
from ufc_jax.nets.lpips import IMAGENET_MEAN, IMAGENET_STD
from ufc_jax.nets.weights import (
    KernelAndBias,
    convert_conv_kernel,
    fold_batch_norm,
    locate_file,
    read_weights,
)

WIDTHS = (64, 128, 256)

ResnetWeights = dict[str, KernelAndBias]  # keyed by torchvision's layer names


def _get_kernel_shapes() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"conv1": (7, 7, 3, WIDTHS[0])}
    for stage, (fan_in, width) in enumerate(zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False), 1):
        shapes[f"layer{stage}.0.conv1"] = 3, 3, fan_in, width
        for name in ("0.conv2", "1.conv1", "1.conv2"):
            shapes[f"layer{stage}.{name}"] = 3, 3, width, width
        if fan_in != width:
            shapes[f"layer{stage}.0.downsample.0"] = 1, 1, fan_in, width
    return shapes


def load_resnet(source: str) -> ResnetWeights:
    weights = read_weights(locate_file(source, "model.safetensors"))

    def read_convolution(name: str, shape: tuple[int, ...]) -> KernelAndBias:
        if (key := f"{name}.weight") not in weights or convert_conv_kernel(
            weights[key]
        ).shape != shape:
            raise UserError(f"{source} is not a ResNet-18: {key} is missing or has another shape.")
        norm_name = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        return fold_batch_norm(weights, name, norm_name, epsilon=1e-5)

    return {name: read_convolution(name, shape) for name, shape in _get_kernel_shapes().items()}


def make_zero_resnet() -> ResnetWeights:
    """Returns zero weights with the shapes of `load_resnet`, without a download."""
    zeros = partial(np.zeros, dtype=np.float32)
    return {name: (zeros(shape), zeros(shape[-1])) for name, shape in _get_kernel_shapes().items()}


def _apply_conv(weights: ResnetWeights, name: str, x: Array, downsample: bool = False) -> Array:
    kernel, bias = (jnp.asarray(y, x.dtype) for y in weights[name])
    margin = len(kernel) // 2
    if downsample:  # by space-to-depth, since a strided convolution's gradient is slow on a CPU
        margins = ((margin, margin + side % 2) for side in x.shape[1:3])
        x, margin = jnp.pad(x, ((0, 0), *margins, (0, 0))), 0
        x = rearrange(x, "n (h a) (w b) c -> n h w (a b c)", a=2, b=2)
        kernel = jnp.pad(kernel, ((0, 1), (0, 1), (0, 0), (0, 0)))
        kernel = rearrange(kernel, "(h a) (w b) c o -> h w (a b c) o", a=2, b=2)
    return conv_nhwc(x, kernel, (1, 1), [(margin, margin)] * 2) + bias


def _apply_max_pool(x: Array) -> Array:
    """Pools 3x3 windows with stride 2. Zero padding is exact, because `x` follows a ReLU."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = jnp.maximum(jnp.maximum(x[:, :-2:2], x[:, 1:-1:2]), x[:, 2::2])
    return jnp.maximum(jnp.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])


def compute_resnet_features(
    weights: ResnetWeights, pixels: Float[Array, "n h w 3"], dtype: str
) -> list[Array]:
    """Returns the outputs of the stem and of each stage, for `pixels` in [-1, 1]."""
    conv, relu = partial(_apply_conv, weights), jax.nn.relu
    x = ((pixels - IMAGENET_MEAN) / IMAGENET_STD).astype(dtype)
    features = [relu(conv("conv1", x, downsample=True))]
    x = _apply_max_pool(features[0])
    for stage in range(1, len(WIDTHS) + 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            downsample = f"{block}.downsample.0" in weights
            y = conv(f"{block}.conv2", relu(conv(f"{block}.conv1", x, downsample)))
            x = relu(y + (conv(f"{block}.downsample.0", x[:, ::2, ::2]) if downsample else x))
        features.append(x)
    return features
