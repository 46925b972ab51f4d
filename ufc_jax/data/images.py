"""Decodes images as a viewer displays them, and resizes them, for training and `generate` alike."""

import io
import os
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin
from pillow_heif import register_heif_opener

from ufc_jax.errors import UserError
from ufc_jax.filesystem import expand_user

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom
ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_PIXELS = 256_000_000  # above the 200 million of the largest phone sensors
# EPS is excluded because decoding it executes PostScript.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif",
                  ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm",
                  ".jp2"}  # fmt: skip

EXIF_TRANSPOSES = {  # by orientation tag
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SENSOR_BIT_DEPTHS = (8, 10, 12)  # Cameras and scanners store these unscaled in 16 bits.
# The color of each class index. Each bit of the index changes one channel, the low bits most, as in
# PASCAL VOC. No color is gray, so a map that is already colored is not colored again.
LABEL_COLORS = np.array(
    [
        [
            sum((index >> (3 * i + channel) & 1) * step for i, step in enumerate((160, 60, 24)))
            + 8 * (channel == 2)
            for channel in range(3)
        ]
        for index in range(256)
    ],
    np.uint8,
)

register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# PNG text chunks can hold large color profiles and editor workflows.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 2**28


class GuideEncoding(NamedTuple):
    """How grayscale guides are converted to RGB. It is the same for an entire data set."""

    white: float = 0  # the value that maps to 255 above 8 bits; 0 scales each image separately
    is_labels: bool = False  # whether the values are class indices


DEFAULT_GUIDE_ENCODING = GuideEncoding()


def is_high_bit_depth(image: object) -> bool:
    """Whether `image` is a grayscale PIL image or array with more than 8 bits per pixel."""
    if isinstance(image, Image.Image):
        return image.mode.startswith(("I", "F"))
    return (
        isinstance(image, np.ndarray)
        and image.ndim == 2
        and image.dtype.str[1] in "uif"
        and image.itemsize > 1
    )


def get_gray_values(image: Image.Image) -> np.ndarray | None:
    """Returns the unscaled values as [height, width], or None if the image has color."""
    if is_high_bit_depth(image) or image.mode == "L":
        return np.asarray(image)
    red, green, blue, _ = map(np.asarray, image.convert("RGBA").split())
    return red if (red == green).all() and (red == blue).all() else None


def _read_orientation(image: Image.Image) -> int:
    """Avoids `exif_transpose`, which rewrites the other tags and fails on malformed ones."""
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(tag[0] if isinstance(tag, tuple | bytes) else tag)
    except ValueError, TypeError, LookupError, SyntaxError, struct.error:
        return 1  # Viewers also ignore a malformed tag.


def _infer_white_level(image: Image.Image, maximum: float) -> tuple[int, str]:
    """Returns the white level of a high bit depth image, and a note if it had to be guessed."""
    if image.mode == "F":
        return 1 if maximum <= 1 else 255, ""
    bits, note = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0], ""
    if bits >= 16 and 0 < maximum < 2 ** SENSOR_BIT_DEPTHS[-1]:
        bits = next(depth for depth in SENSOR_BIT_DEPTHS if maximum < 2**depth)
        note = f"has 16 bits but no value above {maximum}, and is read as if it had {bits}."
    return 2 ** min(bits, 16) - 1, note


def _scale_to_uint8(image: Image.Image, white: float) -> tuple[Image.Image, str]:
    """Scales a high bit depth image, which Pillow's `convert` would clip. Also returns any note."""
    values = np.asarray(image)
    white, note = (white, "") if white else _infer_white_level(image, values.max())
    scaled = np.nan_to_num(values * np.float32(255 / white) + 0.5)
    gray = Image.fromarray(np.clip(scaled, 0, 255).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray, note


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None  # Viewers also ignore a malformed profile.


def _normalize_image(image: Image.Image, background: str, encoding: GuideEncoding) -> Image.Image:
    """Returns an upright sRGB copy, whose `info` is empty or has only a "note"."""
    image.load()  # This applies a TIFF's orientation.
    profile, note = image.info.get("icc_profile"), ""
    transpose = EXIF_TRANSPOSES.get(_read_orientation(image))
    if is_high_bit_depth(image):
        image, note = _scale_to_uint8(image, encoding.white)
    if encoding.is_labels and (indices := get_gray_values(image)) is not None:
        image, profile = Image.fromarray(LABEL_COLORS[indices]), None
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha:  # Otherwise Pillow warns that the conversion loses the transparency.
        image = image.copy()
        image.info = {}
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    if profile and (transform := _build_srgb_transform(profile, mode)):
        image = transform.apply(image.convert(mode))
    image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, background), alpha)
    image = image if transpose is None else image.transpose(transpose)
    image.info = {"note": note} if note else {}
    return image


