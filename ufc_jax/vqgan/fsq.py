"""Finite scalar quantization (Mentzer et al., 2023): rounds each of a few latent dimensions.

The codebook is implicit, so there are no auxiliary losses and no dead codes to reinitialize.
"""

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ufc_jax.nets.layers import Dense
from ufc_jax.vqgan.quantiser import Quantised, Quantiser

MAX_LEVELS = 8  # per dimension


def choose_levels(codebook_size: int) -> tuple[int, ...]:
    """Returns the shortest, then most even, factorization: (8, 5, 5, 5) for 1,000; () if none."""
    for dimension_count in range(1, codebook_size.bit_length()):
        candidates = combinations_with_replacement(range(MAX_LEVELS, 1, -1), dimension_count)
        if matches := [levels for levels in candidates if math.prod(levels) == codebook_size]:
            return max(matches, key=min)
    return ()


class FiniteScalarQuantizer(Quantiser):
    """A code is a mixed-radix number, whose digits are the rounded dimensions."""

    def check(self) -> Iterator[str]:
        if not choose_levels(self.codes):
            yield (
                f"For FSQ, vqgan.network.codes must be a product of numbers from 2 to"
                f" {MAX_LEVELS}, such as 512 or 1000; not {self.codes}."
            )

    def setup(self) -> None:
        self.levels = np.array(choose_levels(self.codes))
        self.basis = np.cumprod(self.levels) // self.levels
        self.down, self.up = Dense(len(self.levels), "float32"), Dense(self.width, "float32")

    def _embed_digits(self, digits: Array) -> Array:
        return self.up(2 * digits / (self.levels - 1) - 1)

    def look_up(self, codes: Int[Array, "n h w"]) -> Float[Array, "n h w d"]:
        return self._embed_digits(codes[..., None] // self.basis % self.levels)

    def __call__(self, latents: Float[Array, "n h w d"]) -> Quantised:
        bounded = (jnp.tanh(self.down(latents)) + 1) / 2 * (self.levels - 1)
        digits = jnp.round(bounded)
        return Quantised(
            vectors=self._embed_digits(bounded + jax.lax.stop_gradient(digits - bounded)),
            latents=latents,
            codes=jnp.sum(digits.astype(int) * self.basis, axis=-1),
        )
