import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from ufc_jax.vqgan.quantiser import DEAD_CODE_USAGE, VectorQuantizer

RNG = np.random.default_rng(0)
CODEBOOK = RNG.standard_normal((32, 4), np.float32)
LATENTS = RNG.standard_normal((50, 4), np.float32)


def quantize_latents(codebook, latents, normalize=False):
    return VectorQuantizer(32, 4, normalize).apply({"params": {"codebook": codebook}}, latents)


@pytest.mark.parametrize(("normalize", "metric"), [(False, "euclidean"), (True, "cosine")])
def test_each_latent_gets_its_nearest_code(normalize, metric):
    codes = quantize_latents(CODEBOOK, LATENTS, normalize).codes
    np.testing.assert_array_equal(codes, cdist(LATENTS, CODEBOOK, metric).argmin(1))


@pytest.mark.parametrize(
    ("output", "has_gradient"),
    [
        ("commitment_loss", [False, True]),
        ("codebook_loss", [True, False]),
        ("vectors", [False, True]),
    ],
)
def test_each_output_has_gradient_for_either_codebook_or_latents(output, has_gradient):
    compute_gradients = jax.jit(
        jax.grad(lambda *x: getattr(quantize_latents(*x), output).sum(), (0, 1))
    )
    assert [bool(grad.any()) for grad in compute_gradients(CODEBOOK, LATENTS)] == has_gradient


def test_only_dead_codes_are_reset_to_latents():
    usage = np.where(np.arange(32) < 4, DEAD_CODE_USAGE, 1).astype(np.float32)
    reset_dead_codes, params = (
        jax.jit(VectorQuantizer(32, 4, False).after_step),
        {"codebook": CODEBOOK},
    )
    codebook = reset_dead_codes(jax.random.key(0), params, usage, LATENTS, np.full(50, 3))[0][
        "codebook"
    ]
    np.testing.assert_array_equal(codebook[3:], CODEBOOK[3:])
    assert (cdist(codebook[:3], LATENTS).min(1) == 0).all()
