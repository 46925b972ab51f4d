import io
from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import binary_dilation

from ufc_jax import read_dataset
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.text.dataset import ImageTextDataset
from ufc_jax.ufc_bert import host_inputs
from ufc_jax.ufc_bert.controls.guide import Sketch
from ufc_jax.ufc_bert.patch_embedding import PatchEmbedding
from ufc_jax.ufc_bert.sketches import read_sketch, synthesize_sketch

SIZE = 48, 64
RADIUS = np.hypot(*(np.indices(SIZE[::-1]) - np.array([31.5, 23.5])[:, None, None]))


def draw_ring(scale, width, ink="black", background="white", mode="RGB"):
    """Draws a circle with a radius of 16 of the model's pixels."""
    image = Image.new(mode, (48 * scale, 64 * scale), background)
    ImageDraw.Draw(image).ellipse([x * scale for x in (8, 16, 40, 48)], None, ink, width)
    return image


def encode_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return file.getvalue()


@pytest.mark.parametrize(
    "sketch",
    [
        draw_ring(1, 1),
        draw_ring(2, 2),
        draw_ring(40, 1),
        ImageOps.invert(draw_ring(4, 5)),
        draw_ring(4, 4, "#999999", "#e8e0d0"),
        draw_ring(4, 4, "red"),
        draw_ring(4, 4, "black", 0, "RGBA"),
        draw_ring(4, 4, "white", 0, "RGBA"),
        draw_ring(4, 4).convert("1"),
        encode_jpeg(draw_ring(4, 4)),
    ],
    ids=lambda _: "",
)
def test_any_ink_on_any_background_gives_the_same_line(sketch):
    ink = read_sketch(sketch, SIZE, "crop")
    assert np.abs(RADIUS[ink] - 16).max() < 2.5
    assert binary_dilation(ink, iterations=2)[np.abs(RADIUS - 16) < 0.5].all()


def test_blank_image_has_no_ink():
    assert not read_sketch(Image.new("RGB", (70, 70), "ivory"), SIZE, "pad").any()


@pytest.mark.parametrize("scale", [1, 4])
def test_synthetic_sketches_follow_the_edge_with_varied_width_and_gaps(scale):
    disc = np.where(RADIUS[..., None] < 16, np.uint8([200, 30, 30]), np.uint8(255))
    disc = disc.repeat(scale, 0).repeat(scale, 1)
    inks = [synthesize_sketch(disc, np.random.default_rng(i))[::scale, ::scale] for i in range(40)]
    assert max(np.abs(RADIUS[ink] - 16).max() for ink in inks) < 6
    coverage = [binary_dilation(x, iterations=3)[np.abs(RADIUS - 16) < 0.5].mean() for x in inks]
    assert min(coverage) < 0.9 and max(coverage) == 1
    assert max(x.sum() for x in inks) > 2.5 * min(x.sum() for x in inks)


def test_image_without_a_background_gives_its_edges():
    quarters = np.uint8([[[0, 0, 255], [255, 0, 0]], [[0, 255, 0], [9, 9, 9]]])
    ink = synthesize_sketch(quarters.repeat(32, 0).repeat(24, 1), np.random.default_rng(0))
    rows, columns = np.nonzero(ink)
    assert len(rows) > 10 and np.minimum(abs(rows - 31.5), abs(columns - 23.5)).max() < 4


def test_only_rows_with_a_sketch_are_decoded_on_any_number_of_hosts(monkeypatch):
    calls, load_pixels = [], host_inputs.load_example_pixels
    monkeypatch.setattr(
        host_inputs, "load_example_pixels", lambda *x: calls.append(x) or load_pixels(*x)
    )
    config = SimpleNamespace(seed=0, data=SimpleNamespace(width=48, height=64, fit="crop"))
    examples = ImageTextDataset(
        config.data,
        read_dataset([(draw_ring(1, width), "a ring") for width in (2, 3, 4)]),
        SimpleNamespace(read_batch=lambda *_: TokenBatch(None, None)),
    )
    make_batch = host_inputs.make_batch_function([Sketch], examples, config, batch_size=200)
    sketches = make_batch(7, np.arange(200)).conditions["guide"]
    assert 60 < len(calls) == sketches.any((1, 2)).sum() < 100
    second_half = make_batch(7, np.arange(100, 200)).conditions["guide"]
    np.testing.assert_array_equal(second_half, sketches[100:])


def test_blank_sketch_adds_no_features():
    module, sketches = PatchEmbedding(8, 4, "float32"), np.zeros((2, 8, 8), bool)
    sketches[1, 3] = True
    shapes = jax.eval_shape(nn.init(Sketch.embed, module), jax.random.key(0), sketches)
    assert {*shapes["params"]} == {"patch", "around", "last"}
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    blank, inked = jax.jit(nn.apply(Sketch.embed, module))(variables, sketches)
    assert not blank.any() and inked.all()
