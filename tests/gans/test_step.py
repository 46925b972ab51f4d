"""Checks the gradients and the mixed precision of one adversarial training step."""

from functools import cache, partial

import jax
import numpy as np
import pytest

import ufc_jax
from tests.helpers import make_tiny_gan_flags, make_untrained_stage
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.gans import training
from ufc_jax.gans.training import DISCRIMINATOR_KEY, DISCRIMINATOR_OPT_STATE_KEY
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.text.dataset import ImageTextBatch

pytestmark = pytest.mark.slow  # each step takes tens of seconds to compile

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
BATCH = ImageTextBatch(
    RNG.integers(0, 256, (8, 32, 16, 3), "u1"), TokenBatch(None, RNG.integers(20, size=(8, 8)))
)


@pytest.fixture(autouse=True)
def patch_step(monkeypatch):
    """The step updates no parameters, and returns the gradients as the optimizer states."""
    monkeypatch.setattr(
        training, "apply_gradients", lambda _, rate, params, grads, state: (params, grads)
    )
    monkeypatch.setattr(jax.lax, "stop_gradient", lambda x: x)  # finite differences ignore it
    with jax.set_mesh(make_mesh(0)):
        yield


def make_trainer(name, precision):
    settings = {"text.vocabulary": 20, "damsm.network.width": 32, "precision": precision}
    _, *flags = make_tiny_gan_flags(name, "", **settings)
    config = ufc_jax.load_config(f"{name}_small", flags)
    return make_untrained_stage(name, config).make_abstract_trainer(config)


@cache
def make_random_weights(name):
    """Returns the frozen weights and the train state. NumPy avoids compiling the initializers."""
    rng, (trainer, frozen) = np.random.default_rng(0), make_trainer(name, "float32")

    def sample_weight(path, x):
        if jax.tree_util.keystr(path).endswith(("'scale']", "'var']")):
            return np.ones(x.shape, x.dtype)
        fan_in = np.prod(x.shape[:-1]) if x.ndim > 1 else 100
        return rng.normal(0, fan_in**-0.5, x.shape).astype(x.dtype)

    state = jax.eval_shape(partial(trainer.init_state, frozen), KEY)
    return jax.tree.map_with_path(sample_weight, (frozen, state))


def make_step(name, precision):
    """Returns a function from a train state to the metrics, and each loss's gradients."""
    train_step = jax.jit(make_trainer(name, precision)[0].train_step)

    def run_step(state):
        state, metrics = train_step(make_random_weights(name)[0], {}, state, BATCH, KEY, 0.0)
        grads = {"loss": state.opt_state, "discriminator": state.aux[DISCRIMINATOR_OPT_STATE_KEY]}
        return jax.device_get((metrics, grads))

    return run_step


get_float32_step = cache(partial(make_step, precision="float32"))


def flatten_arrays(tree):
    return np.concatenate([x.ravel() for x in jax.tree.leaves(tree)])


def perturb_params(state, loss_name, delta):
    variables = state.params if loss_name == "loss" else state.aux[DISCRIMINATOR_KEY]
    variables = variables | {"params": jax.tree.map(np.add, variables["params"], delta)}
    if loss_name == "loss":
        return state._replace(params=variables)
    return state._replace(aux=state.aux | {DISCRIMINATOR_KEY: variables})


@pytest.mark.parametrize("name", ["stackgan", "attngan", "dmgan"])
def test_gradients_match_finite_differences(name):
    run_step, (_, state) = get_float32_step(name), make_random_weights(name)
    rng = np.random.default_rng(1)
    for loss_name, grads in run_step(state)[1].items():
        for _ in range(3):
            # Along a random subset of the gradient, the slope is far above the rounding error.
            direction = jax.tree.map(lambda x: x * (rng.random(x.shape) < 0.3), grads)
            norm = np.linalg.norm(flatten_arrays(direction))
            deltas = (
                jax.tree.map(partial(np.multiply, x / norm), direction) for x in (2e-4, -2e-4)
            )
            plus, minus = (run_step(perturb_params(state, loss_name, x))[0] for x in deltas)
            slope = (plus[loss_name] - minus[loss_name]) / 4e-4
            assert slope == pytest.approx(norm, rel=0.03)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_bfloat16_step_approximates_float32_step(request, platform):
    _, state = make_random_weights("attngan")
    expected_metrics, expected_grads = get_float32_step("attngan")(state)
    if platform == "gpu":
        request.getfixturevalue("fake_gpu")
    metrics, grads = make_step("attngan", "bfloat16")(state)
    assert jax.tree.map(float, metrics) == pytest.approx(
        jax.tree.map(float, expected_metrics), 0.03
    )
    for loss_name in grads:
        actual, expected = (flatten_arrays(x[loss_name]) for x in (grads, expected_grads))
        assert actual.dtype == np.float32
        assert 0 < np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(expected)
