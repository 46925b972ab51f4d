"""Reads a user's inpainting mask, and rejects a photo that is passed as one."""

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from ufc_jax.data.images import ImageLike, open_image
from ufc_jax.errors import UserError

ANALYSIS_SIDE = 256  # pixels
MAX_BRUSH_COLORS = 48  # at 4 bits a channel; one antialiased brush color has fewer
MAX_ISLANDS = 8
MIN_MIDTONE_AREA = 0.005  # of a photo; thin strokes and JPEG ringing have less
MIN_PLATEAU_FRACTION = 1 / 3  # of a hard mask's dark pixels; a black object has at most 1/4
MIN_PLATEAU_PIXELS = 32
MAX_FEATHERED_SHARPNESS = 0.2  # feathered masks have at most 0.13, and photos at least 0.3
PHOTO_ERROR = (
    "The mask is a photo. Check that image and mask are not swapped. Paint the part to repaint in"
    " white on black, or erase it from the image and save that with transparency."
)


def _convert_array(source: ImageLike) -> ImageLike:
    """Converts booleans, and numbers of any dtype from 0 to 1 or to 255, to uint8."""
    if isinstance(source, Image.Image) or not hasattr(source, "__array__"):
        return source
    values = np.asarray(source)
    if values.dtype.kind not in "biuf" or not ((values >= 0) & (values <= 255)).all():
        raise UserError("A mask array must hold booleans, or numbers from 0 to 1 or to 255.")
    return np.round(values * (255.0 if values.max(initial=0) <= 1 else 1.0)).astype(np.uint8)


def _count_islands(gray: np.ndarray) -> int:
    """Counts mid-tone local extrema. A mask has few: its mid-tones ramp from black to white."""
    from scipy import ndimage  # slow to import

    count = 0
    for values in (gray, 255 - gray):
        for threshold in range(40, 220, 12):
            labels, label_count = ndimage.label(values > threshold, np.ones((3, 3)))
            peaks = np.zeros(label_count + 1, np.uint8)
            np.maximum.at(peaks, labels, values)
            count += int(np.sum((peaks[1:] > threshold + 4) & (peaks[1:] <= threshold + 16)))
    return count


def _is_flat_or_feathered(gray: np.ndarray) -> bool:
    """Returns whether the preserved side is flat, or else all edges are soft.

    A photo of a plain object has neither: its outline is sharp and its surface is shaded.
    """
    from scipy import ndimage

    counts = np.bincount(gray[gray < 128], minlength=2)
    plateau = max(counts[:2].sum(), counts.max() * (counts.max() >= MIN_PLATEAU_PIXELS))
    detail = gray - ndimage.gaussian_filter(np.float32(gray), 1, mode="nearest")
    is_feathered = np.abs(detail).max() <= MAX_FEATHERED_SHARPNESS * max(np.ptp(gray), 1)
    return bool(is_feathered or plateau > MIN_PLATEAU_FRACTION * counts.sum())


def _is_photo(mask: Image.Image) -> bool:
    """Detects shading, many colors or a texture, which hard, soft and JPEG masks lack."""
    size = min(mask.width, ANALYSIS_SIDE), min(mask.height, ANALYSIS_SIDE)
    mask = mask.resize(size, Image.Resampling.NEAREST)
    if not _is_flat_or_feathered(gray := np.asarray(mask.convert("L"))):
        return True
    brightness = np.asarray(mask).max(axis=2)
    midtones = Image.fromarray(((brightness > 32) & (brightness < 224)).astype(np.uint8))
    if np.asarray(midtones.filter(ImageFilter.MinFilter(3))).mean() < MIN_MIDTONE_AREA:
        return False
    pixels = np.asarray(mask).reshape(-1, 3)
    colors = pixels[np.ptp(pixels, axis=1) > 24] >> 4
    if len(np.unique(colors, axis=0)) > MAX_BRUSH_COLORS:
        return True
    return _count_islands(gray) > MAX_ISLANDS


def read_mask(source: ImageLike, image: Image.Image) -> Image.Image:
    """Returns the region to repaint in mode "1": the white pixels, or those erased from `image`."""
    source = _convert_array(source)
    on_black, on_white = (open_image(source, background=x) for x in ("black", "white"))
    if on_black.size != image.size:
        sizes = ("{}x{}".format(*x.size) for x in (on_black, image))
        raise UserError("The mask is {}, but the image is {}.".format(*sizes))
    gray, transparency = (
        np.asarray(on_black.convert("L")),
        np.asarray(ImageChops.difference(on_white, on_black).convert("L")),
    )
    colors, original = (np.asarray(x, np.int16)[transparency == 0] for x in (on_black, image))
    is_same = len(colors) > 0 and np.mean(np.abs(colors - original) <= 8) > 0.98
    has_midtones = len(colors) > 0 and np.mean(((colors > 32) & (colors < 224)).any(1)) > 0.25
    if transparency.any() and is_same and colors.any():
        return Image.fromarray(transparency > 0)
    if (has_midtones and is_same) or _is_photo(on_black):
        raise UserError(PHOTO_ERROR)
    if gray.max() == 1:  # class indices 0 and 1
        return Image.fromarray(gray == 1)
    if not (gray >= 128).any() and on_white.getbbox():
        raise UserError("The mask has no white in it. Paint the part to repaint in white.")
    return Image.fromarray(gray >= 128)
