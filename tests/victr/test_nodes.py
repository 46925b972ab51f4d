"""Tests that a caption's counts and relation reach the generator."""

import jax
import numpy as np
import pytest

import ufc_jax
from tests.helpers import NO_EVALS, make_smoke_config
from tests.victr.captions import ANIMALS, COUNT_WORDS, TEST_LAYOUTS, TRAIN_LAYOUTS, make_caption
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.gans.text_features import TextConditioner, TextFeatures
from ufc_jax.main import main
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.masking import sample_controls
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sequence import FIRST_CODE, SequenceSpec
from ufc_jax.victr.nodes import get_generator_tables, look_up_nodes, whiten_table
from ufc_jax.victr.parser.parsing import parse_scenes
from ufc_jax.victr.scene import Scene

SEQUENCE_SPEC = SequenceSpec(
    (2, 3), codebook_size=4, vocab_size=8, text_length=4, code_width=2, max_nodes=8
)


def render_layout(first, second, first_count, second_count, relation):
    """Returns an image with two rows of three cells, each filled from the left."""
    rows = [
        [ANIMALS[name]] * count + [(255, 255, 255)] * (3 - count)
        for name, count in ((first, first_count), (second, second_count))
    ]
    return np.uint8(rows if relation == "above" else rows[::-1]).repeat(4, 0).repeat(4, 1)


@pytest.fixture(scope="module")
def victr(victr_run):
    return ufc_jax.load_victr(victr_run)


def build_network():
    return UfcBert.from_config(
        make_smoke_config({"ufc_bert.victr": True, "precision": "float32"}), SEQUENCE_SPEC
    )


def embed_node_tokens(victr, captions):
    """Returns an untrained network's node embeddings, with identical text tokens for all."""
    network = build_network()
    tokens = TokenBatch(
        None, np.zeros((len(captions), 4), int), victr.encode(parse_scenes(captions))
    )
    frozen = network.make_blank_frozen() | {
        "scenes": {"tables": get_generator_tables(victr, SEQUENCE_SPEC.max_nodes)}
    }

    @jax.jit
    def embed_tokens(tokens, frozen):
        controls = network.pack_controls(SamplerInputs.from_tokens(SEQUENCE_SPEC, tokens))
        variables = {"params": network.init_params(jax.random.key(0)), "frozen": frozen}
        x = network.apply(variables, controls, method="embed_controls")
        return x * (controls.tokens >= SEQUENCE_SPEC.first_node_token)[..., None]

    return np.asarray(embed_tokens(tokens, frozen))


def test_node_embeddings_depend_on_counts_and_relation_but_not_on_phrasing(victr):
    others = "two dogs above a cat", "a dog below two cats", "two cats above a dog"
    paraphrase = "There is one puppy hovering over a pair of cats."
    first, same, *different = embed_node_tokens(
        victr, ["a dog above two cats", paraphrase, *others]
    )
    np.testing.assert_allclose(first, same, atol=1e-6)
    assert all(np.abs(first - x).max() > 0.5 * np.abs(first).max() for x in different)


def test_linear_probe_recovers_counts_and_relation_of_unseen_scenes(victr):
    layouts, train_count = TRAIN_LAYOUTS + TEST_LAYOUTS, len(TRAIN_LAYOUTS)
    x = embed_node_tokens(victr, [make_caption(*layout) for layout in layouts])
    x = x[:, 6:8].reshape(len(x), -1)  # the first two nodes
    for values in zip(*layouts, strict=True):
        labels = np.unique(values, return_inverse=True)[1]
        weights = np.linalg.lstsq(x[:train_count], np.eye(4)[labels[:train_count]], rcond=1e-4)[0]
        np.testing.assert_array_equal((x @ weights).argmax(1), labels)


def test_gan_sentence_features_bind_counts_to_objects(victr):
    ids = victr.encode(parse_scenes(["a dog above two cats", "two dogs above a cat", ""]))

    @jax.jit(static_argnums=0)
    def compute_features(count):
        nodes = look_up_nodes(get_generator_tables(victr, count), ids, count)
        text = TextFeatures(np.ones((3, 2, 8)), np.ones((3, 2), bool), np.ones((3, 8)), nodes=nodes)
        return TextConditioner(roles=True).init_with_output(jax.random.key(0), text)[0]

    text = compute_features(8)
    assert text.is_word.sum(1).tolist() == [5, 5, 2] and not text.sentence[2, 8:].any()
    assert np.abs(text.sentence[0] - text.sentence[1]).max() > 0.3
    np.testing.assert_allclose(compute_features(3).sentence, text.sentence, atol=1e-5)


