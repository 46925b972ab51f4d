"""Metrics that compare pairs of images or regions: PSNR, SSIM, LPIPS, best match and seam."""

from collections.abc import Callable
from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpy.typing import ArrayLike

from ufc_jax.errors import UserError
from ufc_jax.nets.layers import to_unit_range
from ufc_jax.nets.lpips import MIN_LPIPS_SIZE, compute_lpips, load_lpips
from ufc_jax.parallel.batched_inference import apply_batched, replicate_on_local_devices
from ufc_jax.settings.common import VGG

PIXELS_PER_DEVICE = 2**17  # sets the batch size
SSIM_WINDOW = 7
# 58.9 dB, the noise of 8-bit quantization. Means clip to it, since identical images give infinity.
MAX_PSNR = float(10 * np.log10(12 * 255**2))


def _map_pairs(
    function: Callable[[Array, Array], Array], a: ArrayLike, b: ArrayLike, min_size: int
) -> np.ndarray:
    a, b = np.asarray(a), np.asarray(b)
    if not (a.dtype == b.dtype == np.uint8 and a.shape == b.shape and a.ndim == 4):
        raise UserError(
            "a and b must be uint8 arrays [n, height, width, 3] of one shape, not"
            f" {a.dtype} {a.shape} and {b.dtype} {b.shape}."
        )
    if min(a.shape[1:3]) < min_size:
        raise UserError(
            f"The images are {a.shape[2]}x{a.shape[1]}; this metric needs a width and height of at"
            f" least {min_size} pixels."
        )
    return apply_batched(
        lambda pair: function(*pair), (a, b), PIXELS_PER_DEVICE // a[0, ..., 0].size
    )


@jax.jit
def _compute_psnr(a: Array, b: Array) -> Array:
    squared_error = jnp.square(a.astype(jnp.float32) - b).mean((2, 3)).mean(1)
    return 10 * jnp.log10(255**2 / squared_error)


@jax.jit
def _compute_ssim(a: Array, b: Array) -> Array:
    def sum_windows(x: Array) -> Array:
        return nn.pooling.pool(x, 0, jax.lax.add, (SSIM_WINDOW, SSIM_WINDOW), (1, 1), "VALID")

    # Integer sums are exact, whereas float32 would lose the variance of a bright, flat patch.
    a, b, n = a.astype(jnp.int32), b.astype(jnp.int32), SSIM_WINDOW**2
    sum_a, sum_b = sum_windows(a), sum_windows(b)
    product, squares = sum_a * sum_b, sum_a**2 + sum_b**2
    covariance = (n * sum_windows(a * b) - product) / (n * (n - 1))
    variances = (n * sum_windows(a**2 + b**2) - squares) / (n * (n - 1))
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    luminance = (2 * (product / n**2) + c1) / (squares / n**2 + c1)
    return (luminance * (2 * covariance + c2) / (variances + c2)).mean((2, 3)).mean(1)


@jax.jit
def _compute_lpips(levels: PyTree, a: Array, b: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return compute_lpips(levels, to_unit_range(a), to_unit_range(b), "float32")


@cache
def load_lpips_on_devices(vgg: str) -> PyTree:
    return replicate_on_local_devices(load_lpips(vgg))


def psnr(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Computes the peak signal-to-noise ratio of each pair of images.

    Args:
        a: uint8 images [n, height, width, 3].
        b: uint8 images of the same shape.

    Returns:
        n values in dB. Identical images give infinity.

    Raises:
        UserError: If a dtype or shape is wrong.
    """
    return _map_pairs(_compute_psnr, a, b, min_size=1)


def ssim(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Computes the structural similarity of each pair of images.

    It follows scikit-image's defaults: a uniform 7x7 window, sample covariance, and the mean over
    channels.

    Args:
        a: uint8 images [n, height, width, 3], at least 7x7.
        b: uint8 images of the same shape.

    Returns:
        n values in [-1, 1]. Identical images give 1.

    Raises:
        UserError: If a dtype or shape is wrong.
    """
    return _map_pairs(_compute_ssim, a, b, SSIM_WINDOW)


def lpips(a: ArrayLike, b: ArrayLike, vgg: str = VGG) -> np.ndarray:
    """Computes the perceptual distance LPIPS, version 0.1, of each pair of images.

    Args:
        a: uint8 images [n, height, width, 3], at least 16x16.
        b: uint8 images of the same shape.
        vgg: VGG16's weights, as `hf://org/name` or a directory.

    Returns:
        n distances. Identical images give 0.

    Raises:
        UserError: If a dtype or shape is wrong, or `vgg` cannot be read.
    """
    return _map_pairs(partial(_compute_lpips, load_lpips_on_devices(vgg)), a, b, MIN_LPIPS_SIZE)


def best_match(patch: np.ndarray, image: np.ndarray) -> float:
    """Finds how closely `patch` appears at any position in `image`.

    Args:
        patch: A uint8 array [h, w, 3], no larger than `image`.
        image: A uint8 array [height, width, 3].

    Returns:
        The PSNR of the best-matching window in dB, at most 58.9.
    """
    from scipy.signal import correlate  # slow to import

    a, b = np.float64(patch), np.float64(image)
    errors = correlate(b**2, np.ones(a.shape), "valid") - 2 * correlate(b, a, "valid")
    squared_error = (errors.min() + np.square(a).sum()) / a.size
    return min(10 * np.log10(255**2 / max(squared_error, 1e-9)), MAX_PSNR)


def seam(images: np.ndarray, row: int) -> np.ndarray:
    """Measures the discontinuity at a horizontal boundary.

    It compares the row above the boundary with one a sixteenth of the height (at least 3 pixels)
    below it, so that blending a few pixels does not hide a seam.

    Args:
        images: uint8 images [n, height, width, 3].
        row: The index of the first row below the boundary.

    Returns:
        Each image's mean absolute difference, in gray levels.
    """
    lower_row = min(row + max(images.shape[1] // 16, 3), images.shape[1] - 1)
    return np.abs(np.float64(images[:, row - 1]) - images[:, lower_row]).mean((1, 2))
