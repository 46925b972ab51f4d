"""Plots frequent objects and relations on their embeddings' principal components (Figure 2)."""

import collections
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ufc_jax.victr.classes import SUPER_CLASSES, get_super_class
from ufc_jax.victr.embedding import Victr
from ufc_jax.victr.graphs import NODE_KINDS, OBJECT, RELATION

PANELS = (
    ("animal", "vehicle", "food"),
    ("electronic", "kitchen", "furniture"),
    ("person", "sports", "accessory"),
)
OBJECTS_PER_CLASS, RELATION_COUNT = 12, 36


def _compute_mean_embeddings(victr: Victr, names: Sequence[str]) -> np.ndarray:
    """Returns each object's E_vs over all its relations and attributes, weighted by count."""
    rows = {(OBJECT, name): i for i, name in enumerate(names)}
    weights = [np.zeros((len(names), len(table))) for table in victr.tables]
    for edge, count in victr.counts["basic"].items():
        for node, (kind, word) in (edge, edge[::-1]):
            if node in rows:
                weights[NODE_KINDS.index(kind)][rows[node], victr.word_ids[kind][word]] += count
    return np.hstack(
        [
            weight @ table / weight.sum(1, keepdims=True).clip(1)
            for weight, table in zip(weights, victr.tables, strict=True)
        ]
    )


def _plot_pca(axes: Any, vectors: np.ndarray, labels: Sequence[str], colors: Sequence[str]) -> None:
    if len(labels) < 3:
        return
    # A vector's norm mostly reflects its word's frequency.
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
    left_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    points = left_vectors[:, :2] * singular_values[:2]
    axes.scatter(*points.T, c=colors, s=16)
    for label, point, color in zip(labels, points, colors, strict=True):
        axes.annotate(
            label, point, (3, 3), textcoords="offset points", color=color, size=8, parse_math=False
        )
    axes.margins(0.12)


def plot_embeddings(victr: Victr, is_held_out: Callable[[str], bool]) -> Image.Image:
    from matplotlib.figure import Figure

    mention_counts = collections.Counter[tuple[str, str]]()
    for (a, b), count in victr.counts["basic"].items():
        mention_counts[a] += count * (a == b or a[0] == RELATION)
    objects, relations = (
        [word for (node_kind, word), _ in mention_counts.most_common() if node_kind == kind]
        for kind in (OBJECT, RELATION)
    )
    objects_by_class = {
        super_class: [name for name in objects if get_super_class(name) == super_class]
        for super_class in SUPER_CLASSES
    }

    figure = Figure((13, 11), layout="constrained")
    footnote = " * marks a held-out label." if any(map(is_held_out, objects)) else ""
    figure.suptitle(f"PCA of the most frequent words.{footnote}")
    *object_axes, relation_axes = figure.subplots(
        2, 2, subplot_kw={"xticks": [], "yticks": []}
    ).flat
    for axes, super_classes in zip(object_axes, PANELS, strict=True):
        colors = {
            name: f"C{i}"
            for i, super_class in enumerate(super_classes)
            for name in objects_by_class[super_class][:OBJECTS_PER_CLASS]
        }
        labels = [f"{name}*" if is_held_out(name) else name for name in colors]
        _plot_pca(axes, _compute_mean_embeddings(victr, [*colors]), labels, [*colors.values()])
        axes.set_title(", ".join(super_classes))
    top_relations = relations[:RELATION_COUNT]
    vectors = victr.tables.relations[[victr.word_ids[RELATION][word] for word in top_relations]]
    _plot_pca(relation_axes, vectors, top_relations, ["0.3"] * len(top_relations))
    relation_axes.set_title("relations")
    figure.savefig(file := io.BytesIO(), dpi=90)
    return Image.open(file).convert("RGB")
