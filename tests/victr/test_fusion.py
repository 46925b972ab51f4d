import jax
import numpy as np
import pytest
from scipy.special import softmax

from ufc_jax import Fusion
from ufc_jax.data.annotations import AnnotatedImage
from ufc_jax.victr.embedding import MAX_OBJECTS, Victr, look_up
from ufc_jax.victr.gcn import HIDDEN_WIDTHS
from ufc_jax.victr.graphs import count_edges, index_nodes
from ufc_jax.victr.scene import Scene

rng = np.random.default_rng(0)
CHASE = Scene(("dog", "cat"), ((0, "big"), (0, "brown")), ((0, "chase", 1),))
SCENES = [CHASE, Scene(), Scene(("zorb",), ((0, "glorpy"),)), Scene(("cat",))]
COUNTS = count_edges(
    [(AnnotatedImage(("",), (("dog", (0, 0, 1, 1)), ("cat", (5, 0, 6, 1)))), [CHASE])]
)
PARAMS = {
    name: {"first": rng.random((len(index_nodes(edges)), width)), "second": np.zeros((width, 12))}
    for (name, edges), width in zip(COUNTS.items(), HIDDEN_WIDTHS.values(), strict=True)
    if edges
}
VICTR = Victr(COUNTS, PARAMS)
QUERY_KERNEL, ROLE_KERNEL = (
    rng.normal(0, 0.05, (6, 1200)),
    rng.normal(0, 0.1, (2 + MAX_OBJECTS, 1200)),
)
WORDS, SENTENCE = rng.standard_normal((4, 5, 6)), rng.standard_normal((4, 3))
LENGTHS = np.array([4, 2, 5, 1])


@jax.jit(static_argnames="roles")
def apply_fusion(ids, words=WORDS, lengths=LENGTHS, sentence=SENTENCE, roles=False):
    variables = {"params": {"w": {"kernel": QUERY_KERNEL}, "marks": {"kernel": ROLE_KERNEL}}}
    is_word = np.arange(words.shape[1]) < lengths[:, None]
    return Fusion(roles).apply(variables, words, is_word, sentence, look_up(VICTR.tables, ids))


def get_embedding(table, kind, word):
    return getattr(VICTR.tables, table)[VICTR.word_ids[kind][word]]


def test_object_vector_concatenates_name_relation_and_attribute_embeddings():
    objects = jax.jit(look_up)(VICTR.tables, VICTR.encode([CHASE]))
    assert objects.present[0].tolist() == [True, True] + [False] * 14
    attributes = (get_embedding("attributes", "attribute", word) / 2 for word in ("big", "brown"))
    dog = (
        get_embedding("objects", "object", "dog"),
        get_embedding("relations", "relation", "chase"),
        sum(attributes),
    )
    assert [len(part) for part in dog] == [500, 500, 200]
    np.testing.assert_allclose(objects.vectors[0, 0], np.concatenate(dog), atol=1e-6)
    # The dog is in the "left of" graph, and in none of the other five positional graphs.
    assert dog[0][:250].all() and not dog[0][250:].any()


def test_fusion_equals_a_plain_loop():
    ids = VICTR.encode(SCENES)
    (words, sentence), vectors = apply_fusion(ids), jax.jit(look_up)(VICTR.tables, ids).vectors
    for i, scene in enumerate(SCENES):
        object_vectors, total = np.asarray(vectors)[i, : len(scene.objects)], np.zeros(1200)
        for j in range(LENGTHS[i]):
            attended = (
                softmax(object_vectors @ (QUERY_KERNEL.T @ WORDS[i, j])) @ object_vectors
                if len(object_vectors)
                else np.zeros(1200)
            )
            np.testing.assert_allclose(words[i, j], [*WORDS[i, j], *attended], atol=1e-4)
            total += attended
        np.testing.assert_allclose(sentence[i], [*SENTENCE[i], *total], atol=1e-4)


def test_fusion_is_invariant_to_padding_and_batch_order():
    ids, order = VICTR.encode(SCENES), [2, 0, 3, 1]
    words, sentence = apply_fusion(ids, roles=True)
    padded_words = np.concatenate([WORDS, rng.standard_normal((4, 3, 6))], axis=1)
    permuted = apply_fusion(
        ids[order], padded_words[order], LENGTHS[order], SENTENCE[order], roles=True
    )
    np.testing.assert_allclose(permuted[0][:, :5], np.asarray(words)[order], atol=1e-5)
    np.testing.assert_allclose(permuted[1], np.asarray(sentence)[order], atol=1e-5)


def test_unseen_words_and_empty_scenes_have_finite_features_and_gradients():
    def sum_features(words):
        return sum(x.sum() for x in apply_fusion(VICTR.encode(SCENES), words, roles=True))

    value, gradient = jax.value_and_grad(sum_features)(WORDS)
    assert np.isfinite(value) and np.isfinite(gradient).all()


@pytest.mark.parametrize(
    "pair",
    [
        (
            Scene(("dog", "cat"), (), ((0, "chase", 1),)),
            Scene(("dog", "cat"), (), ((1, "chase", 0),)),
        ),
        (Scene(("dog",)), Scene(("dog", "dog"))),
    ],
)
def test_only_roles_distinguish_direction_and_count(pair):
    def measure_difference(roles):
        first, second = (apply_fusion(VICTR.encode([scene] * 4), roles=roles)[1] for scene in pair)
        return np.abs(first - second).max()

    assert measure_difference(False) < 1e-5 and measure_difference(True) > 0.01


def test_unknown_compound_falls_back_to_its_head_and_copies_are_truncated_first():
    assert VICTR.encode_scene(Scene(("police dog",))) == VICTR.encode_scene(Scene(("dog",)))
    ids = np.reshape(VICTR.encode_scene(Scene(("dog",) * 19 + ("cat",))), (MAX_OBJECTS, -1))
    assert VICTR.word_ids["object"]["cat"] in ids[:, 1]
