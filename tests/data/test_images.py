import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.helpers import BLUE, GREEN, RED, YELLOW, encode_image, make_noise_image
from ufc_jax.data.images import fit_image, get_upright_size, open_image
from ufc_jax.errors import UserError

QUADRANT_COLORS = [RED, GREEN, BLUE, YELLOW]
WHITE = (255, 255, 255)


def make_image():
    return Image.fromarray(np.uint8(QUADRANT_COLORS).reshape(2, 2, 3).repeat(32, 0).repeat(24, 1))


def assert_quadrants(image, expected=QUADRANT_COLORS):
    assert (image.mode, image.size) == ("RGB", (48, 64))
    np.testing.assert_allclose(np.int64(image)[16::32, 12::24].reshape(4, 3), expected, atol=8)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("tag", "stored"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (8, "ROTATE_270"),
    ],
)
def test_exif_orientation_is_applied_once(image_format, tag, stored):
    exif = Image.Exif()
    exif[0x0112] = tag
    content = encode_image(make_image().transpose(Image.Transpose[stored]), image_format, exif=exif)
    upright = open_image(content)
    assert get_upright_size(content) == (48, 64)
    assert_quadrants(upright)
    assert_quadrants(open_image(upright))


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "GIF"),
        ("RGB", "BMP"),
        ("RGB", "HEIF"),
        ("RGB", "AVIF"),
    ],
)
def test_modes_and_formats(mode, image_format):
    image = make_image().quantize(4) if mode == "P" else make_image().convert(mode)
    assert_quadrants(open_image(encode_image(image, image_format)))


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP"])
def test_animation_gives_its_first_frame(image_format):
    later = Image.new("RGB", (48, 64))
    assert_quadrants(
        open_image(encode_image(make_image(), image_format, save_all=True, append_images=[later]))
    )


def test_transparency_is_composited_on_white():
    rgba = make_image().convert("RGBA")
    rgba.paste((*RED, 0), (0, 0, 24, 32))
    palette = make_image().quantize(4)
    for content in (
        encode_image(rgba),
        encode_image(make_image(), transparency=RED),
        encode_image(palette, "GIF", transparency=palette.getpixel((0, 0))),
    ):
        assert_quadrants(open_image(content), [WHITE, GREEN, BLUE, YELLOW])
    assert open_image(Image.new("LA", (1, 1), (0, 128))).getpixel((0, 0)) == (127, 127, 127)


@pytest.mark.parametrize(
    ("value", "image_format"),
    [(np.uint16(100 * 257), "PNG"), (np.uint16(100 * 257), "TIFF"), (np.uint16(100 * 257), "PPM"),
     (np.float32(100 / 255), "TIFF"), (np.uint8(100), "JPEG")],
)  # fmt: skip
def test_grayscale_of_any_bit_depth(value, image_format):
    image = open_image(encode_image(Image.fromarray(np.full((64, 48), value)), image_format))
    assert_quadrants(image, [(100, 100, 100)] * 4)


def test_color_profile_is_applied_and_srgb_is_unchanged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert (
        open_image(encode_image(make_noise_image(8, 8), icc_profile=srgb)).tobytes()
        == make_noise_image(8, 8).tobytes()
    )
    # The same profile, renamed, with its red and blue primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "test".encode("utf-16-be"))
    assert_quadrants(
        open_image(encode_image(make_image(), icc_profile=swapped)),
        [color[::-1] for color in QUADRANT_COLORS],
    )


@pytest.mark.parametrize("side", [17_000, 60_000])
def test_oversized_image_is_rejected_from_its_header(side, recwarn):
    png = encode_image(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(UserError, match="more than 256,000,000 pixels"):
        open_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], "big.png")


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", encode_image(make_noise_image(64, 64), "JPEG")[:900], b"%!PS-Adobe-3.0"],
)
def test_error_names_the_unreadable_file(content):
    with pytest.raises(UserError, match=r"^a\.jpg "):
        open_image(content, "a.jpg")


@pytest.mark.parametrize(("resize_mode", "side"), [("crop", 16), ("pad", 4)])
def test_fit_image_preserves_aspect_ratio(resize_mode, side):
    wide = Image.new("RGB", (400, 100), "white")
    wide.paste(0, (175, 25, 225, 75))
    dark = np.asarray(fit_image(wide, (32, 32), resize_mode))[..., 0] < 128
    assert dark.any(0).sum() == dark.any(1).sum() == side


@pytest.mark.parametrize("resize_mode", ["crop", "pad"])
@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_fit_image_accepts_any_shape(resize_mode, size):
    assert fit_image(make_noise_image(*size), (48, 64), resize_mode).size == (48, 64)


@pytest.mark.parametrize(
    ("orientation_tag", "other_tag"),
    [
        ((3, 1, b"\6\0\0\0"), (282, 2, 4, b"72x\0")),  # a resolution as text
        ((4, 1, b"\6\0\0\0"), (271, 3, 1, b"\1\0\0\0")),  # a maker as a number
        ((2, 2, b"6\0\0\0"), (34665, 4, 1, b"\xff\xff\0\0")),  # an invalid offset
    ],
)
def test_orientation_is_applied_despite_malformed_exif_tags(orientation_tag, other_tag):
    tags = b"".join(
        struct.pack("<HHI4s", *tag) for tag in sorted([(274, *orientation_tag), other_tag])
    )
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    assert_quadrants(
        open_image(encode_image(make_image().rotate(90, expand=True), "JPEG", exif=exif))
    )


def test_png_may_have_large_metadata():
    (notes := PngImagePlugin.PngInfo()).add_text("workflow", "x" * 70_000_000, zip=True)
    assert_quadrants(open_image(encode_image(make_image(), pnginfo=notes)))


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_unscaled_sensor_bit_depth_is_inferred_and_noted(bits, image_format):
    image = open_image(
        encode_image(Image.fromarray(np.uint16([[0, 2**bits // 5, 2**bits - 1]])), image_format)
    )
    assert (
        np.asarray(image)[0, :, 0].tolist() == [0, 51, 255] and f"had {bits}" in image.info["note"]
    )