def _convert_array(pixels: np.ndarray, name: str) -> Image.Image:
    """Rejects floats, because their range is unknown."""
    has_image_shape = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not has_image_shape:
        raise UserError(
            f"{name} must be uint8 [height, width, 3], not {pixels.dtype} {pixels.shape}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def to_pil_image(source: Image.Image | np.ndarray) -> Image.Image:
    """Converts a high bit depth image or array, and preserves its values."""
    values = np.asarray(source)
    return Image.fromarray(values.astype(np.float32 if values.dtype.kind == "f" else np.int32))


def open_image(
    source: ImageLike,
    name: str = "",
    min_size: int | None = None,
    background: str = "white",
    encoding: GuideEncoding = DEFAULT_GUIDE_ENCODING,
) -> Image.Image:
    """Decodes an image to upright sRGB. An animation gives its first frame.

    Args:
        source: A path, a file's bytes, a PIL image or a uint8 array.
        name: Identifies the image in errors.
        min_size: Allows a JPEG to be decoded at a reduced size, down to this many pixels a side.
        background: The color that transparent pixels are composited onto.
        encoding: How grayscale values are converted to RGB.

    Raises:
        UserError: If `source` is missing, too large or not a readable image.
    """
    if isinstance(source, np.ndarray) and encoding.white and is_high_bit_depth(source):
        source = to_pil_image(source)
    elif hasattr(source, "__array__") and not isinstance(source, Image.Image):
        source = _convert_array(np.asarray(source), name or "An image")
    if isinstance(source, Image.Image):
        return _normalize_image(source, background, encoding)
    if not isinstance(source, str | os.PathLike | bytes):
        kind = type(source).__name__
        raise UserError(
            f"{name or 'An image'} must be a path, a PIL image or an array, not {kind}."
        )
    file = io.BytesIO(source) if isinstance(source, bytes) else expand_user(source)
    name = name or str(file)
    try:
        with Image.open(file, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if min_size:
                image.draft(None, (min_size, min_size))
            return _normalize_image(image, background, encoding)
    except FileNotFoundError:
        raise UserError(f"{name} does not exist.") from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise UserError(f"{name} has more than {MAX_PIXELS:,} pixels.") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not an image in a known format.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError) as error:
        raise UserError(f"{name} cannot be read: {error}") from error


def get_upright_size(content: bytes) -> Size:
    """Returns the displayed size of a readable image file, from its header."""
    with Image.open(io.BytesIO(content), formats=IMAGE_FORMATS) as image:
        # Pillow has already applied a TIFF's orientation to its size.
        is_rotated = image.format != "TIFF" and _read_orientation(image) in (5, 6, 7, 8)
        return (image.height, image.width) if is_rotated else image.size


def get_padded_box(size: Size, frame_size: Size) -> Box:
    """Returns the box of an image of `size`, scaled to fit inside `frame_size` and centered."""
    scale = min(frame_size[0] / size[0], frame_size[1] / size[1])
    width, height = (max(round(side * scale), 1) for side in size)
    left, top = (frame_size[0] - width) // 2, (frame_size[1] - height) // 2
    return left, top, left + width, top + height


def fit_image(
    image: Image.Image, size: Size, resize_mode: str, center: tuple[float, float] = (0.5, 0.5)
) -> Image.Image:
    """Resizes without distortion. `resize_mode` is "crop", around `center`, or "pad", in white."""
    if resize_mode == "crop":
        return ImageOps.fit(image, size, Image.Resampling.LANCZOS, centering=center)
    left, top, right, bottom = get_padded_box(image.size, size)
    padded = Image.new("RGB", size, "white")
    padded.paste(image.resize((right - left, bottom - top), Image.Resampling.LANCZOS), (left, top))
    return padded


def check_box(box: Sequence[float], size: Size) -> Box:
    """Returns `box` rounded to pixels, or raises `UserError` unless it lies inside `size`."""
    try:
        left, top, right, bottom = map(round, box)
    except TypeError, ValueError, OverflowError:
        raise UserError(
            f"A box is four numbers, (left, top, right, bottom), not {box!r}."
        ) from None
    name = f"The box {left},{top},{right},{bottom}"
    if left >= right or top >= bottom:
        raise UserError(f"{name} is empty. A box is left,top,right,bottom.")
    if left < 0 or top < 0 or right > size[0] or bottom > size[1]:
        raise UserError(f"{name} lies outside its image, which is {size[0]}x{size[1]}.")
    return left, top, right, bottom
