"""Checksums of array values, which do not depend on how the arrays are sharded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ufc_jax.storage.files import compute_fingerprint


def _hash_elements(array: Any) -> Any:
    """Maps elements to uint32 words, so that changing any one element changes their sum."""
    words = array.view(f"u{array.dtype.itemsize}").astype("u4")
    odd_multipliers = array.__array_namespace__().arange(1, 2 * array.size, 2, dtype="u4")
    return (words ^ words >> 16) * odd_multipliers.reshape(array.shape)


@jax.jit
def _sum_and_check_finite(array: Array) -> tuple[Array, Array]:
    """Reduces both in one pass, which on a CPU takes a quarter of the time of two."""
    operands = _hash_elements(array), jnp.isfinite(array).astype("u4")
    initial_values = np.uint32(0), np.uint32(1)
    return jax.lax.reduce(
        operands, initial_values, lambda a, b: (a[0] + b[0], a[1] & b[1]), range(array.ndim)
    )


def _flatten_with_names(tree: PyTree) -> list[tuple[str, Any]]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/"), array)
        for path, array in jax.tree.leaves_with_path(tree)
    ]


def compute_checksum(tree: PyTree) -> str:
    """Returns the checksum of a tree of NumPy arrays."""
    return compute_fingerprint(
        {
            name: int(_hash_elements(np.atleast_1d(array)).sum(dtype="u4"))
            for name, array in _flatten_with_names(tree)
        }
    )


def compute_checksum_if_finite(tree: PyTree) -> str | None:
    """Returns the same checksum for device arrays, or None if a value is not finite."""
    # One array at a time: on CPUs, the collectives of concurrent programs can deadlock.
    results = {
        name: [*map(int, _sum_and_check_finite(array))] for name, array in _flatten_with_names(tree)
    }
    checksum = compute_fingerprint({name: total for name, (total, _) in results.items()})
    return checksum if all(is_finite for _, is_finite in results.values()) else None
