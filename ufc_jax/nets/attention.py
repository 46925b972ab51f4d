"""Attention: an unfused implementation, and the selection of a fused kernel for the device."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ufc_jax.nets import cudnn
from ufc_jax.nets.cudnn import Heads
from ufc_jax.nets.layers import get_platform, matmul, to_row_major
from ufc_jax.nets.packing import TokenLayout

Lengths = Int[Array, " b"]  # the token count of each row, excluding trailing padding

AMPERE, HOPPER = 8, 9  # compute capabilities
SPLASH_BLOCK_SIZES = (512, 384, 256, 128)


def compute_attention(
    q: Float[Array, "b h n d"],
    k: Float[Array, "b h keys d"],
    v: Float[Array, "b h keys d"],
    dtype: str,
    mask: Bool[Array, "b #h #n keys"] | bool = True,
) -> Float[Array, "b h n d"]:
    """Computes scaled dot-product attention over the keys where `mask` is true."""
    scaled_q = q.astype(jnp.float32) * q.shape[-1] ** -0.5
    scores = matmul(to_row_major(scaled_q), to_row_major(k.mT), dtype) + jnp.where(mask, 0, -1e30)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    # Normalizing after the matmul saves a pass over the weights.
    output = matmul(weights, to_row_major(v), dtype) / weights.sum(-1, keepdims=True)
    return output.astype(q.dtype)


def attend_plain(
    q: Heads, k: Heads, v: Heads, lengths: Lengths, causal: bool, dtype: str = "float32"
) -> Heads:
    positions = jnp.arange(k.shape[1])
    mask = positions < lengths[:, None, None, None]
    mask &= positions <= positions[:, None] if causal else True
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return compute_attention(q, k, v, dtype, mask).swapaxes(1, 2)


def attend_splash(
    q: Heads, k: Heads, v: Heads, lengths: Lengths, causal: bool, interpret: bool = False
) -> Heads:
    """Runs the TPU's splash attention kernel, on rows padded to a multiple of its block size."""
    from jax.experimental.pallas.ops.tpu import splash_attention as tpu  # slow to import

    _, length, head_count, head_width = q.shape
    padded_length = length + -length % SPLASH_BLOCK_SIZES[-1]
    block_size = next(size for size in SPLASH_BLOCK_SIZES if padded_length % size == 0)
    mask = (tpu.CausalMask if causal else tpu.FullMask)((padded_length, padded_length))
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv"), block_size)
    kernel = tpu.make_splash_mha_single_device(
        tpu.MultiHeadMask([mask] * head_count),
        block_sizes=tpu.BlockSizes(**sizes, use_fused_bwd_kernel=True),  # type: ignore[arg-type]
        interpret=interpret,
    )
    is_padding = (jnp.arange(padded_length) >= lengths[:, None]).astype(jnp.int32)
    segments = tpu.SegmentIds(q=jnp.zeros_like(is_padding), kv=is_padding)
    padding = (0, 0), (0, 0), (0, padded_length - length), (0, 0)
    q, k, v = (jnp.pad(x.swapaxes(1, 2), padding) for x in (q * head_width**-0.5, k, v))
    return jax.vmap(kernel)(q, k, v, segments)[:, :, :length].swapaxes(1, 2)


def select_kernel(q: Array) -> str:
    """Returns "cudnn", "splash" or "plain".

    A fused kernel cannot be partitioned over devices, so it is used only under `jax.shard_map`.
    """
    head_width = q.shape[-1]
    if jax.sharding.get_abstract_mesh().manual_axes and q.dtype == jnp.bfloat16:
        if get_platform() == "gpu" and head_width % 8 == 0 and head_width <= 128:
            return "cudnn" if cudnn.get_compute_capability() >= AMPERE else "plain"
        if get_platform() == "tpu" and head_width % 64 == 0:
            return "splash"
    return "plain"


def round_capacity(token_count: float, row_length: int) -> int:
    """Rounds `token_count` up to a `Packing.capacity` that this platform's kernels support."""
    multiple = 8 if get_platform() == "cpu" else cudnn.get_block_length(row_length)
    return multiple * math.ceil(token_count / multiple)


def attend_within_rows(
    q: Array, k: Array, v: Array, layout: TokenLayout, causal: bool, dtype: str
) -> Float[Array, "tokens h d"]:
    """Computes self-attention on [tokens, heads, width], separately for each row of `layout`."""
    kernel = select_kernel(q)
    if kernel == "cudnn" and layout.packing and cudnn.get_compute_capability() >= HOPPER:
        return cudnn.attend_packed(q, k, v, layout, causal)
    q, k, v = map(layout.unflatten, (q, k, v))
    lengths = jnp.maximum(layout.lengths, 1)  # a softmax over no keys is NaN
    if kernel == "plain":
        return layout.flatten(attend_plain(q, k, v, lengths, causal, dtype))
    attend = cudnn.attend_padded if kernel == "cudnn" else attend_splash
    return layout.flatten(attend(q, k, v, lengths, causal))


def attend_to_cache(q: Array, k: Heads, v: Heads, lengths: Lengths) -> Float[Array, "b h d"]:
    """Attends from one query per row, [batch, heads, width], to the row's first `lengths` keys."""
    if select_kernel(q) == "cudnn":  # it reads no key beyond a row's length
        return cudnn.attend_padded(q[:, None], k, v, lengths, causal=False)[:, 0]
    # This is elementwise, since a matmul would transpose the entire cache for every token.
    scores = jnp.sum(jnp.float32(q[:, None]) * k, axis=-1) * q.shape[-1] ** -0.5
    is_filled = (jnp.arange(k.shape[1]) < lengths[:, None])[..., None]
    weights = jax.nn.softmax(scores, axis=1, where=is_filled)
    return jnp.sum(weights[..., None] * v, axis=1).astype(q.dtype)
