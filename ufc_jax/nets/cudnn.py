"""cuDNN's fused attention, on padded rows and on packed ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# `jax.nn.dot_product_attention` does not forward the offsets of packed rows.
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention
from jaxtyping import Array, Bool, Float, Int

from ufc_jax.nets.cost_scale import scale_flops
from ufc_jax.nets.packing import TokenLayout

Heads = Float[Array, "b n h d"]


class CompileTarget(NamedTuple):
    """A GPU that a program is compiled for ahead of time, in place of the local device.

    Attributes:
        compute_capability: Selects the attention kernel.
        attention_stub: Called as `attention_stub(q, k, v)` instead of cuDNN, which needs a driver.
    """

    compute_capability: float
    attention_stub: Callable[[Heads, Heads, Heads], Heads]


# Used as `with compile_target(CompileTarget(...))`. It is thread-local, and keys the jit cache.
compile_target = jax.make_user_context(None)


def get_compute_capability() -> float:
    """Returns the value for `compile_target` or the local device; 0 if that is not NVIDIA's."""
    if target := compile_target.value:
        return target.compute_capability
    capability = getattr(jax.local_devices()[0], "compute_capability", "0")
    return float(capability) if capability[0].isdigit() else 0


def _call_kernel(
    q: Heads, k: Heads, v: Heads, lengths: tuple[Array, Array], offsets: Array | None, causal: bool
) -> Heads:
    """Calls cuDNN. `lengths` is (query lengths, key lengths); `offsets` is for packed rows."""
    if target := compile_target.value:
        return target.attention_stub(q, k, v)
    mask_type = MaskType.PADDING_CAUSAL if causal else MaskType.PADDING
    return dot_product_attention(
        q,
        k,
        v,
        None,
        None,
        *lengths,
        offsets,
        offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=mask_type,
    )


@jax.custom_vjp
def _mask_gradient(x: Array, mask: Bool[Array, "..."]) -> Array:
    return x


_mask_gradient.defvjp(lambda x, mask: (x, mask), lambda mask, g: (jnp.where(mask, g, 0), None))


def attend_padded(q: Heads, k: Heads, v: Heads, lengths: Array, causal: bool) -> Heads:
    # cuDNN may leave the gradients beyond a row's length unwritten.
    is_token = (jnp.arange(k.shape[1]) < lengths[:, None])[..., None, None]
    k, v = _mask_gradient(k, is_token), _mask_gradient(v, is_token)
    return _call_kernel(q, k, v, (jnp.full_like(lengths, q.shape[1]), lengths), None, causal)


def get_block_length(row_length: int) -> int:
    """Returns the length that the capacity in `attend_packed` must be a multiple of."""
    return row_length + -row_length % 64


def _make_segment_tables(
    lengths: Int[Array, " rows"], block_count: int, block_length: int, min_length: int
) -> tuple[Int[Array, "blocks segments"], Int[Array, "blocks segments+1"]]:
    """Returns the length and offset of each segment that starts in a block, or -1 for none.

    The unused capacity becomes segments too, since cuDNN writes nothing outside of them.
    """
    capacity, segment_count = block_count * block_length, math.ceil(block_length / min_length)
    lengths = jnp.pad(lengths, (0, block_count))
    lengths = jnp.where(lengths > 0, lengths, block_length)
    starts = jnp.cumsum(lengths) - lengths
    lengths = jnp.minimum(lengths, capacity - starts)
    block_starts = block_length * jnp.arange(block_count)[:, None]
    first_segments = jnp.sum(starts < block_starts, axis=1, keepdims=True)
    # JAX would interpret a table with a single column as that of padded rows.
    segments = first_segments + jnp.arange(max(segment_count, 2))
    offsets = starts.at[segments].get(mode="fill", fill_value=capacity) - block_starts
    is_in_block = offsets < block_length
    offsets = jnp.pad(jnp.where(is_in_block, offsets, -1), ((0, 0), (0, 1)), constant_values=-1)
    return jnp.where(is_in_block, lengths[segments], -1), offsets


def attend_packed(q: Array, k: Array, v: Array, layout: TokenLayout, causal: bool) -> Array:
    """Computes attention within each row of packed tokens [capacity, heads, width], on Hopper.

    JAX takes the tokens as equal blocks, but cuDNN reads each segment by its offset in the entire
    array. So a row may continue into the next block, and no block needs padding.
    """
    assert layout.packing
    block_length, min_length = get_block_length(layout.row_length), layout.packing.min_length
    shape, block_count = q.shape, len(q) // block_length
    q, k, v = (x.reshape(block_count, block_length, *shape[1:]) for x in (q, k, v))
    lengths, offsets = _make_segment_tables(layout.lengths, block_count, block_length, min_length)
    with scale_flops(max(shape[0] / len(layout.lengths), min_length) / block_length):
        return _call_kernel(q, k, v, (lengths, lengths), offsets, causal).reshape(shape)
