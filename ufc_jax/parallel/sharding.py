"""Shards arrays over the training mesh, from the host and inside a jitted step."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from ufc_jax.parallel.mesh import BATCH_SHARDED, REPLICATED

AnyArray = Any  # a NumPy array on the host, or a JAX array on the devices


def get_state_shardings(state: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """Shards each array of rank 2 or more over `fsdp`, along its longest divisible axis."""

    def get_sharding(array: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, size in enumerate(array.shape) if size % mesh.shape["fsdp"] == 0]
        if array.ndim < 2 or not axes:
            return NamedSharding(mesh, REPLICATED)
        longest_axis = max(axes, key=lambda axis: array.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * longest_axis, "fsdp"))

    return jax.tree.map(get_sharding, state)


def make_abstract_arrays(tree: PyTree, shardings: PyTree) -> PyTree:
    """Returns `jax.ShapeDtypeStruct`s for tracing. `shardings` is a prefix tree of `tree`."""

    def make_abstract_array(sharding: NamedSharding, x: AnyArray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding)

    return jax.tree.map(make_abstract_array, jax.tree.broadcast(shardings, tree), tree)


def constrain_batch_sharding(batch: PyTree) -> PyTree:
    """Inside a step, shards arrays that the step has created along their batch axis."""
    return jax.lax.with_sharding_constraint(batch, BATCH_SHARDED)


def constrain_state_sharding(params: PyTree) -> PyTree:
    """Inside a step, shards parameters or gradients like the train state."""
    shardings = get_state_shardings(params, jax.sharding.get_abstract_mesh())
    return jax.lax.with_sharding_constraint(params, shardings)


def all_gather_params(params: PyTree) -> PyTree:
    """Inside a step, all-gathers `params`. Otherwise XLA gathers the far larger activations."""
    return jax.lax.with_sharding_constraint(params, REPLICATED)


def map_over_devices(
    shard_fn: Callable[[PyTree, PyTree], PyTree],
) -> Callable[[PyTree, PyTree], PyTree]:
    """Runs `shard_fn(params, batch)` on each device, with replicated params and its batch shard."""
    in_specs = REPLICATED, BATCH_SHARDED
    return jax.shard_map(shard_fn, in_specs=in_specs, out_specs=BATCH_SHARDED, check_vma=False)


def make_global_batch(
    mesh: Mesh, batch_size: int, read_examples: Callable[[np.ndarray], PyTree]
) -> PyTree:
    """Returns a sharded batch. Each host calls `read_examples` once, with its own indices."""
    sharding = NamedSharding(mesh, BATCH_SHARDED)
    device_slices = sharding.addressable_devices_indices_map((batch_size,))
    local_indices = np.concatenate([np.arange(batch_size)[x] for x in device_slices.values()])

    def make_global_array(local_array: np.ndarray) -> jax.Array:
        shards = jax.device_put(np.split(local_array, len(device_slices)), list(device_slices))
        shape = batch_size, *local_array.shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return jax.tree.map(make_global_array, read_examples(local_indices))


def shard_arrays(tree: PyTree, shardings: PyTree) -> PyTree:
    """Shards arrays of which every host holds a complete copy."""

    def shard_array(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.tree.map(shard_array, tree, shardings)


def replicate_arrays(tree: PyTree, mesh: Mesh) -> PyTree:
    return shard_arrays(tree, jax.tree.map(lambda _: NamedSharding(mesh, REPLICATED), tree))


def _identity_fn(tree: PyTree) -> PyTree:  # not a lambda, so that jit's cache finds it again
    return tree


def gather_to_host(tree: PyTree, mesh: Mesh) -> PyTree:
    """Returns a complete NumPy copy of `tree` on every host."""
    all_gather = jax.jit(_identity_fn, out_shardings=NamedSharding(mesh, REPLICATED))
    return jax.device_get(all_gather(tree))
