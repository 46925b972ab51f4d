import itertools

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import ufc_jax
from tests.helpers import make_smoke_config
from ufc_jax.vqgan.fsq import FiniteScalarQuantizer, choose_levels

IDENTITY = {"kernel": np.eye(3, dtype=np.float32), "bias": np.zeros(3, np.float32)}
FSQ = FiniteScalarQuantizer(240, 3, False).bind({"params": {"down": IDENTITY, "up": IDENTITY}})
LATENTS = np.random.default_rng(0).standard_normal((20_000, 3), np.float32)


@pytest.mark.parametrize("levels", [(8, 6, 5), (8, 5, 5, 5), (7, 5, 5, 5, 5), (8, 8, 8, 5, 5, 5)])
def test_levels_match_the_paper(levels):
    assert choose_levels(int(np.prod(levels))) == levels


def test_latents_round_to_nearest_grid_point_and_reach_every_code():
    points = np.array([*itertools.product(*(np.linspace(-1, 1, n) for n in (8, 6, 5)))])
    quantized = FSQ(LATENTS)
    np.testing.assert_allclose(
        quantized.vectors, points[cdist(np.tanh(LATENTS), points).argmin(1)], atol=1e-5
    )
    np.testing.assert_allclose(FSQ.look_up(quantized.codes), quantized.vectors, atol=1e-5)
    assert np.unique(quantized.codes).tolist() == [*range(240)]


def test_rounding_has_straight_through_gradient():
    grad = jax.grad(lambda x: FSQ(x).vectors.sum())(LATENTS[:9])
    np.testing.assert_allclose(grad, 1 - np.tanh(LATENTS[:9]) ** 2, atol=1e-5)


def test_codebook_size_without_factorization_is_rejected(tmp_path):
    with pytest.raises(ufc_jax.UserError, match="product of numbers from 2 to 8"):
        ufc_jax.train(
            make_smoke_config({"vqgan.network.quantiser": "fsq", "vqgan.network.codes": 22}),
            tmp_path,
        )
