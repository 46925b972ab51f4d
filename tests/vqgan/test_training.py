from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import ufc_jax
from tests.helpers import (
    COLORS,
    NO_EVALS,
    TOY,
    classify_colors,
    make_ball_pairs,
    make_smoke_config,
    read_logged_values,
)
from ufc_jax.nets.lpips import LpipsLevel, compute_lpips
from ufc_jax.nets.resnet import make_zero_resnet
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.training.gradient_accumulation import accumulate_gradients
from ufc_jax.vqgan import perceptual
from ufc_jax.vqgan.training import DISCRIMINATOR_KEY, VqganTrainer


def make_random_weights(shapes):
    """Scales by fan-in, like the initializers, but needs no compilation."""
    rng = np.random.default_rng(0)

    def sample_weight(x):
        fan_in = np.prod(x.shape[:-1]) if len(x.shape) > 1 else 4
        return np.float32(rng.normal(0, fan_in**-0.5, x.shape))

    return jax.tree.map(sample_weight, shapes)


def test_paper_config_has_taming_transformers_parameter_count():
    trainer = VqganTrainer.from_config(ufc_jax.load_config("m2c", []))
    params = jax.eval_shape(trainer.init_state, jax.random.key(0)).params
    assert params["quantiser"]["codebook"].shape == (1024, 256)
    assert round(sum(x.size for x in jax.tree.leaves(params)) / 1e6) == 72


def test_loss_decreases_and_every_term_is_logged(smoke):
    l1_losses = read_logged_values(smoke / "vqgan", "l1")
    assert l1_losses[40] < 0.8 * l1_losses[10]
    for name in ("adversarial", "discriminator", "adaptive_weight", "held_out/code_usage"):
        assert read_logged_values(smoke / "vqgan", name)[40] != 0


@pytest.mark.slow
def test_gradient_equals_that_of_total_loss_with_adaptive_weight():
    settings = {"perceptual_weight": 0.7}
    settings |= {
        "network.encoder": "patches",
        "network.decoder": "transformer",
        "network.layers": 1,
    }
    config = make_smoke_config(
        {"precision": "float32"} | {f"vqgan.{k}": v for k, v in settings.items()}
    )
    trainer, rng = VqganTrainer.from_config(config), np.random.default_rng(0)
    state = jax.eval_shape(trainer.init_state, jax.random.key(0))
    params, discriminator_params = make_random_weights((state.params, state.aux[DISCRIMINATOR_KEY]))
    images = rng.integers(0, 256, (2, 16, 16, 3), np.uint8)
    real = np.float32(images / 127.5 - 1)
    vgg = [LpipsLevel([(rng.standard_normal((3, 3, 3, 8), np.float32), np.ones(8))], np.ones(8))]

    def compute_losses(params):
        fake, quantized = trainer.network.apply({"params": params}, real)
        l1, l2 = jnp.abs(fake - real).mean(), jnp.square(fake - real).mean()
        return (
            l1
            + config.vqgan.l2_weight * l2
            + 0.7 * compute_lpips(vgg, fake, real, "float32").mean(),
            -trainer.discriminator.apply({"params": discriminator_params}, fake).mean(),
            quantized.codebook_loss + 0.25 * quantized.commitment_loss,
        )

    grads_by_loss = jax.device_get(jax.jit(jax.jacrev(compute_losses))(params))
    norms = [np.linalg.norm(grads["decoder"]["last"]["kernel"]) for grads in grads_by_loss]
    adaptive_weight = norms[0] / (norms[1] + 1e-4)
    expected = jax.tree.map(lambda r, a, q: r + 0.8 * adaptive_weight * a + q, *grads_by_loss)
    lpips_loss = Partial(perceptual.compute_lpips_loss, vgg)
    inputs = params, discriminator_params, lpips_loss, 0
    with jax.set_mesh(make_mesh(0)):
        compute_gradients = partial(trainer.compute_gradients, True)
        (actual, _, metrics), _ = jax.jit(
            lambda *x: accumulate_gradients(compute_gradients, *x, 1)
        )(inputs, images)
    assert metrics["adaptive_weight"] == pytest.approx(adaptive_weight, rel=1e-3)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-2, atol=1e-4), actual, expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_fsq_patch_vqgan_learns_from_resnet_loss_and_exports(tmp_path, monkeypatch):
    monkeypatch.setattr(
        perceptual, "load_resnet", lambda _: make_random_weights(make_zero_resnet())
    )
    settings = {"network.quantiser": "fsq", "network.decoder": "transformer", "network.layers": 1}
    settings |= {"perceptual": "resnet", "perceptual_weight": 1.0, "remat": True}
    settings = {f"vqgan.{key}": value for key, value in settings.items()} | {"generator": "vqgan"}
    trained = ufc_jax.train(
        make_smoke_config(NO_EVALS | TOY | settings), tmp_path / "run", make_ball_pairs()
    )
    losses = read_logged_values(tmp_path / "run/vqgan", "perceptual")
    assert losses[40] < 0.8 * losses[10]

    ufc_jax.export(tmp_path / "run", tmp_path / "export")
    vqgan = ufc_jax.load_vqgan(tmp_path / "export")
    assert vqgan.config == trained.config and vqgan.config.encoder == "patches"
    images = np.uint8([np.full((16, 16, 3), color) for color in COLORS.values()])
    assert classify_colors(vqgan.decode(vqgan.encode(images))) == [*COLORS]
    # Stage two embeds the codes with these vectors.
    assert len(np.unique(vqgan.code_vectors, axis=0)) == vqgan.config.codes
