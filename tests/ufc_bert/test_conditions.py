"""How a `Condition` reads a value from Python, from a flag and from a dataset column."""

from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.helpers import make_smoke_config
from ufc_jax import UserError
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.nets.transformer import TransformerConfig
from ufc_jax.ufc_bert.conditions import Condition
from ufc_jax.ufc_bert.hook_types import Generation
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sequence import SequenceSpec

CONFIG = make_smoke_config()
LAYOUT = SequenceSpec((4, 4), 8, vocab_size=8, text_length=2, code_width=8, stride=4)
NETWORK = UfcBert(LAYOUT, TransformerConfig(layers=1, width=8, heads=1, dropout=0), "float32")


class Brightest(Condition):
    parse = int

    @staticmethod
    def draw(pixels, rng):
        return np.int32(pixels.mean((0, 1)).argmax())

    @nn.compact
    def __call__(self, x):
        return nn.Embed(3, self.width)(x)[:, None]


class Season(Condition):
    choices, required_columns = ("summer", "winter"), ("season",)


class Price(Condition):
    required_columns = ("price",)

    @staticmethod
    def parse(text):
        return float(text) / 100


class Position(Condition):
    input_shape, required_columns = (2,), ("position",)


def load_value(control, value):
    generation = Generation(SimpleNamespace(config=CONFIG), (16, 16), "crop")
    return control.load_value(control.parse_value(value), generation)


@pytest.mark.parametrize(
    ("control", "values", "expected"),
    [
        (Brightest, [2, "2", np.int64(2)], np.int32(2)),
        (Season, ["winter"], np.int32(1)),
        (Price, [50, "50", 50.0], np.float32(0.5)),
        (Position, [[1, 2], np.array([1.0, 2.0])], np.float32([1, 2])),
    ],
)
def test_python_flag_and_column_values_give_the_same_input(control, values, expected):
    arrays = [load_value(control, value) for value in values]
    for column in control.required_columns:
        arrays += [control.make_training_input({column: x}, None, CONFIG) for x in values]
    for array in arrays:
        np.testing.assert_array_equal(array, expected, strict=True)
    blank = control.make_blank_input(LAYOUT)
    assert (blank.shape, blank.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize(
    ("control", "value", "message"),
    [
        (Brightest, 1.5, "brightest cannot be 1.5"),
        (Brightest, 2**40, "must be finite int32"),
        (Brightest, [1, 2], r"must have shape \(\), got \(2,\)"),
        (Season, "spring", "season must be one of"),
        (Price, "nan", "must be finite"),
        (Position, 1, r"must have shape \(2,\), got \(\)"),
        (Position, "left", "position cannot be 'left'"),
    ],
)
def test_invalid_value_raises_user_error(control, value, message):
    with pytest.raises(UserError, match=message):
        load_value(control, value)


def test_negative_index_raises_user_error():
    with pytest.raises(UserError, match="brightest must be 0 or more"):
        load_value(Brightest, -1)


def test_index_beyond_the_embedding_table_raises_user_error():
    variables = Brightest.make_module(NETWORK).init(jax.random.key(0), np.zeros(1, np.int32))
    params = {"condition_brightest": variables["params"]}
    model = SimpleNamespace(network=NETWORK, variables={"params": params})
    generation = Generation(model, (16, 16), "crop")
    inputs = SamplerInputs.from_tokens(LAYOUT, TokenBatch(None, np.zeros((3, 2), int)))
    feature = Brightest.prepare_inputs(np.int32(2), generation, inputs).features["brightest"]
    assert feature.value.tolist() == [2] * 3 and feature.is_present.all()
    with pytest.raises(UserError, match="brightest=3 is outside the range"):
        Brightest.prepare_inputs(np.int32(3), generation, inputs)
