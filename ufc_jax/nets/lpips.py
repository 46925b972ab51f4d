"""LPIPS (Zhang et al., 2018) on VGG16, used as a perceptual loss and as a metric."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import reduce
from jaxtyping import Array, Float

from ufc_jax.errors import UserError
from ufc_jax.nets.convolution import conv_nhwc
from ufc_jax.nets.layers import normalize_l2
from ufc_jax.nets.weights import KernelAndBias, convert_conv_kernel, locate_file, read_weights

# For each resolution, the indices of its convolutions in torchvision's `vgg16().features`.
LAYER_INDICES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
WIDTHS = (64, 128, 256, 512, 512)
MIN_LPIPS_SIZE = 2 ** (len(WIDTHS) - 1)  # pixels, for both height and width
# These statistics are for pixels in [-1, 1].
IMAGENET_MEAN, IMAGENET_STD = np.array(
    [[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]], np.float32
)
HEADS_PATH = Path(__file__).parents[1] / "assets/lpips_heads.safetensors"


class LpipsLevel(NamedTuple):
    convolutions: list[KernelAndBias]
    head: np.ndarray


def load_lpips(vgg: str) -> list[LpipsLevel]:
    weights, heads = read_weights(locate_file(vgg, "model.safetensors")), read_weights(HEADS_PATH)

    def read_convolution(index: int) -> KernelAndBias:
        if (key := f"features.{index}.weight") not in weights:
            raise UserError(f"{vgg} is not a VGG16: it has no weight {key}.")
        return convert_conv_kernel(weights[key]), weights[f"features.{index}.bias"]

    return [
        LpipsLevel([*map(read_convolution, indices)], heads[str(level)])
        for level, indices in enumerate(LAYER_INDICES)
    ]


def make_zero_lpips() -> list[LpipsLevel]:
    """Returns zero weights with the shapes of `load_lpips`, without a download."""

    def make_level(indices: tuple[int, ...], input_width: int, width: int) -> LpipsLevel:
        fan_ins = [input_width] + [width] * (len(indices) - 1)
        zeros = partial(np.zeros, dtype=np.float32)
        return LpipsLevel([(zeros((3, 3, x, width)), zeros(width)) for x in fan_ins], zeros(width))

    return [*map(make_level, LAYER_INDICES, (3, *WIDTHS[:-1]), WIDTHS, strict=True)]


def _compute_features(levels: list[LpipsLevel], pixels: Array, dtype: str) -> list[Array]:
    x, features = ((pixels - IMAGENET_MEAN) / IMAGENET_STD).astype(dtype), []
    for index, level in enumerate(levels):
        if index:
            cropped = x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2]
            x = reduce(cropped, "n (h 2) (w 2) c -> n h w c", "max")
        for kernel, bias in level.convolutions:
            x = jax.nn.relu(
                conv_nhwc(x, jnp.asarray(kernel, dtype), (1, 1), "SAME") + bias.astype(dtype)
            )
        features.append(x)
    return features


@jax.checkpoint  # otherwise the backward pass stores each level's features in float32
def _compute_distance(head: Array, a: Array, b: Array) -> Array:
    a, b = (normalize_l2(x.astype(jnp.float32), 1e-20) for x in (a, b))
    return (jnp.square(a - b) * head).sum(-1).mean((1, 2))


def compute_lpips(
    levels: list[LpipsLevel], a: Float[Array, "n h w 3"], b: Float[Array, "n h w 3"], dtype: str
) -> Float[Array, " n"]:
    """Returns the distance between each pair of images, whose pixels are in [-1, 1]."""
    pairs = zip(levels, *(_compute_features(levels, x, dtype) for x in (a, b)), strict=True)
    return jnp.stack([_compute_distance(level.head, x, y) for level, x, y in pairs]).sum(0)
