"""Stores rows of different lengths back to back, so that no layer computes on their padding."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int


@dataclasses.dataclass(frozen=True)
class Packing:
    """The static shape of a packed batch.

    Attributes:
        capacity: The number of tokens in the packed array.
        min_length: A lower bound on the length of every row.
    """

    capacity: int
    min_length: int


@jax.custom_vjp
def _gather_rows(x: Array, indices: Array, inverse: Array) -> Array:
    """Returns `x[indices]`, or zeros where out of range. Its gradient gathers by `inverse`."""
    return x.at[indices].get(mode="fill", fill_value=0)


_gather_rows.defvjp(
    lambda x, indices, inverse: (_gather_rows(x, indices, inverse), (inverse, indices)),
    lambda reversed_indices, grad: (_gather_rows(grad, *reversed_indices), None, None),
)


class Selection(NamedTuple):
    """Compacts the selected entries of the first axis, in order, and expands them again."""

    sources: Int[Array, " capacity"]
    destinations: Int[Array, " n"]

    @classmethod
    def create(cls, is_selected: Bool[Array, " n"], capacity: int) -> Self:
        destinations = jnp.where(is_selected, jnp.cumsum(is_selected) - 1, capacity)
        size = len(is_selected)
        return cls(jnp.full(capacity, size).at[destinations].set(jnp.arange(size)), destinations)

    def compact(self, x: Array) -> Array:
        return _gather_rows(x, self.sources, self.destinations)

    def expand(self, x: Array) -> Array:
        return _gather_rows(x, self.destinations, self.sources)


class TokenLayout(struct.PyTreeNode):
    """Maps between padded rows [rows, row_length, ...] and a flat array of tokens.

    Without `packing`, the flat array includes the padding. With it, the first row that exceeds
    `packing.capacity` and all later rows are omitted: they have length 0, and unflatten as zeros.
    """

    lengths: Int[Array, " rows"]
    row_length: int = struct.field(pytree_node=False)
    packing: Packing | None = struct.field(pytree_node=False, default=None)
    selection: Selection | None = None

    @classmethod
    def create(cls, lengths: Array, row_length: int, packing: Packing | None = None) -> Self:
        if packing is None or packing.capacity >= len(lengths) * row_length:
            return cls(lengths, row_length)
        lengths = jnp.where(jnp.cumsum(lengths) <= packing.capacity, lengths, 0)
        is_token = jnp.ravel(jnp.arange(row_length) < lengths[:, None])
        return cls(lengths, row_length, packing, Selection.create(is_token, packing.capacity))

    def flatten(self, rows: Array) -> Array:
        tokens = rows.reshape(-1, *rows.shape[2:])
        return self.selection.compact(tokens) if self.selection else tokens

    def unflatten(self, tokens: Array) -> Array:
        tokens = self.selection.expand(tokens) if self.selection else tokens
        return tokens.reshape(-1, self.row_length, *tokens.shape[1:])
