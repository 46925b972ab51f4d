"""Embeddings and logits from the VQGAN's codebook vectors. The paper does not use them.

Similar codes have similar vectors, so learning transfers between them. A token also receives its
neighbors' vectors, so attention does not have to learn the grid first.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ufc_jax.nets.layers import Dense, matmul, to_row_major
from ufc_jax.ufc_bert.sequence import FIRST_CODE, SequenceSpec


class CodeVectors(nn.Module):
    layout: SequenceSpec
    width: int
    dtype: str

    def setup(self) -> None:
        shape = self.layout.codebook_size, self.layout.code_width
        self.vectors = self.variable("frozen", "vectors", jnp.zeros, shape).value
        self.alone, self.around = (Dense(self.width, self.dtype, 0.05) for _ in range(2))
        self.direction = Dense(self.layout.code_width, self.dtype, 0.1)

    def _get_vectors(self, codes: Array) -> Array:
        return jnp.where(
            ((codes >= 0) & (codes < self.layout.codebook_size))[..., None], self.vectors[codes], 0
        )

    def embed_controls(
        self, tokens: Int[Array, "batch length"]
    ) -> Float[Array, "batch length width"]:
        return self.alone(self._get_vectors(tokens - FIRST_CODE))

    def embed_windows(self, windows: Int[Array, "batch n k"]) -> Float[Array, "batch n width"]:
        return self.around(self._get_vectors(windows).reshape(*windows.shape[:2], -1))

    def compute_logits(self, x: Float[Array, "batch n width"]) -> Float[Array, "batch n codes"]:
        directions = self.direction(x).reshape(-1, self.layout.code_width)
        return matmul(directions, to_row_major(self.vectors.T), self.dtype).reshape(
            *x.shape[:2], -1
        )
