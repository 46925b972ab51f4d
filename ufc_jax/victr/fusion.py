"""Fuses a caption's objects into any text encoder's features (section 3.5)."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class ObjectEmbeddings(NamedTuple):
    """The embedded objects of a batch of scenes, padded to a fixed number."""

    vectors: Float[Array, "batch objects e"]  # E_vs
    present: Bool[Array, "batch objects"]
    roles: Bool[Array, "batch objects 2"]  # is the subject of a relation; is the object of one
    copy_index: Int[Array, "batch objects"]  # earlier objects with the same name


class Fusion(nn.Module):
    """Attends from a caption's words to its objects (equation 4).

    Attributes:
        roles: Whether to add learned vectors for each object's roles and copy index. Without them,
            as in the paper, the output depends on neither a relation's direction nor counts.
    """

    roles: bool = True

    @nn.compact
    def __call__(
        self,
        words: Float[Array, "batch length d"],
        is_word: Bool[Array, "batch length"],
        sentence: Float[Array, "batch s"],
        objects: ObjectEmbeddings,
    ) -> tuple[Float[Array, "batch length d+e"], Float[Array, "batch s+e"]]:
        """Appends the attended object embeddings to the word and sentence features.

        Args:
            words: The text encoder's features for each word.
            is_word: False at padding.
            sentence: The text encoder's features for each caption.
            objects: The output of `Victr.objects` or `look_up`.

        Returns:
            The extended word and sentence features. The appended part is zero at padding, and for
            a caption without objects.
        """
        vectors, (object_count, width) = objects.vectors, objects.vectors.shape[1:]
        if self.roles:
            role_features = jnp.concatenate(
                [objects.roles, nn.one_hot(objects.copy_index, object_count)], axis=-1
            )
            vectors += nn.Dense(width, use_bias=False, name="marks")(role_features)
        queries = nn.Dense(
            width, use_bias=False, kernel_init=nn.initializers.normal(1e-3), name="w"
        )(words)
        attention_mask = is_word[:, :, None] & objects.present[:, None]
        attended = nn.softmax(queries @ vectors.mT, where=attention_mask) @ vectors
        sentence = jnp.concatenate([sentence, attended.sum(1)], -1)
        return jnp.concatenate([words, attended], -1), sentence