def test_whitening_decorrelates_words_of_one_super_class(victr):
    table = whiten_table(victr.tables.objects)
    animals = table[[victr.word_ids["object"][name] for name in ANIMALS]]
    assert not table[0].any() and np.abs(animals @ animals.T - np.eye(4)).max() < 0.1


def test_words_without_an_embedding_are_reported(victr):
    scene = Scene(("wombat", "wombat", "kitten"), (), ((0, "chase", 2), (1, "sit over", 2)))
    assert victr.find_unknown_words(scene) == ["wombat", "chase"]


def test_nodes_are_dropped_with_the_text_and_half_of_captions_are_scrambled(victr):
    scene = victr.encode([Scene(("dog",) * 3)])[0]
    example = jax.device_put(TokenBatch(np.zeros(6, int), np.arange(4), scene))
    sample_tokens = jax.vmap(lambda key: sample_controls(key, example, build_network(), 0.0).tokens)
    tokens = np.asarray(jax.jit(sample_tokens)(jax.random.split(jax.random.key(0), 2000)))
    node_counts = (tokens >= SEQUENCE_SPEC.first_node_token).sum(1)
    is_unscrambled = (
        tokens[:, 2:6] == FIRST_CODE + SEQUENCE_SPEC.codebook_size + np.arange(4)
    ).all(1)
    assert {*node_counts.tolist()} == {0, 3} and not is_unscrambled[node_counts == 0].any()
    assert np.mean(node_counts > 0) == pytest.approx(0.75, abs=0.03)
    assert np.mean(is_unscrambled[node_counts > 0]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.optimized
def test_tiny_model_generates_unseen_layouts(tmp_path, capsys):
    settings = NO_EVALS | {"data.width": 12, "data.height": 8, "victr.review_every": 0}
    settings |= {"vqgan.steps": 150, "vqgan.adversarial_weight": 0, "vqgan.network.codes": 16}
    settings |= {"vqgan.network.encoder": "patches", "vqgan.checkpoint_every": 150}
    settings |= {"ufc_bert.steps": 600, "ufc_bert.batch_size": 32, "ufc_bert.victr": True}
    settings |= {"ufc_bert.checkpoint_every": 600, "ufc_bert.fidelity_weight": 0}
    settings |= {"ufc_bert.network.layers": 2, "autoregressive.enabled": False}
    config = make_smoke_config(
        settings | {"ufc_bert.control_length": 14, "ufc_bert.optimiser": "muon"}
    )
    data = {"train": [(render_layout(*layout), make_caption(*layout)) for layout in TRAIN_LAYOUTS]}
    model = ufc_jax.train(config, tmp_path / "run", data)

    def classify_cells(pixels):
        means = np.reshape(pixels, (-1, 2, 4, 3, 4, 1, 3)).mean((2, 4))
        return np.square(means - [*ANIMALS.values(), (255, 255, 255)]).sum(-1).argmin(-1)

    expected = classify_cells([render_layout(*layout) for layout in TEST_LAYOUTS])
    for count_words in (COUNT_WORDS, ("one", "a couple of", "3")):
        actual = classify_cells(
            model.generate([make_caption(*layout, count_words) for layout in TEST_LAYOUTS])
        )
        assert (actual == expected).all((1, 2)).mean() > 0.9

    arguments = [f"--model={tmp_path}/run", f"--out={tmp_path}/out", "--num=2"]
    assert main(["generate", *arguments, "--text=a wombat above a cat"]) == 0
    assert "no embedding for these words of a prompt: 'wombat'" in capsys.readouterr().err
    assert sorted(x.name for x in (tmp_path / "out").iterdir()) == [
        "0000-a-wombat-above-a-cat.graph.pdf",
        "0000-a-wombat-above-a-cat.png",
        "0001-a-wombat-above-a-cat.png",
    ]
