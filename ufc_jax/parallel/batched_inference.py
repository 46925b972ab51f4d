"""Applies a jitted function to any number of examples, in batches on this host's devices."""

import collections
import math
import operator
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from ufc_jax.errors import UserError, convert_memory_errors
from ufc_jax.parallel.mesh import BATCH_SHARDED, REPLICATED, get_local_mesh

ACCELERATOR_BATCH_FACTOR = 8  # an accelerator needs larger batches than a CPU for full utilization
MAX_PENDING_BATCHES = 2  # dispatched while the host waits for an earlier result


def replicate_on_local_devices(tree: PyTree) -> PyTree:
    return jax.device_put(tree, NamedSharding(get_local_mesh(), REPLICATED))


def make_example_keys(seed: int, count: int) -> np.ndarray:
    """Returns raw PRNG keys that depend on `seed` and the example's index, not on batching.

    Any two 32-bit words are a valid threefry key.
    """
    return np.stack([np.full(count, seed), np.arange(count)], axis=1).astype(np.uint32)


def get_device_batch_size(cpu_batch_limit: int, platform: str) -> int:
    """Scales `cpu_batch_limit` for `platform`, and rounds it down to a power of two."""
    limit = cpu_batch_limit * (1 if platform == "cpu" else ACCELERATOR_BATCH_FACTOR)
    return 1 << max(limit, 1).bit_length() - 1


def get_host_batch_size(cpu_batch_limit: int) -> int:
    """Returns the largest batch size, summed over this host's devices."""
    return get_local_mesh().size * get_device_batch_size(cpu_batch_limit, jax.default_backend())


def iterate_batched(
    batch_fn: Callable[[PyTree], PyTree], inputs: PyTree, cpu_batch_limit: int
) -> Iterator[PyTree]:
    """Yields `batch_fn`'s result for each batch of `inputs`, as NumPy arrays without padding.

    Each device's batch is padded to a power of two, so that few shapes are compiled.
    """
    mesh, example_count = get_local_mesh(), len(jax.tree.leaves(inputs)[0])
    if not example_count:
        raise UserError("The batch is empty.")
    padded_count = mesh.size << (math.ceil(example_count / mesh.size) - 1).bit_length()
    batch_size = min(padded_count, get_host_batch_size(cpu_batch_limit))
    pending = collections.deque[tuple[PyTree, slice]]()
    remedy = "Close other programs that use it, or use smaller images."
    with convert_memory_errors("The device ran out of memory.", remedy):
        for start in range(0, example_count, batch_size):
            indices = np.minimum(np.arange(start, start + batch_size), example_count - 1)
            batch = jax.tree.map(operator.itemgetter(indices), inputs)
            with jax.set_mesh(mesh):
                outputs = batch_fn(jax.device_put(batch, NamedSharding(mesh, BATCH_SHARDED)))
            pending.append((outputs, slice(example_count - start)))
            while len(pending) > (MAX_PENDING_BATCHES if start + batch_size < example_count else 0):
                outputs, unpadded = pending.popleft()
                yield jax.tree.map(operator.itemgetter(unpadded), jax.device_get(outputs))


def concatenate_batches(batches: Iterable[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def apply_batched(
    batch_fn: Callable[[PyTree], PyTree], inputs: PyTree, cpu_batch_limit: int
) -> PyTree:
    """Returns the concatenated results of `iterate_batched`."""
    return concatenate_batches(iterate_batched(batch_fn, inputs, cpu_batch_limit))
