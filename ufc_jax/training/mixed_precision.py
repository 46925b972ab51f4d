"""Mixed precision for sharded parameters."""

from jaxtyping import PyTree

from ufc_jax.nets.layers import cast_kernels, get_activation_dtype
from ufc_jax.parallel.sharding import constrain_state_sharding


def cast_sharded_kernels(params: PyTree, dtype: str) -> PyTree:
    """Inside a step, casts kernels before their all-gather, which then sends half the bytes."""
    return constrain_state_sharding(cast_kernels(params, get_activation_dtype(dtype)))
