"""Dropout whose mask is a hash of (row seed, position, layer, feature index).

The hash fuses into the surrounding arithmetic, so no random bits are stored. A row's mask does not
depend on how its batch is split or packed.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

Seeds = UInt32[Array, " rows"]

WEYL_INCREMENT = np.uint32(0x9E3779B9)  # 2**32 divided by the golden ratio


def make_row_seeds(key: PRNGKeyArray, row_count: int) -> Seeds:
    return jax.random.bits(key, (row_count,), jnp.uint32)


def _hash_counter(seed: Array, counter: Array) -> Array:
    """Applies MurmurHash3's finalizer to a Weyl sequence."""
    x = seed + WEYL_INCREMENT * counter
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def make_token_seeds(seeds: Seeds, row_length: int) -> UInt32[Array, "rows row_length"]:
    return _hash_counter(seeds[:, None], jnp.arange(row_length, dtype=jnp.uint32))


def fold_in_seeds(seeds: Seeds | None, index: int) -> Seeds | None:
    """Derives independent seeds for each `index`, like `jax.random.fold_in`."""
    return None if seeds is None else _hash_counter(seeds, jnp.uint32(index))


def apply_dropout(x: Float[Array, "tokens d"], seeds: Seeds | None, rate: float) -> Array:
    """Applies dropout with one seed per token. `seeds=None` disables it."""
    if seeds is None or not rate:
        return x
    bits = _hash_counter(seeds[:, None], jnp.arange(x.shape[1], dtype=jnp.uint32))
    scale = np.float32(1 / (1 - rate) if rate < 1 else 0)
    return jnp.where(bits >= np.uint32(rate * (2**32 - 1)), x * scale, 0).astype(x.dtype)
