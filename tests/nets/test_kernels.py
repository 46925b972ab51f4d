"""Runs the accelerators' code paths on the CPU, and compares them with reference versions."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import softmax

from ufc_jax.nets import attention, cudnn
from ufc_jax.nets.convolution import Conv, Norm, Upsample
from ufc_jax.nets.dropout import apply_dropout, fold_in_seeds, make_row_seeds, make_token_seeds
from ufc_jax.nets.layers import gelu
from ufc_jax.nets.packing import Packing, TokenLayout


def compute_value_and_vjp(function, cotangent, *inputs):
    @jax.jit
    def run(*inputs):
        y, backward = jax.vjp(function, *inputs)
        return y, backward(cotangent)

    return run(*inputs)


def assert_close(actual, expected):
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), actual, expected)


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_matches_plain_attention(causal, fake_gpu):
    """For cuDNN this checks the arguments. `make gpu-check` runs the real kernel."""
    q, k, v, cotangent = np.random.default_rng(0).standard_normal((4, 3, 131, 2, 64), np.float32)
    lengths = np.int32([131, 40, 1])
    splash = partial(attention.attend_splash, interpret=True)
    expected, *results = (
        compute_value_and_vjp(partial(kernel, lengths=lengths, causal=causal), cotangent, q, k, v)
        for kernel in (attention.attend_plain, cudnn.attend_padded, splash)
    )
    for actual in results:
        assert_close(actual, expected)
        for row, position in [(0, 130), (1, 7), (1, 99), (2, 0)]:
            key_count = min(position + 1, lengths[row]) if causal else lengths[row]
            weights = softmax(k[row, :key_count, 0] @ q[row, position, 0] / 8)
            assert_close(actual[0][row, position, 0], weights @ v[row, :key_count, 0])


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_segments_are_the_packed_rows_and_cover_the_capacity(causal, fake_gpu):
    rng, packing = np.random.default_rng(0), Packing(capacity=256, min_length=20)

    @jax.jit
    def compute_packed_and_plain(lengths, q, k, v):
        layout = TokenLayout.create(lengths, 60, packing)
        expected = attention.attend_plain(*map(layout.unflatten, (q, k, v)), lengths, causal)
        return cudnn.attend_packed(q, k, v, layout, causal), layout.flatten(expected)

    # These rows overflow the capacity, leave entire blocks unused, and fill it exactly.
    for lengths in [*rng.integers(20, 61, (20, 8)), np.full(8, 20), np.full(8, 32)]:
        actual, expected = compute_packed_and_plain(lengths, *rng.standard_normal((3, 256, 2, 8)))
        token_count = max(end for end in lengths.cumsum() if end <= 256)
        assert_close(np.asarray(actual)[:token_count], np.asarray(expected)[:token_count])
        assert np.isfinite(actual).all()


def test_compile_target_replaces_the_device_and_the_kernel():
    q, lengths = np.ones((1, 4, 1, 8), np.float32), np.int32([4])
    with cudnn.compile_target(cudnn.CompileTarget(9, lambda q, k, v: q + k + v)):
        assert cudnn.get_compute_capability() == 9
        assert_close(cudnn.attend_padded(q, q, q, lengths, causal=False), 3 * q)
    assert cudnn.get_compute_capability() == 0


@pytest.mark.parametrize(
    ("layer", "flax_layer", "upscale", "activation"),
    [
        (Norm(4, swish=True), nn.GroupNorm(4, epsilon=1e-6), 1, nn.swish),
        (Upsample(6, "float32"), nn.Conv(6, (3, 3)), 2, lambda y: y),
        (Conv(6, "float32", 4, 2), nn.Conv(6, (4, 4), 2), 1, lambda y: y),
    ],
)
def test_layer_and_its_gradients_match_flax(layer, flax_layer, upscale, activation, fake_gpu):
    def apply_reference(variables, x):
        return activation(flax_layer.apply(variables, x.repeat(upscale, 1).repeat(upscale, 2)))

    rng = np.random.default_rng(0)
    x = 1 + rng.standard_normal((2, 3, 5, 8), np.float32)
    shapes = jax.eval_shape(flax_layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32), shapes)
    cotangent = rng.standard_normal(jax.eval_shape(apply_reference, variables, x).shape, np.float32)
    assert_close(
        compute_value_and_vjp(layer.apply, cotangent, variables, x),
        compute_value_and_vjp(apply_reference, cotangent, variables, x),
    )


def test_winograd_convolution_matches_flax():
    conv, rng = Conv(128, "float32"), np.random.default_rng(0)
    x = rng.standard_normal((2, 36, 33, 128), np.float32)
    kernel = rng.standard_normal((3, 3, 128, 128), np.float32) / 32
    variables = {"params": {"kernel": kernel, "bias": x[0, 0, 0]}}
    assert str(jax.make_jaxpr(conv.apply)(variables, x)).count("conv_general_dilated") == 6
    assert_close(*(jax.jit(layer.apply)(variables, x) for layer in (conv, nn.Conv(128, (3, 3)))))


def test_gelu_and_its_gradient_match_flax(fake_gpu):
    x = np.linspace(-6, 6, 101, dtype=np.float32)
    assert_close(*(compute_value_and_vjp(function, np.cos(x), x) for function in (gelu, nn.gelu)))


def test_bias_gradient_is_summed_in_float32(fake_gpu):
    conv, x = Conv(1, "bfloat16", 1), np.zeros((1, 7, 143, 1), np.float32)
    variables = {"params": {"kernel": np.ones((1,) * 4, np.float32), "bias": np.float32([0])}}
    gradient = jax.grad(lambda w: conv.apply(w, x).astype("float32").sum())(variables)
    assert gradient["params"]["bias"] == 1001  # bfloat16 cannot represent this


def test_dropout_is_unbiased_and_independent_along_every_axis():
    @jax.jit
    def apply_four_layers(x):
        seeds = make_token_seeds(make_row_seeds(jax.random.key(0), 16), 64).ravel()
        return [apply_dropout(x, fold_in_seeds(seeds, index), 0.1) for index in range(4)]

    outputs = np.stack(apply_four_layers(np.ones((16 * 64, 256), np.float32)))
    assert outputs.mean() == pytest.approx(1, abs=2e-3)
    is_dropped = (outputs == 0).reshape(4, 16, 64, 256)
    assert is_dropped.mean() == pytest.approx(0.1, abs=1e-3)
    for axis in range(4):
        assert (is_dropped & np.roll(is_dropped, 1, axis)).mean() == pytest.approx(0.01, abs=5e-4)
