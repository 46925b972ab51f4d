"""Computes the visual semantic embedding of each object in a caption (section 3.4)."""

import collections
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ufc_jax.data.token_cache import pad_sequences
from ufc_jax.errors import UserError
from ufc_jax.parallel.sharding import AnyArray
from ufc_jax.storage.files import compute_fingerprint
from ufc_jax.victr.fusion import ObjectEmbeddings
from ufc_jax.victr.gcn import HIDDEN_WIDTHS, Gcn
from ufc_jax.victr.graphs import (
    ATTRIBUTE,
    NODE_KINDS,
    OBJECT,
    RELATION,
    EdgeCounts,
    build_adjacency,
    index_nodes,
)
from ufc_jax.victr.parser.parsing import parse_scene
from ufc_jax.victr.scene import Scene
from ufc_jax.victr.settings import MAX_OBJECTS
from ufc_jax.victr.synonyms import iter_fallbacks

# An encoded scene has the fields of `SceneFields` for each object, padded with -1.
MAX_RELATIONS, MAX_ATTRIBUTES = 3, 4
FIELD_LENGTHS = (1, 1, MAX_RELATIONS, MAX_RELATIONS, MAX_ATTRIBUTES)
SCENE_LENGTH = MAX_OBJECTS * sum(FIELD_LENGTHS)
UNKNOWN_ID = 0  # each table's first row, which is zero


class EmbeddingTables(NamedTuple):
    """Each word's GCN hidden states, concatenated over the graphs; zero in a graph without it."""

    objects: AnyArray  # E_o [words, 500]
    relations: AnyArray  # E_r [words, 500]
    attributes: AnyArray  # E_a [words, 200]

    @classmethod
    def zeros(cls, row_counts: Sequence[int] = (1, 1, 1)) -> EmbeddingTables:
        widths = sum(HIDDEN_WIDTHS.values()), sum(HIDDEN_WIDTHS.values()), HIDDEN_WIDTHS["basic"]
        return cls(*(np.zeros(shape, np.float32) for shape in zip(row_counts, widths, strict=True)))


class SceneFields(NamedTuple):
    """Encoded scenes split into their fields, each of shape [..., objects, field length]."""

    copy_index: Array
    name: Array
    subject_relations: Array
    object_relations: Array
    attributes: Array

    @classmethod
    def from_ids(cls, scenes: AnyArray) -> SceneFields:
        rows = jnp.reshape(scenes, (*scenes.shape[:-1], MAX_OBJECTS, sum(FIELD_LENGTHS)))
        return cls(*jnp.split(rows, np.cumsum(FIELD_LENGTHS)[:-1], axis=-1))

    @property
    def present(self) -> Array:
        return self.name[..., 0] >= 0

    @property
    def roles(self) -> Array:
        return jnp.stack(
            [(self.subject_relations >= 0).any(-1), (self.object_relations >= 0).any(-1)], -1
        )


def average_embeddings(table: AnyArray, ids: Array) -> Array:
    present = (ids >= 0)[..., None]
    return (jnp.asarray(table)[ids] * present).sum(-2) / jnp.maximum(present.sum(-2), 1)


def look_up(tables: EmbeddingTables, scenes: AnyArray) -> ObjectEmbeddings:
    """Embeds encoded scenes. It can be called inside `jax.jit`.

    Args:
        tables: `Victr.tables`.
        scenes: Integer ids from `Victr.encode`.

    Returns:
        The input of `Fusion`. Each object's vector (E_vs) concatenates its name's embedding, the
        mean of its relations' embeddings, and the mean of its attributes' embeddings.
    """
    fields = SceneFields.from_ids(jnp.asarray(scenes))
    ids = (
        fields.name,
        jnp.concatenate([fields.subject_relations, fields.object_relations], -1),
        fields.attributes,
    )
    vectors = jnp.concatenate([*map(average_embeddings, tables, ids, strict=True)], -1)
    return ObjectEmbeddings(vectors, fields.present, fields.roles, fields.copy_index[..., 0])


