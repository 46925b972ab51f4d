"""Compares this device's fused kernels with plain arithmetic, in the forward and backward pass.

A CPU uses none, so there a TPU's attention runs in Pallas's interpreter.
"""

import itertools
import json
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ufc_jax.nets import attention
from ufc_jax.nets.convolution import Norm, Upsample
from ufc_jax.nets.packing import Packing, TokenLayout
from ufc_jax.parallel.mesh import REPLICATED, make_mesh

# `m2c`'s shortest and longest rows. When packed, they cross blocks and leave capacity unused.
LENGTH, LENGTHS = 504, np.int32([351, 504, 260, 256, 289, 260])
PACKING = Packing(capacity=5 * 512, min_length=256)

rng = np.random.default_rng(0)


def run_on_device(function: Callable[[], PyTree]) -> PyTree:
    """Under `jax.shard_map`, which the fused kernels need."""
    run = jax.shard_map(
        function, mesh=make_mesh(0), in_specs=(), out_specs=REPLICATED, check_vma=False
    )
    return jax.device_get(jax.jit(run)())


def compute_relative_error(actual: Array, expected: Array) -> float:
    return float(np.abs(np.float32(actual) - expected).max() / np.abs(expected).max())


def compute_max_error(fused: Callable, plain: Callable, *inputs: PyTree) -> float:
    """Returns the largest relative error of `fused` in bfloat16, over its output and gradients."""
    cotangent = jnp.bfloat16(rng.standard_normal(jax.eval_shape(plain, *inputs).shape))

    def compute_outputs(function: Callable, dtype: str) -> list[Array]:
        cast_inputs = jax.tree.map(
            lambda x: x.astype(dtype) if x.dtype == cotangent.dtype else x, inputs
        )
        result, backward = jax.vjp(function, *cast_inputs)
        return jax.tree.leaves((result, backward(cotangent.astype(result.dtype))))

    def run_both() -> tuple[list[Array], list[Array]]:
        with jax.default_matmul_precision("highest"):
            expected = compute_outputs(plain, "float32")
        return compute_outputs(fused, "bfloat16"), expected

    return float(np.max(jax.tree.map(compute_relative_error, *run_on_device(run_both))))


def compute_attention_errors() -> dict[str, float]:
    """Compares with plain attention on each row alone, so that a wrong offset shows too."""
    is_token = (np.arange(LENGTH) < LENGTHS[:, None])[..., None, None]
    kernel_names = []

    def attend_fused(q: Array, k: Array, v: Array, causal: bool, packed: bool) -> Array:
        if jax.default_backend() == "cpu" and not packed:
            kernel_names.append("splash, interpreted")
            return is_token * attention.attend_splash(q, k, v, LENGTHS, causal, interpret=True)
        kernel_names.append(attention.select_kernel(q))
        layout = TokenLayout.create(jnp.asarray(LENGTHS), LENGTH, PACKING if packed else None)
        tokens = (layout.flatten(x) for x in (q, k, v))
        attended = attention.attend_within_rows(*tokens, layout, causal, "bfloat16")
        return is_token * layout.unflatten(attended)

    def attend_plain(q: Array, k: Array, v: Array, causal: bool) -> Array:
        return is_token * attention.attend_plain(q, k, v, LENGTHS, causal)

    qkv, errors = jnp.bfloat16(rng.standard_normal((3, len(LENGTHS), LENGTH, 2, 64))), {}
    for packed, causal in itertools.product((False, True), repeat=2):
        fused = partial(attend_fused, causal=causal, packed=packed)
        worst = compute_max_error(fused, partial(attend_plain, causal=causal), *qkv)
        name = f"{'packed' if packed else 'padded'}{', causal' * causal}"
        errors[f"Attention, {name} ({kernel_names[-1]})"] = worst
    return errors


def compute_cached_attention_error() -> float:
    """Checks only the forward pass, as sampling uses no other."""
    q, k, v = jnp.bfloat16(rng.standard_normal((3, len(LENGTHS), LENGTH, 2, 64)))
    expected = attention.attend_plain(*map(jnp.float32, (q, k, v)), LENGTHS, causal=False)[:, 0]
    actual = run_on_device(lambda: attention.attend_to_cache(q[:, 0], k, v, jnp.asarray(LENGTHS)))
    return compute_relative_error(actual, expected)


def compute_layer_error(fused: nn.Module, plain: Callable) -> float:
    x = jnp.bfloat16(rng.standard_normal((2, 16, 24, 64)))
    abstract_weights = jax.eval_shape(fused.init, jax.random.key(0), x)
    weights = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32), abstract_weights)
    return compute_max_error(fused.apply, plain, weights, x)


def compute_all_errors() -> dict[str, float]:
    conv, norm = nn.Conv(32, (3, 3)), nn.GroupNorm(32, epsilon=1e-6)
    return compute_attention_errors() | {
        "Attention to a cache": compute_cached_attention_error(),
        "Upsampling": compute_layer_error(
            Upsample(32, "bfloat16"), lambda w, x: conv.apply(w, x.repeat(2, 1).repeat(2, 2))
        ),
        "Group norm with swish": compute_layer_error(
            Norm(swish=True), lambda w, x: nn.swish(norm.apply(w, x))
        ),
    }


if __name__ == "__main__":
    print(json.dumps(compute_all_errors()))
