from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

from ufc_jax.nets.attention import compute_attention
from ufc_jax.nets.convolution import Norm, Upsample
from ufc_jax.nets.layers import Dense, matmul


def compute_value_and_gradients(function, cotangent, *inputs):
    y, backward = jax.vjp(function, *inputs)
    return y, *backward(cotangent)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize(("fan_in", "fan_out"), [(7, 3), (65, 64)])
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_matmul_and_its_gradients_match_numpy(
    dtype, tolerance, fan_in, fan_out, has_bfloat16, monkeypatch
):
    monkeypatch.setattr("ufc_jax.host.has_bfloat16", lambda: has_bfloat16)
    tolerance = tolerance if has_bfloat16 else 1e-4  # otherwise the operands stay float32
    rng, shapes = np.random.default_rng(0), [(5, fan_in), (fan_in, fan_out), (5, fan_out)]
    x, w, grad = (rng.standard_normal(shape, np.float32) for shape in shapes)
    outputs = jax.jit(partial(compute_value_and_gradients, partial(matmul, dtype=dtype)))(
        grad, x, w
    )
    for actual, expected in zip(outputs, (x @ w, grad @ w.T, x.T @ grad), strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_bfloat16_matmul_accumulates_in_float32(monkeypatch):
    monkeypatch.setattr("ufc_jax.host.has_bfloat16", lambda: True)
    ones = np.ones((1, 1001), np.float32)  # bfloat16 cannot represent 1001
    assert matmul(ones, ones.T, "bfloat16") == 1001


def test_dense_promotes_float16_inputs_to_float32():
    x = np.full((1, 4), 60_000, np.float16)  # their sum overflows float16
    variables = {"params": {"kernel": np.ones((4, 1), np.float32), "bias": np.zeros(1, np.float32)}}
    assert Dense(1, "float32").apply(variables, x) == 240_000


def test_attention_and_its_gradients_match_jax():
    q, k, v, grad = np.random.default_rng(0).standard_normal((4, 2, 3, 5, 8), np.float32)
    mask = np.arange(5) < np.array([5, 2])[:, None, None, None]

    def apply_reference(*qkv):
        transposed = (x.swapaxes(1, 2) for x in qkv)
        return jax.nn.dot_product_attention(*transposed, mask=mask).swapaxes(1, 2)

    actual, expected = (
        jax.jit(partial(compute_value_and_gradients, function))(grad, q, k, v)
        for function in (partial(compute_attention, dtype="float32", mask=mask), apply_reference)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "flax_layer", "upscale"),
    [(Norm(4), nn.GroupNorm(4, epsilon=1e-6), 1), (Upsample(6, "float32"), nn.Conv(6, (3, 3)), 2)],
)
def test_layer_matches_flax_on_a_cpu(layer, flax_layer, upscale):
    rng = np.random.default_rng(0)
    x = 1 + rng.standard_normal((2, 3, 5, 8), np.float32)
    shapes = jax.eval_shape(flax_layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32), shapes)
    expected = jax.jit(flax_layer.apply)(variables, x.repeat(upscale, 1).repeat(upscale, 2))
    np.testing.assert_allclose(jax.jit(layer.apply)(variables, x), expected, atol=1e-4)