class Victr:
    """Trained graphs that embed captions for `Fusion`. `load_victr` returns one.

    Args:
        counts: The edge counts of each graph.
        params: The GCN parameters of each graph that has edges.

    Attributes:
        word_ids: For each node kind, each word's row in its embedding table.
    """

    def __init__(self, counts: dict[str, EdgeCounts], params: PyTree) -> None:
        self.counts, self.params = counts, params
        self.word_ids: dict[str, dict[str, int]] = {kind: {} for kind in NODE_KINDS}
        for kind, word in index_nodes(counts["basic"]):
            self.word_ids[kind][word] = 1 + len(self.word_ids[kind])

    @cached_property
    def fingerprint(self) -> str:
        weights = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(self.params))
        return compute_fingerprint(hashlib.sha256(weights).hexdigest(), self.word_ids)

    @cached_property
    def tables(self) -> EmbeddingTables:
        """The embeddings of all objects, relations and attributes, for `look_up`."""
        tables = EmbeddingTables.zeros([1 + len(self.word_ids[kind]) for kind in NODE_KINDS])
        tables_by_kind = dict(zip(NODE_KINDS, tables, strict=True))
        for (name, width), end in zip(
            HIDDEN_WIDTHS.items(), np.cumsum([*HIDDEN_WIDTHS.values()]), strict=True
        ):
            if nodes := index_nodes(self.counts[name]):
                outputs = jax.jit(Gcn(len(nodes), width).apply)(
                    {"params": self.params[name]}, build_adjacency(self.counts[name])
                )
                for (kind, word), state in zip(nodes, np.asarray(outputs[0]), strict=True):
                    tables_by_kind[kind][self.word_ids[kind][word], end - width : end] = state
        return tables

    def _get_id(self, kind: str, phrase: str) -> int:
        """Returns the id of `phrase` or of its first known fallback, or else `UNKNOWN_ID`."""
        return next(
            filter(None, map(self.word_ids[kind].get, iter_fallbacks(kind, phrase))), UNKNOWN_ID
        )

    def find_unknown_words(self, scene: Scene) -> list[str]:
        """Returns the objects and relations of `scene` that have no embedding or fallback."""
        words = [(OBJECT, name) for name in scene.objects]
        words += [(RELATION, word) for _, word, _ in scene.relations]
        return [
            word for kind, word in dict.fromkeys(words) if self._get_id(kind, word) == UNKNOWN_ID
        ]

    def _encode_field(self, kind: str, words: Iterable[str], length: int) -> list[int]:
        ids = [self._get_id(kind, word) for word in dict.fromkeys(words)]
        return (ids + [-1] * length)[:length]

    def encode_scene(self, scene: Scene) -> list[int]:
        """Returns the ids of `scene`. Beyond `MAX_OBJECTS`, later copies are dropped first."""
        copy_counts, rows = collections.Counter[str](), []
        for i, name in enumerate(scene.objects):
            subject_relations = (word for subject, word, _ in scene.relations if subject == i)
            object_relations = (word for _, word, target in scene.relations if target == i)
            attributes = (word for owner, word in scene.attributes if owner == i)
            rows.append(
                [
                    copy_counts[name],
                    self._get_id(OBJECT, name),
                    *self._encode_field(RELATION, subject_relations, MAX_RELATIONS),
                    *self._encode_field(RELATION, object_relations, MAX_RELATIONS),
                    *self._encode_field(ATTRIBUTE, attributes, MAX_ATTRIBUTES),
                ]
            )
            copy_counts[name] += 1
        return [x for row in sorted(rows, key=lambda row: row[0])[:MAX_OBJECTS] for x in row]

    def encode(self, scenes: Iterable[Scene]) -> np.ndarray:
        """Encodes scene graphs as integer ids.

        Args:
            scenes: Scene graphs, such as those of `parse_scene`.

        Returns:
            An int32 array of shape [scene count, SCENE_LENGTH] for `look_up`, padded with -1.
        """
        return pad_sequences([self.encode_scene(scene) for scene in scenes], SCENE_LENGTH)

    def objects(self, captions: Sequence[str]) -> ObjectEmbeddings:
        """Parses captions and embeds their objects.

        Args:
            captions: A list of English captions.

        Returns:
            The `objects` argument of `Fusion`.

        Raises:
            UserError: `captions` is a single string, or a caption is too long or not English.
        """
        if isinstance(captions, str):
            raise UserError("captions is a single string. Pass a list of captions.")
        return look_up(self.tables, self.encode(map(parse_scene, captions)))
