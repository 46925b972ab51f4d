import dataclasses

import jax
import numpy as np

from ufc_jax.data.token_cache import TokenBatch, pad_sequences
from ufc_jax.nets.transformer import TransformerConfig
from ufc_jax.pipeline.configs import load_config
from ufc_jax.ufc_bert import sequence
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sequence import (
    EOT,
    EOV,
    FDL,
    PAD,
    REL,
    SEP,
    ControlSequence,
    SequenceSpec,
    make_sequence_spec,
)
from ufc_jax.vqgan.config import VqganConfig

LAYOUT = SequenceSpec(grid=(4, 4), codebook_size=100, vocab_size=50, text_length=3, code_width=8)
TEXT = np.array([1, 2, -1])
REFERENCES = np.array([[[10, 11], [-1, -1]], [[20, -1], [21, -1]], [[-1, -1], [-1, -1]]])
NETWORK = UfcBert(LAYOUT, TransformerConfig(layers=1, width=8, heads=1, dropout=0), "float32")


@jax.jit
def pack_controls(text, references):
    return NETWORK.pack_example({sequence.TEXT: text, "references": references})


def test_tokens_are_in_the_order_of_section_3_3():
    tokens, positions, _ = pack_controls(TEXT, REFERENCES)
    assert tokens.tolist() == [REL, FDL, 108, 109, EOT, 17, 18, SEP, 27, 28, EOV] + 10 * [PAD]
    assert positions[:11].tolist() == [0, 0, 1, 2, 0, 4, 5, 0, 8, 10, 0]


def test_unconditional_controls_equal_dropped_controls():
    expected = pack_controls(np.full(3, -1), np.full((3, 2, 2), -1))
    inputs = SamplerInputs.from_tokens(LAYOUT, TokenBatch(None, TEXT[None]))
    actual = jax.jit(NETWORK.pack_negative_controls)(inputs)
    np.testing.assert_array_equal(actual.tokens[0], expected.tokens[:4])
    np.testing.assert_array_equal(actual.positions[0], expected.positions[:4])


def test_trimming_removes_only_padding():
    layout = dataclasses.replace(LAYOUT, text_length=50)
    tokens = TokenBatch(None, pad_sequences([range(17), [3]], 50))
    inputs = SamplerInputs.from_tokens(layout, tokens).with_feature("references", REFERENCES)
    pack = jax.jit(NETWORK.clone(layout=layout).pack_controls)
    full, trimmed = pack(inputs), pack(inputs.trim_padding())
    assert trimmed.tokens.shape == (2, layout.get_control_length(3) - 50 + 32)
    for actual, expected in zip(trimmed[:2], full[:2], strict=True):
        np.testing.assert_array_equal(actual[trimmed.tokens != PAD], expected[full.tokens != PAD])


def test_window_holds_the_neighbors_of_each_code():
    windows = LAYOUT.extract_windows(np.arange(16)[None])[0]
    assert windows[5].tolist() == [0, 1, 2, 4, 5, 6, 8, 9, 10]
    assert windows[7].tolist() == [2, 3, -1, 6, 7, -1, 10, 11, -1]


def test_longest_controls_fit_exactly():
    tokens = pack_controls(np.ones(3, int), np.ones((3, 2, 2), int)).tokens
    assert (tokens[-1], int((tokens == SEP).sum())) == (EOV, 2)


def test_padding_changes_no_prediction(model):
    target = np.tile(np.arange(-1, 15), (2, 1))
    tokens = np.tile([REL, FDL, 90, EOT, EOV, PAD, PAD], (2, 1))
    positions = np.array([[0, 0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 5, 9]])
    predict = jax.jit(model.network.apply)
    for output in predict(model.variables, ControlSequence(tokens, positions), target):
        np.testing.assert_allclose(output[0], output[1], atol=1e-6)


def test_m2c_has_the_papers_305m_parameters_apart_from_the_text_embedding():
    config = load_config("m2c", [])
    network = UfcBert.from_config(
        config,
        make_sequence_spec(config, VqganConfig.from_settings(config.vqgan.network), vocab_size=0),
    )
    params = jax.eval_shape(network.init_params, jax.random.key(0))
    assert network.layout.grid == (16, 16)
    assert abs(sum(x.size for x in jax.tree.leaves(params)) / 305e6 - 1) < 0.02
