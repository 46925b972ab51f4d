"""Winograd's F(4, 3) along the height: a 3x3 convolution in half of the multiplications.

Six 1x3 convolutions give four rows of the output, instead of twelve (Lavin and Gray, 2016).
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

TILE_HEIGHT = 4
INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
KERNEL_TRANSFORM = np.divide(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], 24
)
OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def _apply_transform(matrix: np.ndarray, arrays: Sequence[Array]) -> list:
    return [sum(float(c) * x for c, x in zip(row, arrays, strict=True) if c) for row in matrix]


def apply_winograd_conv(
    convolve: Callable[[Array, Array], Array],
    x: Float[Array, "n 4*h w c"],
    kernel: Float[Array, "3 3 c o"],
) -> Float[Array, "n 4*h w o"]:
    """Equals `convolve(x, kernel)`, which has a stride of 1 and "SAME" padding."""
    height, padded = x.shape[1], jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)))
    rows = [padded[:, i : i + height : TILE_HEIGHT] for i in range(len(INPUT_TRANSFORM))]
    inputs = jax.lax.optimization_barrier(_apply_transform(INPUT_TRANSFORM, rows))
    kernels = _apply_transform(KERNEL_TRANSFORM, jnp.split(kernel, 3))
    products = jax.lax.optimization_barrier([*map(convolve, inputs, kernels, strict=True)])
    tiles = jnp.stack(_apply_transform(OUTPUT_TRANSFORM, products), axis=2)
    return tiles.reshape(*x.shape[:3], -1)
