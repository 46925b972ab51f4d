"""Which codes a box or a mask selects. A fake encoder gives each block its mean red value."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ufc_jax.ufc_bert.controls.mask import make_mask_outside
from ufc_jax.ufc_bert.controls.references import encode_reference
from ufc_jax.ufc_bert.inpainting import InpaintingCanvas
from ufc_jax.ufc_bert.sequence import SequenceSpec

LAYOUT = SequenceSpec((8, 6), 256, vocab_size=0, text_length=1, code_width=8, stride=8)
CODES = np.arange(48).reshape(8, 6) * 5


def encode_mean_red(pixels):
    return pixels[..., 0].reshape(-1, 8, 8, 6, 8).mean((2, 4)).round().astype(int)


VQGAN = SimpleNamespace(config=SimpleNamespace(stride=8), encode=encode_mean_red)


def render_codes(codes, block_size):
    pixels = np.uint8(codes).repeat(block_size, 0).repeat(block_size, 1)
    return Image.fromarray(pixels).convert("RGB")


def encode_preserved(image, repaint, resize_mode):
    canvas = InpaintingCanvas.from_image(image, repaint, LAYOUT.image_size, resize_mode)
    return canvas.encode_preserved(VQGAN).reshape(8, 6)


@pytest.mark.parametrize("resize_mode", ["crop", "pad"])
def test_box_is_sliced_from_the_full_images_codes(resize_mode):
    codes = encode_reference(render_codes(CODES, 16), (32, 48, 64, 96), LAYOUT, VQGAN, resize_mode)
    np.testing.assert_allclose(codes[:3, :2], CODES[3:6, 2:4], atol=1)
    assert (codes >= 0).sum() == 6


def test_box_outside_the_center_crop_is_encoded():
    image = render_codes(np.hstack([np.zeros((8, 18)), CODES]), 8)
    codes = encode_reference(image, (22 * 8, 0, 24 * 8, 8), LAYOUT, VQGAN, "crop")
    np.testing.assert_allclose(codes[codes >= 0], CODES[0, 4:], atol=1)


def test_reference_without_a_box_is_scaled_to_the_reference_grid():
    codes = encode_reference(render_codes(CODES, 8), None, LAYOUT, VQGAN, "crop")
    np.testing.assert_allclose(codes, CODES.reshape(4, 2, 3, 2).mean((1, 3)), atol=2)


def test_token_is_preserved_only_if_all_its_pixels_are():
    mask = make_mask_outside([(0, 0, 480, 330)], (480, 640))
    mask.putpixel((100, 10), 255)
    expected = np.where(np.arange(8)[:, None] < 4, CODES, -1)
    expected[0, 1] = -1
    codes = encode_preserved(render_codes(CODES, 80), mask, "crop")
    np.testing.assert_array_equal(codes < 0, expected < 0)
    np.testing.assert_allclose(codes, expected, atol=1)


def test_wide_image_is_padded_and_never_cropped():
    image, white = render_codes(CODES[:2], 8), np.full((3, 6), 255)
    codes = encode_preserved(image, Image.new("1", image.size), "pad")
    np.testing.assert_array_equal(codes, np.vstack([white, CODES[:2], white]))
