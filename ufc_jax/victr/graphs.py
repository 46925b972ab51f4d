"""Builds a data set's basic graph and six positional graphs (sections 3.2 and 3.3)."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ufc_jax.data.annotations import AnnotatedImage, BoxCorners
from ufc_jax.parallel.sharding import AnyArray
from ufc_jax.victr.geometry import POSITIONS, locate_relations
from ufc_jax.victr.scene import Scene

GRAPH_NAMES = ("basic", *POSITIONS)
NODE_KINDS = OBJECT, RELATION, ATTRIBUTE = "object", "relation", "attribute"

Node = tuple[str, str]  # a kind and a word: "orange" can be two nodes
Edge = tuple[Node, Node]
EdgeCounts = collections.Counter[Edge]


def iter_edges(
    scene: Scene, boxes: Iterable[tuple[str, BoxCorners]] = ()
) -> Iterator[tuple[str, Edge]]:
    """Yields (graph name, edge) pairs. An object's self-loop counts its mentions."""
    objects = [(OBJECT, name) for name in scene.objects]
    yield from (("basic", (node, node)) for node in objects)
    yield from (("basic", (objects[i], (ATTRIBUTE, word))) for i, word in scene.attributes)
    basic_relations = [("basic", relation) for relation in scene.relations]
    for name, (subject, label, target) in (*basic_relations, *locate_relations(scene, boxes)):
        yield name, (objects[subject], (RELATION, label))
        yield name, ((RELATION, label), objects[target])


def count_edges(
    examples: Iterable[tuple[AnnotatedImage, Sequence[Scene]]], min_caption_count: int = 1
) -> dict[str, EdgeCounts]:
    """Counts the edges of each graph in `GRAPH_NAMES`.

    Args:
        examples: Each image's annotations, with one scene for each of its captions.
        min_caption_count: Nodes that occur in fewer captions are dropped with their edges,
            because they may be private, as a surname or a phone number is.
    """
    counts = {name: EdgeCounts() for name in GRAPH_NAMES}
    caption_keys = collections.defaultdict[Node, set[object]](set)
    for index, (image, scenes) in enumerate(examples):
        for caption, scene in zip(image.captions, scenes, strict=True):
            # As in the text vocabulary, a one-word caption counts once, even if it is repeated.
            key = (index, caption) if " " in caption.strip() else caption.strip().lower()
            for name, edge in iter_edges(scene, image.boxes):
                counts[name][edge] += 1
                for node in edge:
                    if len(caption_keys[node]) < min_caption_count:
                        caption_keys[node].add(key)
    rare_nodes = {node for node, keys in caption_keys.items() if len(keys) < min_caption_count}
    return {
        name: EdgeCounts(
            {edge: count for edge, count in edges.items() if rare_nodes.isdisjoint(edge)}
        )
        for name, edges in counts.items()
    }


def compute_edge_weights(counts: EdgeCounts) -> dict[Edge, float]:
    """Normalizes each count by the total of its source node, or its attribute (equations 1-3)."""
    normalizers = {(a, b): b if b[0] == ATTRIBUTE else a for a, b in counts if a != b}
    totals = collections.Counter[Node]()
    for edge, node in normalizers.items():
        totals[node] += counts[edge]
    return {edge: counts[edge] / totals[node] for edge, node in normalizers.items()}


def index_nodes(counts: EdgeCounts) -> dict[Node, int]:
    return {node: i for i, node in enumerate(sorted({node for edge in counts for node in edge}))}


class Adjacency(NamedTuple):
    """A sparse matrix in coordinate format, sorted by row."""

    rows: AnyArray
    columns: AnyArray
    values: AnyArray


def build_adjacency(counts: EdgeCounts) -> Adjacency:
    """Returns D^-1/2 (W + W' + I) D^-1/2. W' lets attributes receive their objects' messages."""
    from scipy.sparse import coo_array, eye_array  # slow to import

    nodes, weights = index_nodes(counts), compute_edge_weights(counts)
    coordinates = np.array([(nodes[a], nodes[b]) for a, b in weights], np.int32).reshape(-1, 2).T
    weight_matrix = coo_array(
        (np.array([*weights.values()]), coordinates), (len(nodes), len(nodes))
    )
    a = (weight_matrix + weight_matrix.T + eye_array(len(nodes))).tocsr().tocoo()
    scale = a.sum(1) ** -0.5
    return Adjacency(a.row, a.col, np.float32(scale[a.row] * a.data * scale[a.col]))
