"""Gradient accumulation over microbatches with a fixed number of examples or of tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, Float, Int, PyTree

from ufc_jax.nets.cost_scale import set_expected_trip_count
from ufc_jax.nets.layers import get_platform
from ufc_jax.parallel.sharding import constrain_state_sharding, map_over_devices


def accumulate_gradients(
    grad_fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    params: PyTree,
    batch: PyTree,
    microbatch_count: int,
) -> tuple[PyTree, PyTree]:
    """Runs `grad_fn(params, microbatch)` on equal microbatches of each device's shard, in sequence.

    `grad_fn` returns the means over its microbatch, such as gradients, and per-example outputs.

    Returns:
        The float32 means over `batch`, which are reduced across devices only once, and the
        concatenated per-example outputs.
    """

    def scan_microbatches(params: PyTree, shard: PyTree) -> tuple[PyTree, PyTree]:
        def add_microbatch(totals: PyTree, microbatch: PyTree) -> tuple[PyTree, PyTree]:
            means, outputs = jitted_fn(params, microbatch)
            totals = jax.tree.map(lambda a, b: a + jnp.float32(b) / microbatch_count, totals, means)
            return totals, outputs

        split = partial(rearrange, pattern="(m n) ... -> m n ...", m=microbatch_count)
        microbatches = jax.tree.map(split, shard)
        jitted_fn = jax.jit(grad_fn)  # so that it is traced once
        shapes, _ = jitted_fn.eval_shape(params, jax.tree.map(lambda x: x[0], microbatches))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), shapes)
        means, outputs = jax.lax.scan(add_microbatch, zeros, microbatches)
        return means, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), outputs)

    def accumulate_on_device(params: PyTree, shard: PyTree) -> tuple[PyTree, PyTree]:
        # A CPU's convolutions are much faster outside a scan.
        means, outputs = (grad_fn if microbatch_count == 1 else scan_microbatches)(params, shard)
        return jax.tree.map(lambda x: jnp.float32(x)[None], means), outputs

    means, outputs = map_over_devices(accumulate_on_device)(params, batch)
    return _average_over_devices(means), outputs


def _average_over_devices(stacked: PyTree) -> PyTree:
    """Runs outside `map_over_devices`, so that each device receives only its gradient shard."""
    return constrain_state_sharding(jax.tree.map(lambda x: (x / len(x)).sum(0), stacked))


class MicrobatchShape(NamedTuple):
    """The static shape of a device's microbatches.

    Attributes:
        row_count: The maximum number of sequences in a microbatch.
        capacities: A microbatch's maximum token count, followed by the maximum of any other
            quantity that needs a static buffer, such as the count of masked tokens.
        expected_microbatch_count: The number of microbatches that a step usually needs.
    """

    row_count: int
    capacities: Sequence[int]
    expected_microbatch_count: int

    def compute_padding_fraction(self, lengths: Int[Array, " b"]) -> Array:
        """Returns the fraction of a step's expected capacity that `lengths` leave unused."""
        device_count = max(jax.sharding.get_abstract_mesh().size, 1)
        return 1 - lengths.sum() / (
            device_count * self.expected_microbatch_count * self.capacities[0]
        )


def _has_convolution(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive is jax.lax.conv_general_dilated_p
        or any(map(_has_convolution, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def accumulate_packed_gradients(
    grad_fn: Callable[[PyTree, PyTree, Float[Array, " b"]], PyTree],
    params: PyTree,
    batch: PyTree,
    sizes: Int[Array, "b capacities"],
    shape: MicrobatchShape,
) -> PyTree:
    """Averages `grad_fn(params, microbatch, example_weights)` over `batch`, in float32.

    Each device fills a microbatch with its next examples until their `sizes` would exceed
    `shape.capacities`, and runs as many microbatches as it needs. Unusually long examples therefore
    cost time, but are never truncated. A single example must always fit. `sizes` has a column for
    each capacity: an example's token count, followed by its other quantities.

    `grad_fn` returns weighted means over a microbatch. `example_weights` have a mean of 1, and are
    0 for the examples that are deferred to the next microbatch.
    """
    jitted_fn = jax.jit(grad_fn)  # so that it is traced once

    def accumulate_on_device(params: PyTree, shard: tuple[PyTree, Array]) -> PyTree:
        _, sizes = shard

        def take_microbatch(start: Array) -> tuple[Array, tuple[PyTree, Array]]:
            indices = start + jnp.arange(shape.row_count)
            microbatch, next_sizes = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), shard)
            fits = jnp.all(next_sizes.cumsum(0) <= jnp.array(shape.capacities), axis=1)
            is_taken = fits & (indices < len(sizes))
            return is_taken.sum(), (microbatch, is_taken / is_taken.mean())

        def add_microbatch(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            start, totals = carry
            count, arguments = take_microbatch(start)
            means, fraction = jitted_fn(params, *arguments), count / len(sizes)
            return start + count, jax.tree.map(lambda a, b: a + fraction * b, totals, means)

        start = jnp.zeros((), int)
        traced = jitted_fn.trace(params, *take_microbatch(start)[1])
        carry = start, jax.tree.map(lambda x: jnp.zeros(x.shape), traced.out_info)
        trip_count = shape.expected_microbatch_count
        # Inside a loop, a CPU computes a convolution's gradient up to 50 times slower.
        if get_platform() == "cpu" and _has_convolution(traced.jaxpr.jaxpr):
            carry, trip_count = add_microbatch(carry), trip_count - 1
        with set_expected_trip_count(trip_count):
            _, means = jax.lax.while_loop(lambda x: x[0] < len(sizes), add_microbatch, carry)
        return jax.tree.map(lambda x: x[None], means)

    return _average_over_devices(map_over_devices(accumulate_on_device)(params, (batch, sizes)))
