"""Measures how well a triple's features predict its two objects' relative position.

    python benchmarks/relations.py COCO_ANNOTATIONS

The graphs and each probe are trained on four fifths of the images, and test_scenes on the rest.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike

import ufc_jax
from ufc_jax.data.annotations import AnnotatedImage, read_annotations
from ufc_jax.data.splits import is_held_out
from ufc_jax.victr.embedding import Victr, look_up
from ufc_jax.victr.geometry import POSITIONS, locate_relations
from ufc_jax.victr.nodes import get_generator_tables, look_up_nodes
from ufc_jax.victr.scene import Scene
from ufc_jax.victr.scene_cache import parse_with_cache
from ufc_jax.victr.stage import count_graphs
from ufc_jax.victr.training import build_gcn_stage

WEIGHT_DECAYS = (1e-5, 1e-4, 1e-3)


def extract_triples(
    images: list[AnnotatedImage], directory: Path
) -> tuple[tuple[Scene, ...], np.ndarray]:
    """Returns each caption's distinct triples as scenes, and their boxes' position labels."""
    examples = []
    for image, scenes in zip(
        images, parse_with_cache(directory, [x.captions for x in images]), strict=True
    ):
        for scene in filter(None, scenes):
            labels_by_scene = {}
            for position, (i, word, j) in locate_relations(scene, image.boxes):
                triple_scene = Scene((scene.objects[i], scene.objects[j]), (), ((0, word, 1),))
                labels_by_scene.setdefault(triple_scene, POSITIONS.index(position))
            examples += labels_by_scene.items()
    scenes, labels = zip(*examples, strict=True)
    return scenes, np.array(labels)


def train_embeddings(images: list[AnnotatedImage], directory: Path) -> Victr:
    victr_config, counts = ufc_jax.load_config("victr").victr, count_graphs(images, directory)
    stage, keys = (
        build_gcn_stage(victr_config, counts),
        jax.random.split(jax.random.key(0), victr_config.steps + 1),
    )
    state, step = stage.init(keys[0]), jax.jit(lambda step, *rest: step(*rest))
    for key in keys[1:]:
        state, _ = step(stage.step, state, None, key, victr_config.learning_rate)
    return Victr(counts, state.params)


def compute_features(victr: Victr, scenes: tuple[Scene, ...]) -> dict[str, ArrayLike]:
    ids = victr.encode(scenes)
    words = np.array([(*x.objects, x.relations[0][1]) for x in scenes]).T
    one_hot = [column[:, None] == np.unique(column) for column in words]
    return {
        "the words, one-hot": np.hstack(one_hot),
        "the paper's embeddings": look_up(victr.tables, ids).vectors[:, :2],
        "the nodes": look_up_nodes(get_generator_tables(victr, 2), ids, 2).features,
    }


@jax.jit
def predict_with_probe(x: Array, labels: Array, is_training: Array, decay: float) -> Array:
    """Fits logistic regression on the `is_training` examples, and predicts every label."""

    def compute_loss(w: Array) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ w[1:] + w[0], labels)
        return losses.mean(where=is_training) + decay * jnp.square(w[1:]).sum()

    def update_weights(_: Array, carry: tuple) -> tuple:
        w, state = carry
        updates, state = adam.update(jax.grad(compute_loss)(w), state)
        return w + updates, state

    adam = optax.adam(optax.linear_schedule(0.05, 0, 300))
    w = jnp.zeros((1 + x.shape[1], len(POSITIONS)))
    w, _ = jax.lax.fori_loop(0, 300, update_weights, (w, adam.init(w)))
    return jnp.argmax(x @ w[1:] + w[0], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    images = read_annotations(parser.parse_args().annotations)
    parts = [[x for name, x in images.items() if is_held_out(name, 0.2) == on] for on in (0, 1)]
    with tempfile.TemporaryDirectory() as directory:
        victr = train_embeddings(parts[0], Path(directory))
        (train_scenes, train_labels), (test_scenes, test_labels) = (
            extract_triples(x, Path(directory)) for x in parts
        )
    labels, indices = (
        np.concatenate([train_labels, test_labels]),
        np.arange(len(train_labels) + len(test_labels)),
    )
    print(f"{len(train_labels):,} training triples, {len(test_labels):,} test triples")
    print(f"the majority class: {np.mean(test_labels == np.bincount(train_labels).argmax()):.3f}")
    for name, x in compute_features(victr, train_scenes + test_scenes).items():
        x = jnp.float32(x).reshape(len(x), -1)
        x /= jnp.linalg.norm(x, axis=1).mean()
        # The decay is chosen on the last fifth of the training triples.
        validation = slice(len(train_labels) * 4 // 5, len(train_labels))
        scores = [
            (predict_with_probe(x, labels, indices < validation.start, d) == labels)[
                validation
            ].mean()
            for d in WEIGHT_DECAYS
        ]
        is_correct = (
            predict_with_probe(
                x, labels, indices < len(train_labels), WEIGHT_DECAYS[np.argmax(scores)]
            )
            == labels
        )
        print(f"{name}: {is_correct[len(train_labels) :].mean():.3f}")


if __name__ == "__main__":
    main()
