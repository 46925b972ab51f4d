"""Packed batches against padded ones, and the capacity that they are given."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from tests.helpers import make_smoke_config
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.nets.dropout import make_row_seeds
from ufc_jax.nets.transformer import TransformerConfig
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.pipeline.configs import load_config
from ufc_jax.training.gradient_accumulation import MicrobatchShape
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sampling.predictor import Predictor
from ufc_jax.ufc_bert.sequence import SequenceSpec
from ufc_jax.ufc_bert.training import UfcBertTrainer

LAYOUT = SequenceSpec(grid=(4, 4), codebook_size=32, vocab_size=20, text_length=6, code_width=8)
NETWORK = UfcBert(LAYOUT, TransformerConfig(layers=2, width=16, heads=2, dropout=0.1), "float32")
CONFIG = make_smoke_config({"ufc_bert.batch_size": 12, "ufc_bert.negative_share": 0.25})


class ShiftedLogits(UfcBert):
    def __call__(self, controls, target, seeds=None):
        prediction = super().__call__(controls, target, seeds)
        return prediction._replace(logits=jnp.roll(prediction.logits, 1, axis=1))


def make_tokens(layout, caption_lengths):
    rng, count = np.random.default_rng(0), len(caption_lengths)
    text = rng.integers(layout.vocab_size, size=(count, layout.text_length))
    text[np.arange(layout.text_length) >= caption_lengths[:, None]] = -1
    return TokenBatch(rng.integers(layout.codebook_size, size=(count, layout.target_length)), text)


@pytest.fixture(scope="module")
def variables():
    rng, shapes = np.random.default_rng(0), jax.eval_shape(NETWORK.init_params, jax.random.key(0))
    params = jax.tree.map(lambda x: jnp.float32(rng.normal(0, 0.3, x.shape)), shapes)
    return {"params": params, "frozen": {}}


@pytest.fixture(scope="module")
def batch():
    tokens, key = make_tokens(LAYOUT, np.arange(12) % 7), jax.random.key(0)
    batch = jax.jit(UfcBertTrainer.from_config(CONFIG, NETWORK).make_labeled_batch)(
        key, tokens, make_tokens(LAYOUT, np.arange(3))
    )
    return batch._replace(seeds=make_row_seeds(key, len(batch.codes)))


@pytest.fixture(scope="module")
def padded_result(variables, batch):
    """Equation 2 and its gradient, from every logit of one padded batch."""

    def compute_loss(params):
        target = jnp.where(batch.mask, -1, batch.codes)
        logits, *estimates = NETWORK.apply({"params": params}, batch.controls, target, batch.seeds)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.codes)
        loss = losses[:12].mean(where=batch.mask[:12])
        for logit, weight in zip(estimates, (batch.relevance, batch.fidelity), strict=True):
            losses = optax.sigmoid_binary_cross_entropy(logit, weight > 0)
            loss += 0.5 * jnp.mean(abs(weight) * losses)
        return loss

    loss, grads = jax.jit(jax.value_and_grad(compute_loss))(variables["params"])
    return float(loss), ravel_pytree(grads)[0]


def compute_packed_result(network, variables, batch, shape):
    with jax.set_mesh(make_mesh(0)):
        compute = jax.jit(
            partial(UfcBertTrainer.from_config(CONFIG, network).compute_gradients, shape=shape)
        )
        grads, scalars = compute(variables, batch)
    return float(scalars["loss"]), ravel_pytree(grads)[0]


@pytest.mark.parametrize(
    "shape",
    [MicrobatchShape(18, (512, 160), 1), MicrobatchShape(8, (128, 32), 1)],
    ids=["one microbatch", "both capacities overflow"],
)
def test_packed_and_padded_batches_give_the_same_loss_and_gradients(
    shape, variables, batch, padded_result
):
    loss, grads = compute_packed_result(NETWORK, variables, batch, shape)
    assert loss == pytest.approx(padded_result[0], rel=1e-5)
    np.testing.assert_allclose(grads, padded_result[1], atol=1e-5)


def test_gpu_arithmetic_gives_the_same_gradients(variables, batch, padded_result, fake_gpu):
    network, expected = NETWORK.clone(dtype="bfloat16"), padded_result[1]
    _, grads = compute_packed_result(network, variables, batch, MicrobatchShape(12, (192, 128), 3))
    assert 1e-4 < np.linalg.norm(grads - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize("network_type", [UfcBert, ShiftedLogits])
def test_guidance_in_one_batch_equals_two_forward_passes(network_type, variables):
    network = network_type(LAYOUT, NETWORK.transformer_config, "float32")
    tokens = make_tokens(LAYOUT, np.array([6, 2, 0]))
    inputs, targets = SamplerInputs.from_tokens(LAYOUT, tokens), tokens.codes - 16

    def predict_in_one_batch(controls, negative, target):
        predictor = Predictor(network, variables, controls, negative)
        encodings = predictor.encode_with_negative(target[None])
        return [predictor.compute_logits(x.features)[0] for x in encodings]

    @jax.jit
    def predict_both_ways(inputs):
        both = network.pack_controls(inputs), network.pack_negative_controls(inputs)
        expected = [network.apply(variables, controls, targets).logits for controls in both]
        return jax.vmap(predict_in_one_batch)(*both, targets), expected

    np.testing.assert_allclose(*predict_both_ways(inputs), atol=1e-5)


M2C_CONFIG = load_config("m2c", ["--config.ufc_bert.accumulate=8"])
M2C_LAYOUT = dataclasses.replace(LAYOUT, grid=(16, 16), text_length=50)


@pytest.mark.parametrize("caption_length", [5, 50])
def test_m2c_capacity_holds_its_rows_with_little_padding(caption_length, fake_gpu):
    config, caption_lengths = M2C_CONFIG, np.full(512, caption_length)
    trainer = UfcBertTrainer.from_config(
        config, UfcBert.from_config(config, M2C_LAYOUT), caption_lengths
    )
    tokens = make_tokens(M2C_LAYOUT, caption_lengths)
    batch = jax.jit(trainer.make_labeled_batch)(
        jax.random.key(0), tokens, jax.tree.map(lambda x: x[:128], tokens)
    )
    shape = trainer.compute_microbatch_shape(len(batch.codes))
    assert 0 < shape.compute_padding_fraction(256 + batch.controls.lengths) < 0.05
    assert (
        0.6 < batch.mask[:512].sum() / (shape.expected_microbatch_count * shape.capacities[1]) < 1
    )
