import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image

from ufc_jax.ufc_bert.controls.references import encode_reference
from ufc_jax.ufc_bert.inpainting import InpaintingCanvas
from ufc_jax.ufc_bert.sequence import SequenceSpec
from ufc_jax.vqgan.codec import Vqgan
from ufc_jax.vqgan.config import VqganConfig
from ufc_jax.vqgan.network import Autoencoder

CONFIG = VqganConfig(2, (32, 32), 1, (), False, 32, 256, 4, True, "vq", "patches", "transformer", 1)
LAYOUT = SequenceSpec((4, 4), 256, 0, 0, 4, CONFIG.stride)
IMAGE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def make_random_vqgan(config):
    network = Autoencoder(config, "float32")
    params = jax.jit(network.init)(jax.random.key(0), np.zeros((1, 4, 4, 3), "float32"))["params"]
    return Vqgan(network, params)


@pytest.fixture(scope="module")
def vqgan():
    return make_random_vqgan(CONFIG)


def measure_preserved_code_accuracy(vqgan):
    mask = Image.new("1", (16, 16))
    mask.paste(255, (3, 6, 16, 16))
    preserved = InpaintingCanvas.from_image(
        Image.fromarray(IMAGE), mask, LAYOUT.image_size, "pad"
    ).encode_preserved(vqgan)
    assert np.sum(preserved >= 0) == 4
    return np.mean(preserved == vqgan.encode(IMAGE[None]).ravel(), where=preserved >= 0)


def test_preserved_codes_equal_those_of_the_full_image(vqgan):
    assert len(np.unique(vqgan.encode(IMAGE[None]))) > 8
    assert measure_preserved_code_accuracy(vqgan) == 1
    conv_vqgan = make_random_vqgan(dataclasses.replace(CONFIG, encoder="convolutions"))
    assert measure_preserved_code_accuracy(conv_vqgan) < 1


def test_aligned_crop_has_the_same_codes_as_in_the_full_image(vqgan):
    crop_codes = encode_reference(Image.fromarray(IMAGE[4:12, 8:]), None, LAYOUT, vqgan, "pad")
    np.testing.assert_array_equal(crop_codes, vqgan.encode(IMAGE[None])[0, 1:3, 2:])


def test_transformer_decoder_accepts_any_grid_and_has_global_receptive_field(vqgan):
    vectors = np.random.default_rng(0).standard_normal((1, 2, 24, 4), np.float32)

    def decode_vectors(x):
        return vqgan.network.bind({"params": vqgan.params}).decoder(x)

    assert jax.eval_shape(decode_vectors, vectors).shape == (1, 8, 96, 3)
    corner_grads = jax.jit(jax.grad(lambda x: decode_vectors(x)[0, 0, 0].sum()))(vectors)
    assert np.all(corner_grads[0, :, -1] != 0)
