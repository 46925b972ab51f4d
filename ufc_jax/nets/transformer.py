"""A pre-norm transformer with sequence packing, rematerialization and a key-value cache."""

import dataclasses
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ufc_jax.nets.attention import Heads, Lengths, attend_to_cache, attend_within_rows
from ufc_jax.nets.dropout import Seeds, apply_dropout, fold_in_seeds, make_token_seeds
from ufc_jax.nets.layers import Dense, gelu, get_activation_dtype
from ufc_jax.nets.packing import Packing, TokenLayout

Tokens = Float[Array, "b n d"]
# All rows, concatenated. With three axes, XLA changes the layout around every matmul.
FlatTokens = Float[Array, "tokens d"]
KeysAndValues = tuple[Heads, Heads]
KeyValueCache = list[KeysAndValues]  # one entry per layer


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    layers: int
    width: int
    heads: int
    dropout: float


class TransformerBlock(nn.Module):
    config: TransformerConfig
    dtype: str
    causal: bool

    def setup(self) -> None:
        # These attribute names are checkpoint keys. `mix` is the attention's output projection.
        width, gain = self.config.width, (2 * self.config.layers) ** -0.5
        norm_dtype = get_activation_dtype(self.dtype)
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(dtype=norm_dtype) for _ in range(2))
        self.qkv, self.mix = Dense(3 * width, self.dtype), Dense(width, self.dtype, gain)
        self.up, self.down = Dense(4 * width, self.dtype), Dense(width, self.dtype, gain)

    def _project_heads(self, x: FlatTokens) -> list[Float[Array, "tokens heads width"]]:
        qkv = jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        return [y.reshape(len(x), self.config.heads, -1) for y in qkv]

    def _add_residuals(self, x: FlatTokens, attended: Array, seeds: Seeds | None) -> FlatTokens:
        """Adds the attention's output to `x`, and then the MLP's."""
        dropout = partial(apply_dropout, rate=self.config.dropout)
        x += dropout(self.mix(attended.reshape(x.shape)), fold_in_seeds(seeds, 0))
        return x + dropout(self.down(gelu(self.up(self.mlp_norm(x)))), fold_in_seeds(seeds, 1))

    def __call__(
        self, x: FlatTokens, layout: TokenLayout, seeds: Seeds | None
    ) -> tuple[FlatTokens, KeysAndValues]:
        q, k, v = self._project_heads(x)
        attended = attend_within_rows(q, k, v, layout, self.causal, self.dtype)
        return self._add_residuals(x, attended, seeds), (k, v)

    def append_token(
        self, x: FlatTokens, cached: KeysAndValues, lengths: Lengths
    ) -> tuple[FlatTokens, KeysAndValues]:
        q, k, v = self._project_heads(x)
        index = jnp.arange(len(x)), lengths
        k, v = jax.tree.map(lambda old, new: old.at[index].set(new), cached, (k, v))
        return self._add_residuals(x, attend_to_cache(q, k, v, lengths + 1), None), (k, v)


def _apply_with_remat(
    block: TransformerBlock, x: FlatTokens, layout: TokenLayout, seeds: Seeds | None
) -> Any:
    # The barrier makes XLA compute the parameters' gradients together with x's. It would otherwise
    # defer them until they are communicated, and keep all their inputs in memory.
    variables, x = jax.lax.optimization_barrier((block.variables, x))
    return jax.checkpoint(block.clone(parent=None).apply)(variables, x, layout, seeds)


class Transformer(nn.Module):
    """A stack of transformer blocks and a final layer norm.

    Attributes:
        config: The layer count, width, head count and dropout rate.
        dtype: The precision of matmuls, and on an accelerator also of activations.
        remat: Whether the backward pass recomputes each block's activations.
        causal: Whether a token attends only to itself and earlier tokens.
        packing: If set, the rows are packed so that no layer computes on their padding.
    """

    config: TransformerConfig
    dtype: str
    remat: bool = False
    causal: bool = False
    packing: Packing | None = None

    def setup(self) -> None:
        self.block = [
            TransformerBlock(self.config, self.dtype, self.causal)
            for _ in range(self.config.layers)
        ]
        self.norm = nn.LayerNorm(dtype=jnp.float32)

    def __call__(self, x: Tokens, lengths: Lengths, seeds: Seeds | None = None) -> Tokens:
        """Transforms padded rows. `seeds`, with one seed per row, enables dropout."""
        layout = TokenLayout.create(lengths, x.shape[1], self.packing)
        tokens = layout.flatten(x.astype(get_activation_dtype(self.dtype)))
        if seeds is not None:
            seeds = layout.flatten(make_token_seeds(seeds, x.shape[1]))
        use_remat = self.remat and not self.is_initializing()
        for index, block in enumerate(self.block):
            apply_block = partial(_apply_with_remat, block) if use_remat else block
            tokens, _ = apply_block(tokens, layout, fold_in_seeds(seeds, index))
        return layout.unflatten(self.norm(tokens))

    def fill_cache(self, x: Tokens, lengths: Lengths, cache_length: int) -> KeyValueCache:
        """Returns the keys and values of `x`, padded to `cache_length` tokens."""
        layout, cache = TokenLayout.create(lengths, x.shape[1]), []
        tokens = layout.flatten(x.astype(get_activation_dtype(self.dtype)))
        padding = (0, 0), (0, cache_length - x.shape[1]), (0, 0), (0, 0)
        for block in self.block:
            tokens, cached = block(tokens, layout, None)
            cache.append(jax.tree.map(lambda y: jnp.pad(layout.unflatten(y), padding), cached))
        return cache

    def append_token(
        self, x: FlatTokens, cache: KeyValueCache, lengths: Lengths
    ) -> tuple[FlatTokens, KeyValueCache]:
        """Processes one more token for each row, after the `lengths` tokens in `cache`."""
        x, cache = x.astype(get_activation_dtype(self.dtype)), [*cache]
        for index, block in enumerate(self.block):
            x, cache[index] = block.append_token(x, cache[index], lengths)
        return self.norm(x), cache
