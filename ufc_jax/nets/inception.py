"""Inception-v3's features and class logits, from weights with torchvision's names."""

import dataclasses
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ufc_jax.errors import UserError
from ufc_jax.nets.convolution import conv_nhwc
from ufc_jax.nets.weights import KernelAndBias, fold_batch_norm, locate_file, read_weights

INPUT_SIZE, REGION_SHAPE, FEATURE_COUNT = 299, (17, 17, 768), 2048
FID_CLASS_COUNT = 1008  # the original FID network has eight more classes than ImageNet

InceptionWeights = dict[str, KernelAndBias]

_downsample = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))


def load_inception(source: str) -> InceptionWeights:
    weights = read_weights(locate_file(source, "model.safetensors"))
    if missing := {"Mixed_7c.branch_pool.conv.weight", "fc.weight"} - weights.keys():
        raise UserError(f"{source} is not an Inception-v3: it has no weight {min(missing)}.")
    names = (key.removesuffix(".conv.weight") for key in weights if key.endswith(".conv.weight"))
    return {
        name: fold_batch_norm(weights, f"{name}.conv", f"{name}.bn", epsilon=1e-3)
        for name in names
        if not name.startswith("AuxLogits")
    } | {"fc": (weights["fc.weight"].T, weights["fc.bias"])}


def is_fid_network(weights: InceptionWeights) -> bool:
    return len(weights["fc"][1]) == FID_CLASS_COUNT


def preprocess_image(image: np.ndarray) -> np.ndarray:
    """Scales a uint8 image to [-1, 1] and resizes it as pytorch-fid: bilinear, no antialiasing."""
    for axis in (0, 1):
        centers = ((np.arange(INPUT_SIZE) + 0.5) * image.shape[axis] / INPUT_SIZE - 0.5).clip(0)
        indices = centers.astype(int)
        fraction = np.expand_dims((centers - indices).astype(np.float32), (1 - axis, 2))
        lower, upper = (image.take(x, axis, mode="clip") for x in (indices, indices + 1))
        image = (1 - fraction) * lower + fraction * upper
    return image / 127.5 - 1


def _concatenate_branches(*branches: Array) -> Array:
    return jnp.concatenate(branches, axis=-1)


@dataclasses.dataclass
class _InceptionBlock:
    """Applies the convolutions, each with its ReLU, whose names start with `prefix`."""

    weights: InceptionWeights
    prefix: str
    precision: str | None

    def __call__(self, x: Array, *names: str, stride: int = 1, padding: str = "SAME") -> Array:
        for name in names:
            kernel, bias = self.weights[self.prefix + name]
            x = conv_nhwc(
                x, jnp.asarray(kernel), (stride, stride), padding, precision=self.precision
            )
            x = jax.nn.relu(x + bias)
        return x

    def apply_chain(self, x: Array, name: str, length: int) -> Array:
        return self(x, *(f"{name}_{index + 1}" for index in range(length)))

    def apply_strided(self, x: Array, name: str) -> Array:
        return self(x, name, stride=2, padding="VALID")

    def apply_parallel(self, x: Array, name: str) -> Array:
        return _concatenate_branches(self(x, f"{name}a"), self(x, f"{name}b"))

    def merge_branches(self, x: Array, pool: Callable[[Array], Array], *branches: Array) -> Array:
        """Concatenates the 1x1 branch, `branches` and the pooling branch."""
        return _concatenate_branches(self(x, "1x1"), *branches, self(pool(x), "_pool"))


def compute_inception_features(
    weights: InceptionWeights, x: Float[Array, "n 299 299 3"], precision: str | None
) -> tuple[Float[Array, "n 17 17 768"], Float[Array, "n 2048"]]:
    """Returns the region features of Mixed_6e, and the final pooled features."""
    # The FID network excludes padding from its averages, and its last block uses max pooling.
    is_fid, window = is_fid_network(weights), {"window_shape": (3, 3), "padding": "SAME"}
    average_pool = partial(nn.avg_pool, count_include_pad=not is_fid, **window)
    last_pool = partial(nn.max_pool, **window) if is_fid else average_pool

    def get_block(name: str) -> _InceptionBlock:
        return _InceptionBlock(weights, f"Mixed_{name}.branch", precision)

    stem = _InceptionBlock(weights, "Conv2d_", precision)
    x = stem(stem(stem.apply_strided(x, "1a_3x3"), "2a_3x3", padding="VALID"), "2b_3x3")
    x = _downsample(stem(_downsample(x), "3b_1x1", "4a_3x3", padding="VALID"))
    for block in map(get_block, ("5b", "5c", "5d")):
        x = block.merge_branches(
            x, average_pool, block.apply_chain(x, "5x5", 2), block.apply_chain(x, "3x3dbl", 3)
        )
    block = get_block("6a")
    x = _concatenate_branches(
        block.apply_strided(x, "3x3"),
        block.apply_strided(block.apply_chain(x, "3x3dbl", 2), "3x3dbl_3"),
        _downsample(x),
    )
    for block in map(get_block, ("6b", "6c", "6d", "6e")):
        x = block.merge_branches(
            x, average_pool, block.apply_chain(x, "7x7", 3), block.apply_chain(x, "7x7dbl", 5)
        )
    regions, block = x, get_block("7a")
    narrow, wide = block.apply_chain(x, "3x3", 1), block.apply_chain(x, "7x7x3", 3)
    x = _concatenate_branches(
        block.apply_strided(narrow, "3x3_2"), block.apply_strided(wide, "7x7x3_4"), _downsample(x)
    )
    for block, pool in ((get_block("7b"), average_pool), (get_block("7c"), last_pool)):
        narrow, wide = block.apply_chain(x, "3x3", 1), block.apply_chain(x, "3x3dbl", 2)
        x = block.merge_branches(
            x, pool, block.apply_parallel(narrow, "3x3_2"), block.apply_parallel(wide, "3x3dbl_3")
        )
    return regions, x.mean((1, 2))


def apply_inception(
    weights: InceptionWeights, x: Float[Array, "n 299 299 3"]
) -> tuple[Float[Array, "n 2048"], Float[Array, "n classes"]]:
    """Returns the pooled features and the class logits."""
    features, (kernel, bias) = compute_inception_features(weights, x, "highest")[1], weights["fc"]
    logits = jnp.matmul(features, kernel, precision="highest")
    # The original Inception Score omits the bias.
    return features, logits if is_fid_network(weights) else logits + bias
