"""A fake of cuDNN's attention, which reads the segment tables in the form that JAX passes them."""

import jax
import jax.numpy as jnp
from jax._src.cudnn.fused_attention_stablehlo import MaskType, _fix_seqlen_offsets


def dot_product_attention(q, k, v, bias, mask, *tables, scale, mask_type):
    """The result is NaN for a token that is in no segment, which cuDNN would leave unwritten."""
    options = {"scale": scale, "is_causal": mask_type == MaskType.PADDING_CAUSAL}
    q_lengths, kv_lengths, offsets, _ = tables
    if offsets is None:
        options |= {"query_seq_lengths": q_lengths, "key_value_seq_lengths": kv_lengths}
        return jax.nn.dot_product_attention(q, k, v, **options)
    lengths, _, offsets, _ = (x.ravel() for x in _fix_seqlen_offsets(*tables, q, k))
    starts = offsets[: len(lengths)] // (q.shape[2] * q.shape[3])
    positions = jnp.arange(q.shape[0] * q.shape[1])[:, None] - starts
    in_segment = jnp.float32((positions >= 0) & (positions < jnp.minimum(lengths, q.shape[1])))
    tokens = (x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v))
    attended = jax.nn.dot_product_attention(*tokens, mask=in_segment @ in_segment.T > 0, **options)
    return jnp.where(in_segment.any(1)[:, None, None], attended, jnp.nan).reshape(q.shape)
