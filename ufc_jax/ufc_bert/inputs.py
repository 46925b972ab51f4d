"""The batch that a sampler receives."""

import operator
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.parallel.batched_inference import make_example_keys
from ufc_jax.parallel.sharding import AnyArray
from ufc_jax.text.tokenizer import get_bucketed_length
from ufc_jax.ufc_bert.sequence import ABSENT, TEXT, Features, SequenceSpec, make_features


class SamplerInputs(NamedTuple):
    """One row for each image to generate. ABSENT marks a token that is not given."""

    keys: AnyArray  # [n, 2], in the format of jax.random.key_data
    preserved: AnyArray  # [n, target length]
    features: Features
    negative: SamplerInputs | None = None  # what guidance steers away from

    @classmethod
    def from_tokens(
        cls, layout: SequenceSpec, tokens: TokenBatch, keys: AnyArray = None
    ) -> SamplerInputs:
        """Uses all of `tokens` except the codes. `keys` defaults to those of seed 0."""
        count = len(tokens.text)
        return cls(
            keys=make_example_keys(0, count) if keys is None else keys,
            preserved=np.full((count, layout.target_length), ABSENT, np.int32),
            features=make_features(tokens._replace(codes=None)),
        )

    def _broadcast_rows(self, value: PyTree) -> PyTree:
        return jax.tree.map(lambda x: np.broadcast_to(x, (len(self.keys), *x.shape)), value)

    def with_feature(self, name: str, value: PyTree) -> SamplerInputs:
        """Adds the same `value` to every row."""
        return self._replace(features=self.features | {name: self._broadcast_rows(value)})

    def with_preserved(self, codes: np.ndarray) -> SamplerInputs:
        """Preserves the same `codes` in every row."""
        return self._replace(preserved=self._broadcast_rows(codes))

    def crop_features(self, names: Collection[str], window: tuple[slice, slice]) -> SamplerInputs:
        """Crops the `OptionalInput`s in `names` to the pixel rows and columns of `window`."""
        features = self.features.items()
        cropped = {k: x._replace(value=x.value[:, *window]) for k, x in features if k in names}
        return self._replace(features=self.features | cropped)

    def split_rows(self, count: int) -> Iterator[SamplerInputs]:
        for start in range(0, len(self.keys), count):
            yield jax.tree.map(operator.itemgetter(slice(start, start + count)), self)

    def trim_padding(self) -> SamplerInputs:
        """Removes the padding that no prompt in the batch needs."""
        text = self.features[TEXT]
        features = self.features | {TEXT: text[:, : get_bucketed_length(text)]}
        return self._replace(
            features=features, negative=self.negative and self.negative.trim_padding()
        )
