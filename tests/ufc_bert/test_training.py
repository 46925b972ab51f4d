from functools import partial
from itertools import pairwise

import jax
import numpy as np
import pytest
from scipy.special import log_expit, log_softmax

from tests.helpers import make_smoke_config
from ufc_jax import Sampler
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.pipeline.configs import load_config
from ufc_jax.ufc_bert.eval import compute_auc
from ufc_jax.ufc_bert.sequence import FIRST_CODE
from ufc_jax.ufc_bert.training import UfcBertTrainer

BATCH_SIZE = 256


@pytest.fixture(scope="module")
def batch(model):
    """Real codes lie below 32 and generated ones above. Examples 2i and 2i + 1 share a caption."""
    config = make_smoke_config({"ufc_bert.batch_size": BATCH_SIZE, "ufc_bert.negative_share": 1.0})
    config.ufc_bert.hard_negatives = 0.0
    trainer, rng = UfcBertTrainer.from_config(config, model.network), np.random.default_rng(0)
    text = np.pad(np.arange(BATCH_SIZE)[:, None] // 2, ((0, 0), (0, 7)), constant_values=-1)
    real, generated = (
        TokenBatch(rng.integers(low, low + 32, (BATCH_SIZE, 16)), text) for low in (0, 32)
    )
    rows = jax.device_get(jax.jit(trainer.make_labeled_batch)(jax.random.key(0), real, generated))
    groups = [
        jax.tree.map(lambda x, i=i: x[i * BATCH_SIZE : (i + 1) * BATCH_SIZE], rows)
        for i in range(3)
    ]
    return trainer, rows, *groups


def test_negatives_reuse_the_positives_masks_and_have_no_token_loss(batch):
    *_, real, swapped, generated = batch
    for negatives in (swapped, generated):
        np.testing.assert_array_equal(negatives.mask, real.mask)
        assert not negatives.msm.any()


def test_estimator_labels_are_correct(batch):
    *_, real, swapped, generated = batch
    is_visible, has_control = ~real.mask.all(1), (real.controls.tokens >= FIRST_CODE).any(1)
    other_caption = np.arange(BATCH_SIZE) % 2 == 1
    np.testing.assert_array_equal(swapped.controls.tokens, np.roll(real.controls.tokens, -1, 0))
    np.testing.assert_array_equal(real.relevance > 0, is_visible & has_control)
    np.testing.assert_array_equal(
        swapped.relevance < 0, is_visible & np.roll(has_control, -1) & other_caption
    )
    np.testing.assert_array_equal(real.fidelity > 0, is_visible)
    np.testing.assert_array_equal(generated.fidelity < 0, is_visible)
    assert not generated.relevance.any() and not swapped.fidelity.any()


def test_hard_negative_has_the_most_similar_unequal_caption(model):
    settings = {"ufc_bert.batch_size": 64, "ufc_bert.negative_share": 0.25}
    config = make_smoke_config(
        settings | {"ufc_bert.hard_negatives": 1.0, "ufc_bert.caption_noise": 0}
    )
    rng = np.random.default_rng(0)
    kinds, colors = np.arange(64) % 4, 4 + rng.integers(2, size=64)
    text = np.pad(np.stack([kinds, 10 + kinds, colors], 1), ((0, 0), (0, 5)), constant_values=-1)
    real = TokenBatch(rng.integers(64, size=(64, 16)), text)
    rows = jax.jit(UfcBertTrainer.from_config(config, model.network).make_labeled_batch)(
        jax.random.key(0), real, None
    )
    swapped_text = rows.controls.tokens[64:80, 2:5] - FIRST_CODE - model.layout.codebook_size
    assert (swapped_text[:, :2] == text[:16, :2]).all() and (
        swapped_text[:, 2] == 9 - colors[:16]
    ).all()
    np.testing.assert_array_equal(rows.relevance[64:80] < 0, ~rows.mask[:16].all(1))


def test_references_of_a_generated_image_come_from_its_codes(batch):
    codes = batch[-1].controls.tokens - FIRST_CODE
    assert ((codes >= 32) & (codes < 64)).any() and not ((codes >= 0) & (codes < 32)).any()


def test_loss_equals_equation_2(batch, model):
    trainer, rows, real, *_ = batch
    target = np.where(rows.mask, -1, rows.codes)
    outputs = jax.jit(model.network.apply)(model.variables, rows.controls, target)
    logits, relevance, fidelity = map(np.asarray, outputs)

    def compute_balanced_loss(logit, label):
        return -(log_expit(logit[label > 0]).mean() + log_expit(-logit[label < 0]).mean()) / 2

    log_probs = np.take_along_axis(log_softmax(logits[:BATCH_SIZE], -1), real.codes[..., None], -1)
    estimators = compute_balanced_loss(relevance, rows.relevance) + compute_balanced_loss(
        fidelity, rows.fidelity
    )
    shape = trainer.compute_microbatch_shape(len(rows.codes))
    compute_loss = jax.jit(partial(trainer.compute_loss, shape=shape))
    loss, _ = compute_loss(model.variables["params"], model.variables["frozen"], rows)
    assert loss == pytest.approx(-log_probs[real.mask].mean() + 0.5 * estimators, rel=1e-3)


def test_paper_configs_have_its_sampler_and_no_caption_noise():
    for config in (load_config(name, []) for name in ("m2c", "celeba")):
        assert Sampler(**config.sampler) == Sampler() and not config.ufc_bert.caption_noise


def test_auc_matches_a_worked_example():
    assert compute_auc(np.array([3, 2]), np.array([1, 2, 4])) == pytest.approx(3.5 / 6)


def test_negative_bank_is_refreshed_only_on_schedule(model):
    trainer = UfcBertTrainer.from_config(make_smoke_config(), model.network)
    real = model.tokens(["cat"], 8)._replace(codes=np.zeros((8, 16), np.int32))
    with jax.set_mesh(make_mesh(0)):
        state, banks = jax.jit(trainer.init_state)(jax.random.key(0)), []
        step = jax.jit(partial(trainer.train_step, True))
        for index in range(9):  # with another caption at each step
            real = real._replace(text=np.full_like(real.text, index))
            state, _ = step(model.variables["frozen"], state, real, jax.random.key(index), 1e-3)
            banks.append(jax.device_get(state.aux["bank"]))
    assert [bank["text"][0, 0] for bank in banks] == [0] * 4 + [4] * 4 + [8]
    assert [(a["codes"] != b["codes"]).any() for a, b in pairwise(banks)] == 2 * [0, 0, 0, 1]
    assert all(bank["codes"].min() >= 0 and bank["codes"].any() for bank in banks)
