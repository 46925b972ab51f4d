"""A trained DAMSM, which conditions the GANs and computes embeddings for R-precision."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ufc_jax.contracts.eval_task import ImageTextMatcher
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.errors import UserError
from ufc_jax.gans.damsm import Damsm
from ufc_jax.nets.inception import InceptionWeights, load_inception
from ufc_jax.nets.layers import to_unit_range
from ufc_jax.parallel.batched_inference import apply_batched, replicate_on_local_devices
from ufc_jax.storage.files import compute_weights_fingerprint
from ufc_jax.text.reader import CaptionReader

DEVICE_BATCH_SIZE = 32


@partial(jax.jit, static_argnums=0)
def _embed_tokens(network: Damsm, params: PyTree, tokens: TokenBatch) -> Array:
    return network.bind({"params": params}).encode_text(tokens).sentence


@partial(jax.jit, static_argnums=0)
def _embed_images(
    network: Damsm, params: PyTree, inception: InceptionWeights, images: Array
) -> Array:
    return network.bind({"params": params}).encode_image(to_unit_range(images), inception).pooled


@dataclasses.dataclass(frozen=True, eq=False)
class DamsmMatcher(ImageTextMatcher):
    network: Damsm
    params: PyTree
    reader: CaptionReader
    inception_source: str
    inception_fingerprint: str  # empty with the small image encoder

    @cached_property
    def fingerprint(self) -> str:
        return compute_weights_fingerprint(self.params)

    @cached_property
    def inception(self) -> InceptionWeights:
        """Loaded lazily, because generation needs only the text encoder."""
        if not self.inception_fingerprint:
            return {}
        weights = load_inception(self.inception_source)
        if compute_weights_fingerprint(weights) != self.inception_fingerprint:
            raise UserError(
                f"damsm.inception={self.inception_source} has different weights from the Inception"
                " that DAMSM was trained with. Set it to the original weights."
            )
        return weights

    @cached_property
    def _device_weights(self) -> PyTree:
        return replicate_on_local_devices((self.params, self.inception))

    def embed_captions(self, captions: Sequence[str]) -> np.ndarray:
        embed_batch = partial(_embed_tokens, self.network, self._device_weights[0])
        return apply_batched(embed_batch, self.reader.encode_prompts(captions), DEVICE_BATCH_SIZE)

    def embed_images(self, images: np.ndarray, pooled: dict[str, np.ndarray]) -> np.ndarray:
        if (features := pooled.get(self.inception_fingerprint)) is not None:
            return features @ self.params["whole"]["kernel"] + self.params["whole"]["bias"]
        embed_batch = partial(_embed_images, self.network, *self._device_weights)
        return apply_batched(embed_batch, images, DEVICE_BATCH_SIZE)
