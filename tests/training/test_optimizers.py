"""The optimizers, the learning rate schedule and gradient accumulation."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

from tests.helpers import make_smoke_config
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.storage.records import StepTarget
from ufc_jax.training.gradient_accumulation import accumulate_gradients
from ufc_jax.training.optimizers import apply_gradients, make_optimizer
from ufc_jax.training.schedule import LearningRateSchedule


def test_learning_rate_warms_up_stays_constant_and_decays():
    settings = {"vqgan.steps": 100, "vqgan.learning_rate": 1, "vqgan.decay_share": 0.2}
    schedule = LearningRateSchedule.from_config(make_smoke_config(settings).vqgan)
    rates = schedule.get_learning_rate(np.array([0, 4, 50, 80, 90, 99]))
    np.testing.assert_allclose(rates, [0.2, 1, 1, 1, 0.5, 0.05], rtol=1e-6)


@pytest.mark.parametrize("warmup_steps", [0, 5])
@pytest.mark.parametrize(
    "changes", [[(100, 200)], [(90, 400)], [(50, 55)], [(100, 150), (140, 300)]]
)
def test_learning_rate_is_continuous_when_steps_changes(warmup_steps, changes):
    config = ConfigDict({"learning_rate": 1.0, "warmup_steps": warmup_steps, "decay_share": 0.2})
    targets = [StepTarget(0, 100), *map(StepTarget._make, changes)]
    boundaries, rates = [*(x.start_step for x in targets), targets[-1].steps], []
    for index, (start, end) in enumerate(itertools.pairwise(boundaries)):
        schedule = LearningRateSchedule.from_config(config, targets[: index + 1])
        rates += schedule.get_learning_rate(np.arange(start, end)).tolist()
    assert np.abs(np.diff(rates)).max() <= 0.21
    assert rates[-1] <= 0.21 and max(rates[targets[-1].start_step :]) > 0.9


def test_accumulation_averages_microbatches_and_preserves_example_order():
    batch = np.arange(24.0).reshape(12, 2)
    accumulate = partial(accumulate_gradients, lambda w, x: (x.mean(0), w * x), microbatch_count=3)
    with jax.set_mesh(make_mesh(0)):
        mean, doubled = jax.jit(accumulate)(2, batch)
    np.testing.assert_allclose(mean, batch.mean(0), rtol=1e-6)
    np.testing.assert_array_equal(doubled, 2 * batch)


def compute_newton_schulz(matrix):
    """Applies five Newton-Schulz iterations, which act on each singular value separately."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_muon_matches_a_numpy_reference():
    """Kernels use orthogonalized Nesterov momentum, and other parameters Nesterov Adam."""
    settings = {"optimiser": "muon", "weight_decay": 0.1, "clip_norm": 2, "betas": (0.8, 0.9)}
    config, rate = ConfigDict(settings), 0.05
    rng, shapes = np.random.default_rng(0), {"kernel": (2, 2, 3, 5), "table": (4, 5)}
    expected = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    params = jax.tree.map(np.float32, expected)
    opt_state = make_optimizer(config).init(params)
    update_fn = jax.jit(partial(apply_gradients, config))
    momentum, second_moment = dict.fromkeys(shapes, 0), 0
    for t in (1, 2, 3):
        grads = {name: t * rng.normal(0, 0.15, shape) for name, shape in shapes.items()}
        params, opt_state = update_fn(rate, params, jax.tree.map(np.float32, grads), opt_state)

        norm, nesterov = np.sqrt(sum(np.square(g).sum() for g in grads.values())), {}
        grads = {name: g * min(1, 2 / norm) for name, g in grads.items()}
        for name, beta in (("kernel", 0.95), ("table", 0.8)):
            momentum[name] = beta * momentum[name] + (1 - beta) * grads[name]
            nesterov[name] = beta * momentum[name] / (1 - beta ** (t + 1))
            nesterov[name] += (1 - beta) * grads[name] / (1 - beta**t)
        second_moment = 0.9 * second_moment + 0.1 * grads["table"] ** 2
        direction = 0.2 * 12**0.5 * compute_newton_schulz(nesterov["kernel"].reshape(12, 5))
        expected["kernel"] -= rate * (direction.reshape(2, 2, 3, 5) + 0.1 * expected["kernel"])
        expected["table"] -= rate * nesterov["table"] / np.sqrt(second_moment / (1 - 0.9**t))
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), params, expected)
