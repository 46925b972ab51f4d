"""Measures how well images match their captions, in SigLIP's embedding space."""

from collections.abc import Sequence

import numpy as np

from ufc_jax.metrics.estimates import estimate_means
from ufc_jax.metrics.features import Siglip, compute_cached_features, normalize_rows
from ufc_jax.metrics.retrieval import compute_retrieval_probabilities


class TextAlignmentScorer:
    def __init__(self, network: Siglip, captions: Sequence[str]) -> None:
        self.network, self.captions = network, captions
        self.embeddings = normalize_rows(
            compute_cached_features(network.embed_texts, (network.fingerprint, "texts"), captions)
        )

    def __call__(self, features: np.ndarray) -> dict[str, float]:
        """Scores the SigLIP features of one image per caption."""
        return estimate_means(
            siglip_similarity=np.sum(normalize_rows(features) * self.embeddings, axis=1),
            siglip_retrieval=compute_retrieval_probabilities(
                features, self.embeddings, self.captions
            ),
        )
