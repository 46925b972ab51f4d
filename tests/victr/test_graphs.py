import jax
import numpy as np
import pytest

from ufc_jax.data.annotations import AnnotatedImage
from ufc_jax.victr.gcn import Gcn
from ufc_jax.victr.geometry import classify_position, locate_relations
from ufc_jax.victr.graphs import build_adjacency, compute_edge_weights, count_edges, index_nodes
from ufc_jax.victr.scene import Scene

SCENES = [
    Scene(("man", "horse"), ((1, "brown"),), ((0, "ride", 1),)),
    Scene(("man", "bike"), ((1, "orange"),), ((0, "ride", 1),)),
    Scene(("man", "horse", "orange"), ((1, "brown"),), ((0, "hold", 2), (0, "ride", 1))),
    Scene(("dog", "sky"), ((0, "brown"),)),
]
BOXES = ("person", (4, 0, 6, 5)), ("horse", (2, 4, 8, 9))
COUNTS = count_edges([(AnnotatedImage(("",) * len(SCENES), BOXES), SCENES)])


def get_weights_by_word(counts):
    weights = compute_edge_weights(counts).items()
    return {(source[1], target[1], target[0]): weight for (source, target), weight in weights}


def test_edge_weights_of_a_worked_example():
    assert get_weights_by_word(COUNTS["basic"]) == pytest.approx(
        {
            ("man", "ride", "relation"): 3 / 4,  # equation 1
            ("man", "hold", "relation"): 1 / 4,
            ("ride", "horse", "object"): 2 / 3,  # equation 2
            ("ride", "bike", "object"): 1 / 3,
            ("hold", "orange", "object"): 1,
            ("horse", "brown", "attribute"): 2 / 3,  # equation 3
            ("dog", "brown", "attribute"): 1 / 3,
            ("bike", "orange", "attribute"): 1,
        }
    )


def test_positional_graph_has_only_relations_with_matching_boxes():
    above = {("man", "ride", "relation"): 1, ("ride", "horse", "object"): 1}
    assert get_weights_by_word(COUNTS["above"]) == above
    assert {name for name, edges in COUNTS.items() if edges} == {"basic", "above"}


def test_min_caption_count_ignores_object_copies_and_repeated_one_word_captions():
    dog, cats, smith = Scene(("dog",)), Scene(("cat", "cat")), Scene(("smith",))
    examples = [(AnnotatedImage(("a dog", "Smith")), [dog, smith])] * 2
    examples += [(AnnotatedImage(("two cats", "two cats")), [cats, cats])]
    counts = count_edges(examples, min_caption_count=2)
    assert counts["basic"] == {(("object", "dog"), ("object", "dog")): 2}


@pytest.mark.parametrize(
    ("box", "expected", "opposite"),
    [
        ((12, 12, 14, 14), "inside", "surrounding"),
        ((20, 15, 20, 15), "inside", "surrounding"),  # no area, and on the edge
        ((0, 4, 10, 14), "left of", "right of"),
        ((4, 0, 14, 10), "above", "below"),
    ],
)
def test_classify_position(box, expected, opposite):
    reference = (10, 10, 20, 20)
    assert (classify_position(box, reference), classify_position(reference, box)) == (
        expected,
        opposite,
    )


def test_objects_of_one_class_get_distinct_boxes_in_decreasing_area():
    scene = Scene(("woman", "boy", "girl"), (), ((0, "hug", 1), (0, "hug", 2)))
    boxes = [("person", (0, 0, 2, 2)), ("person", (10, 0, 15, 5))]
    assert list(locate_relations(scene, boxes)) == [("right of", (0, "hug", 1))]


def test_the_sparse_gcn_equals_a_dense_one():
    counts, rng = COUNTS["basic"], np.random.default_rng(0)
    nodes = index_nodes(counts)
    matrix = np.eye(len(nodes))
    for (source, target), weight in compute_edge_weights(counts).items():
        matrix[nodes[source], nodes[target]] += weight
        matrix[nodes[target], nodes[source]] += weight
    scale = np.diag(matrix.sum(1) ** -0.5)
    matrix = scale @ matrix @ scale
    first, second = rng.standard_normal((len(matrix), 7)), rng.standard_normal((7, 12))
    hidden = np.maximum(matrix @ np.eye(len(matrix)) @ first, 0)

    params = {"params": {"first": first, "second": second}}
    actual = jax.jit(Gcn(len(matrix), 7).apply)(params, build_adjacency(counts))
    np.testing.assert_allclose(actual[0], hidden, atol=1e-5)
    np.testing.assert_allclose(actual[1], matrix @ hidden @ second, atol=1e-5)
    assert ("object", "sky") in nodes  # though it has no edge
