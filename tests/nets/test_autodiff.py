"""Every differentiation mode works through the custom layers, and agrees with Flax's layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ufc_jax.nets.convolution import Conv, Norm, Upsample
from ufc_jax.nets.layers import Dense
from ufc_jax.nets.transformer import Transformer, TransformerConfig


class CustomNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Norm(2, swish=True, name="norm")(Conv(4, "float32", name="conv")(x))
        return Dense(2, "float32", name="dense")(Upsample(4, "float32", name="up")(x))


class FlaxNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.swish(nn.GroupNorm(2, epsilon=1e-6, name="norm")(nn.Conv(4, (3, 3), name="conv")(x)))
        return nn.Dense(2, name="dense")(nn.Conv(4, (3, 3), name="up")(x.repeat(2, 1).repeat(2, 2)))


MODES = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),))[1],
    "jacfwd": jax.jacfwd,
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, x**2])).sum()),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, x**2])),
    "jvp of grad": lambda f: MODES["jvp"](jax.grad(f)),
    "grad of jvp": lambda f: jax.grad(MODES["jvp"](f)),
}


@pytest.mark.parametrize("mode", MODES)
def test_derivative_matches_flax_on_cpu_and_gpu_code_paths(mode, request):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 2, 3, 3), np.float32)
    shapes = jax.eval_shape(FlaxNetwork().init, jax.random.key(0), x)
    variables = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32) / 2, shapes)

    def compute_derivative(network):
        def compute_loss(x):
            # The weights depend on `x`, so that their derivatives are tested too.
            scaled_variables = jax.tree.map(lambda w: w * jnp.cos(x.mean()), variables)
            return jnp.sin(network.apply(scaled_variables, x)).sum()

        return jax.jit(MODES[mode](compute_loss))(x)

    expected = compute_derivative(FlaxNetwork())
    np.testing.assert_allclose(compute_derivative(CustomNetwork()), expected, rtol=1e-3, atol=1e-3)
    request.getfixturevalue("fake_gpu")
    np.testing.assert_allclose(compute_derivative(CustomNetwork()), expected, rtol=1e-3, atol=1e-3)


def test_transformer_jvp_in_bfloat16_matches_a_finite_difference():
    rng, config = np.random.default_rng(0), TransformerConfig(1, 16, 2, 0.0)
    x, direction = rng.standard_normal((2, 2, 5, 16), np.float32)
    reference, lengths = Transformer(config, "float32"), np.array([5, 3])
    variables = jax.jit(reference.init)(jax.random.key(0), x, lengths)
    upper, lower = (
        jax.jit(reference.apply)(variables, x + h * direction, lengths) for h in (1e-2, -1e-2)
    )

    def compute_jvp(remat):
        network = Transformer(config, "bfloat16", remat)
        return jax.jvp(lambda x: network.apply(variables, x, lengths), [x], [direction])[1]

    for remat in (False, True):
        actual = jax.jit(compute_jvp, static_argnums=0)(remat)
        np.testing.assert_allclose(actual, (upper - lower) / 2e-2, atol=0.05)
