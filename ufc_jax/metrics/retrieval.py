"""R-precision: how often an image retrieves its own caption."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ufc_jax.errors import UserError

CANDIDATE_COUNT = 100
CHUNK_SIZE = 512  # images scored at a time


def r_precision(
    image_embeddings: ArrayLike, caption_embeddings: ArrayLike, texts: Sequence[str]
) -> float:
    """Computes the probability that an image is closer to its caption than to 99 random others.

    Similarity is the cosine, and a tie counts as a failure. The result is the exact expectation
    over all choices of the other captions, so it needs no seed.

    Args:
        image_embeddings: An array [n, width].
        caption_embeddings: An array [n, width], whose row i belongs to image i.
        texts: The n captions. Only those that differ from an image's own compete with it, and all
            of them do if there are fewer than 99.

    Returns:
        The mean probability over the images.

    Raises:
        UserError: If the shapes disagree or a value is not finite.
    """
    return (
        compute_retrieval_probabilities(image_embeddings, caption_embeddings, texts).mean().item()
    )


def compute_retrieval_probabilities(
    image_embeddings: ArrayLike, caption_embeddings: ArrayLike, texts: Sequence[str]
) -> np.ndarray:
    """Returns `r_precision` for each image."""
    from scipy.stats import hypergeom  # slow to import

    images, captions = (np.asarray(x, np.float64) for x in (image_embeddings, caption_embeddings))
    is_aligned = images.ndim == 2 and images.shape == captions.shape and len(images) == len(texts)
    if not (is_aligned and np.isfinite(np.stack([images, captions])).all()):
        raise UserError(
            "R-precision needs two arrays [n, width] of finite embeddings and n texts, but got"
            f" shapes {images.shape} and {captions.shape} and {len(texts)} texts."
        )
    captions = captions / np.linalg.norm(captions, axis=1, keepdims=True).clip(1e-12)
    text_ids, probabilities = np.unique(np.array(texts, object), return_inverse=True)[1], []
    for indices in np.array_split(np.arange(len(images)), -(-len(images) // CHUNK_SIZE)):
        scores, is_negative = images[indices] @ captions.T, text_ids[indices, None] != text_ids
        positive_scores = scores[np.arange(len(indices)), indices, None]
        closer_counts = (is_negative & (scores >= positive_scores)).sum(1)
        negative_counts = is_negative.sum(1).clip(1)
        sample_sizes = negative_counts.clip(max=CANDIDATE_COUNT - 1)
        probabilities.append(hypergeom.pmf(0, negative_counts, closer_counts, sample_sizes))
    return np.concatenate(probabilities)
