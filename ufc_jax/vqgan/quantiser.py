"""The quantizer interface, and the vector quantizer of van den Oord et al. (2017)."""

from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ufc_jax.nets.layers import normalize_l2

# A code's usage is an EMA of its frequency, relative to a uniform distribution over the codebook.
DEAD_CODE_USAGE, INITIAL_USAGE = 0.05, 0.08
# The EMA's window in steps. It is longer if a batch has fewer latents than there are codes.
USAGE_WINDOW = 50


class Quantised(NamedTuple):
    """A quantizer's output.

    Attributes:
        vectors: The quantized latents, with a straight-through gradient to `latents`.
        latents: The latents before quantization.
        codes: The index of each vector.
        codebook_loss: The loss that moves the code vectors towards the latents.
        commitment_loss: The loss that moves the latents towards the code vectors.
    """

    vectors: Float[Array, "n h w d"]
    latents: Float[Array, "n h w d"]
    codes: Int[Array, "n h w"]
    codebook_loss: Float[Array, ""] | float = 0.0
    commitment_loss: Float[Array, ""] | float = 0.0


class Quantiser(nn.Module):
    """The base class of `QUANTISERS`. A subclass implements `__call__` and `look_up`.

    Attributes:
        codes: The codebook size, `vqgan.network.codes`.
        width: The dimension of a latent, `vqgan.network.code_width`.
        unit: Whether to L2-normalize latents and code vectors, `vqgan.network.unit_codes`.
    """

    codes: int
    width: int
    unit: bool

    def __call__(self, latents: Float[Array, "n h w d"]) -> Quantised:
        """Quantizes the encoder's `latents`."""
        raise NotImplementedError

    def look_up(self, codes: Int[Array, "n h w"]) -> Float[Array, "n h w d"]:
        """Returns the vectors for `codes`."""
        raise NotImplementedError

    def check(self) -> Iterator[str]:
        """Yields an error message for each invalid attribute, before training starts."""
        return iter(())

    @nn.nowrap
    def after_step(
        self, key: PRNGKeyArray, params: PyTree, usage: Array, latents: Array, codes: Array
    ) -> tuple[PyTree, Array]:
        """Applies any update that is not a gradient step. It runs after each optimizer update.

        Args:
            key: The step's random key.
            params: The quantizer's parameters.
            usage: A running statistic for each code, which is saved in checkpoints.
            latents: The batch's latents, [n, d].
            codes: The batch's codes, [n].

        Returns:
            The new `params` and `usage`.
        """
        return params, usage


class VectorQuantizer(Quantiser):
    """Maps each latent to its nearest vector in a learned codebook."""

    def setup(self) -> None:
        init = nn.initializers.normal(self.width**-0.5)
        self.codebook = self.param("codebook", init, (self.codes, self.width))

    def _maybe_normalize(self, x: Array) -> Array:
        return normalize_l2(x) if self.unit else x

    def look_up(self, codes: Int[Array, "n h w"]) -> Float[Array, "n h w d"]:
        return self._maybe_normalize(jnp.asarray(self.codebook))[codes]

    def __call__(self, latents: Float[Array, "n h w d"]) -> Quantised:
        latents, codebook = self._maybe_normalize(latents), self._maybe_normalize(self.codebook)
        dot_products = jnp.matmul(latents, codebook.T, precision="highest")
        codes = jnp.argmin(jnp.square(codebook).sum(-1) - 2 * dot_products, axis=-1)
        nearest = self.look_up(codes)
        return Quantised(
            vectors=latents + stop_gradient(nearest - latents),
            latents=latents,
            codes=codes,
            codebook_loss=jnp.square(nearest - stop_gradient(latents)).mean(),
            commitment_loss=jnp.square(latents - stop_gradient(nearest)).mean(),
        )

    @nn.nowrap
    def after_step(
        self, key: PRNGKeyArray, params: PyTree, usage: Array, latents: Array, codes: Array
    ) -> tuple[PyTree, Array]:
        """Reinitializes each dead code to a random one of `latents`."""
        batch_usage = jnp.bincount(codes, length=self.codes) * (self.codes / len(codes))
        usage += (batch_usage - usage) * min(len(codes) / self.codes, 1) / USAGE_WINDOW
        is_dead = usage < DEAD_CODE_USAGE
        replacements = jax.random.choice(key, latents, (self.codes,))
        codebook = jnp.where(is_dead[:, None], replacements, params["codebook"])
        return {"codebook": codebook}, jnp.where(is_dead, INITIAL_USAGE, usage)
