"""Synthesizes line drawings from training images, and reads those of users.

Both give a boolean map of the ink, with the size of the image.
"""

from functools import cache

import numpy as np
from PIL import Image

from ufc_jax.data.images import ImageLike, Size, fit_image, open_image

MAX_SHORT_SIDE = 96  # the resolution that a sketch has detail for
LINE_WIDTH_PROBABILITIES = {1: 0.45, 2: 0.4, 3: 0.15}
MIN_CONTRAST = 24  # between ink and the background, in gray levels
NOISE_GRID_SIZE = 6  # of the values that smooth noise is interpolated from
MIN_INK_COVERAGE = 0.12  # of a downsampled pixel


def _get_working_size(size: Size) -> Size:
    scale = min(MAX_SHORT_SIDE / min(size), 1)
    return round(size[0] * scale), round(size[1] * scale)


def _resize_ink(ink: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(ink).resize(size, Image.Resampling.NEAREST))


def _compute_background_distance(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distance from the border's median color, for all pixels and for the border."""
    # Channels first, since NumPy is slow along a short last axis.
    channels = pixels.transpose(2, 0, 1).astype(np.int16, "C")
    sides = channels[:, 0], channels[:, -1], channels[:, :, 0], channels[:, :, -1]
    border = np.concatenate(sides, axis=1)
    median = np.sort(border)[:, border.shape[1] // 2, None]
    return np.abs(channels - median[..., None]).max(0), np.abs(border - median).max(0)


def _find_outline(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Outlines an object on a plain background, even a faint one, as a person would first."""
    from scipy import ndimage  # slow to import

    distance, at_border = _compute_background_distance(pixels)
    if np.mean(at_border < MIN_CONTRAST) <= 0.6:
        return np.zeros(distance.shape, bool)
    is_blank = np.ones(np.add(distance.shape, 2), bool)
    is_blank[1:-1, 1:-1] = distance <= rng.uniform(0.5, 2) * MIN_CONTRAST
    outside = ndimage.label(is_blank)[0] == 1  # and not a hole
    is_adjacent = outside[:-2, 1:-1] | outside[2:, 1:-1] | outside[1:-1, :-2] | outside[1:-1, 2:]
    return is_adjacent & ~outside[1:-1, 1:-1]


@cache
def _make_blur_matrices(length: int, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Gaussian blur along `length` pixels, and its derivative, as matrices."""
    from scipy.ndimage import gaussian_filter1d

    blur = gaussian_filter1d(np.eye(length, dtype=np.float32), sigma, axis=0)
    return blur, np.gradient(blur, axis=0)


def _find_row_peaks(slope: np.ndarray) -> np.ndarray:
    """Returns True where `slope` is no less than in the rows above and below."""
    is_peak = np.ones_like(slope, bool)
    is_peak[1:] = slope[1:] >= slope[:-1]
    is_peak[:-1] &= slope[:-1] >= slope[1:]
    return is_peak


def _find_edges(pixels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Returns the steepest `fraction` of the ridges of the color gradient."""
    sigma = round(rng.uniform(0.6, 1.4), 1)  # few values, so that their matrices are cached
    (blur_y, derivative_y), (blur_x, derivative_x) = (
        _make_blur_matrices(length, sigma) for length in pixels.shape[:2]
    )
    channels = pixels.transpose(2, 0, 1).astype(np.float32, "C")
    down = np.abs(derivative_y @ channels @ blur_x.T).sum(0)
    across = np.abs(blur_y @ channels @ derivative_x.T).sum(0)
    slope = np.sqrt(down * down + across * across)
    is_ridge = np.where(down > across, _find_row_peaks(slope), _find_row_peaks(slope.T).T)
    is_ridge &= slope > MIN_CONTRAST / 2
    steepest = np.sort(np.append(slope[is_ridge], np.float32(0)))[::-1]
    return is_ridge & (slope >= steepest[int(fraction * is_ridge.sum())])


@cache
def _make_bicubic_matrix(length: int) -> np.ndarray:
    """Returns the [length, NOISE_GRID_SIZE] matrix of bicubic upsampling along one axis."""
    identity = Image.fromarray(np.eye(NOISE_GRID_SIZE, dtype=np.float32))
    return np.asarray(identity.resize((NOISE_GRID_SIZE, length), Image.Resampling.BICUBIC))


def _sample_smooth_noise(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Returns smooth noise with a standard deviation of about 1."""
    across, down = map(_make_bicubic_matrix, size)
    return down @ rng.standard_normal((NOISE_GRID_SIZE, NOISE_GRID_SIZE), np.float32) @ across.T


def _thicken_lines(ink: np.ndarray, rng: np.random.Generator) -> None:
    """Dilates `ink` in place to a random width. An even width grows toward a random side."""
    width = rng.choice([*LINE_WIDTH_PROBABILITIES], p=[*LINE_WIDTH_PROBABILITIES.values()])
    for view in (ink, ink.T):
        view = view[::-1] if rng.random() < 0.5 else view
        if width > 1:
            view[1:] |= view[:-1]
        if width > 2:
            view[:-1] |= view[1:]


def _warp_lines(ink: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resamples `ink` at smoothly displaced coordinates, with nearest-neighbor interpolation."""
    height, width = ink.shape
    amplitude = rng.uniform(0, 0.015 * min(height, width))
    rows, columns = (
        np.rint(amplitude * _sample_smooth_noise((width, height), rng)).astype(np.int32) + index
        for index in (np.arange(height)[:, None], np.arange(width))
    )
    return ink.take(rows.clip(0, height - 1) * width + columns.clip(0, width - 1))


def synthesize_sketch(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws `pixels` with random detail, line width and distortion, and omits some strokes."""
    image = Image.fromarray(pixels)
    small = np.asarray(image.resize(size := _get_working_size(image.size), Image.Resampling.BOX))
    ink = _find_outline(small, rng)
    if not ink.any() or rng.random() < 0.5:
        ink |= _find_edges(small, rng.uniform(0.2, 1), rng)
    _thicken_lines(ink, rng)
    ink = _warp_lines(ink, rng)
    return _resize_ink(ink & (_sample_smooth_noise(size, rng) < rng.uniform(0.6, 3)), image.size)


def read_sketch(source: ImageLike, size: Size, resize_mode: str) -> np.ndarray:
    """Reads ink of any color on any background. One-pixel lines survive the downsampling."""
    for background in ("white", "black"):
        distance, _ = _compute_background_distance(
            np.asarray(open_image(source, background=background))
        )
        if distance.max() > MIN_CONTRAST:
            break
    ink = Image.fromarray(np.float32(distance > max(MIN_CONTRAST, 0.4 * distance.max())))
    small = _get_working_size(size)
    ink = ink.reduce(max(min(np.floor_divide(ink.size, small)).item() // 2, 1))
    background_map = fit_image(
        Image.fromarray(np.asarray(ink) == 0).convert("RGB"), small, resize_mode
    )
    return _resize_ink(np.asarray(background_map.convert("L")) < 255 * (1 - MIN_INK_COVERAGE), size)
