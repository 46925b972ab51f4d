import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from tests.helpers import encode_image, make_noise_image
from ufc_jax import UserError
from ufc_jax.ufc_bert.mask_reading import read_mask

IMAGE = make_noise_image(96, 96)


def draw_strokes(color="white", width=40):
    mask = Image.new("RGB", (384, 384))
    ImageDraw.Draw(mask).line([30, 50, 350, 90, 60, 330, 300, 280], color, width)
    return mask.resize(IMAGE.size, Image.Resampling.LANCZOS)


def compress_as_jpeg(mask):
    return Image.open(io.BytesIO(encode_image(mask, "JPEG", quality=30)))


@pytest.mark.parametrize(
    "mask",
    [
        draw_strokes(),
        draw_strokes(width=3),
        draw_strokes().filter(ImageFilter.GaussianBlur(4)),
        ImageOps.invert(draw_strokes().filter(ImageFilter.GaussianBlur(4))),
        compress_as_jpeg(draw_strokes()),
        compress_as_jpeg(ImageOps.invert(draw_strokes())),
        draw_strokes().point(lambda value: 16 + value * 219 // 255),
        compress_as_jpeg(draw_strokes("yellow")),
    ],
)
def test_thin_soft_and_compressed_masks_are_thresholded(mask):
    np.testing.assert_array_equal(read_mask(mask, IMAGE), np.asarray(mask.convert("L")) >= 128)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_zeros_and_ones_of_any_dtype_are_a_mask(dtype):
    region = np.tri(96, dtype=bool)
    for mask in (region.astype(dtype), encode_image(Image.fromarray(region.astype(np.uint8)))):
        np.testing.assert_array_equal(read_mask(mask, IMAGE), region)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_photo_is_rejected_as_mask_and_when_swapped(mode):
    photo = Image.new("RGB", IMAGE.size, "white")
    photo.paste(make_noise_image(12, 12).resize((40, 40), Image.Resampling.BICUBIC), (20, 20))
    for image in (IMAGE, draw_strokes()):
        with pytest.raises(UserError, match=r"mask is a photo.*swapped"):
            read_mask(photo.convert(mode), image)


@pytest.mark.parametrize("darkest", [2, 225])
def test_photo_of_a_plain_black_or_white_object_is_rejected(darkest):
    photo = np.full(IMAGE.size, 255, np.uint8)
    photo[20:70, 30:60] = darkest + np.arange(30) // 2
    with pytest.raises(UserError, match="mask is a photo"):
        read_mask(photo, IMAGE)
