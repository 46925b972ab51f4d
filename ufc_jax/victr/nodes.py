"""Computes a token's features for each object in a scene. This is not in the paper."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ufc_jax.parallel.sharding import AnyArray
from ufc_jax.victr.embedding import EmbeddingTables, SceneFields, Victr, average_embeddings
from ufc_jax.victr.settings import MAX_OBJECTS

VARIANCE_EPSILON = 1e-3  # added to each eigenvalue, as a fraction of their mean


class NodeFeatures(NamedTuple):
    features: Float[Array, "batch nodes e"]
    present: Bool[Array, "batch nodes"]


def whiten_table(table: np.ndarray) -> np.ndarray:
    """Applies ZCA whitening and L2 normalization to all rows but the first, which stays zero.

    The GCNs predict super-classes, so their embeddings of "dog" and "cat" are nearly identical.
    """
    if len(table) < 2:
        return table
    vectors = np.asarray(table[1:], np.float64)
    variances, eigenvectors = np.linalg.eigh(vectors.T @ vectors / len(vectors))
    vectors = (
        vectors
        @ (eigenvectors * (variances + VARIANCE_EPSILON * variances.mean() + 1e-12) ** -0.5)
        @ eigenvectors.T
    )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12
    return np.concatenate([table[:1], vectors], dtype=np.float32)


def get_generator_tables(victr: Victr | None, node_count: int) -> EmbeddingTables | None:
    """Returns the tables that a generator reads: whitened if it has object tokens."""
    if not victr:
        return None
    return EmbeddingTables(*map(whiten_table, victr.tables)) if node_count else victr.tables


def look_up_nodes(tables: EmbeddingTables, scenes: AnyArray, node_count: int) -> NodeFeatures:
    """Returns the embeddings, roles, copy index and count of the first `node_count` objects."""
    fields = SceneFields.from_ids(scenes)
    has_same_name = fields.name == fields.name.mT
    max_copy_index = jnp.where(has_same_name, fields.copy_index.mT, 0).max(-1)[:, :node_count]
    fields = SceneFields(*(field[:, :node_count] for field in fields))
    features = (
        average_embeddings(tables.objects, fields.name),
        average_embeddings(tables.relations, fields.subject_relations),
        average_embeddings(tables.relations, fields.object_relations),
        average_embeddings(tables.attributes, fields.attributes),
        fields.roles,
        nn.one_hot(fields.copy_index[..., 0], MAX_OBJECTS),
        nn.one_hot(max_copy_index, MAX_OBJECTS),
    )
    return NodeFeatures(jnp.concatenate(features, -1), fields.present)
