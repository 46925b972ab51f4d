from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.nets.transformer import TransformerConfig
from ufc_jax.ufc_bert.controls.references import sample_references
from ufc_jax.ufc_bert.masking import add_caption_noise, sample_controls, sample_mask
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sequence import FIRST_CODE, SequenceSpec

LAYOUT = SequenceSpec(grid=(8, 6), codebook_size=48, vocab_size=50, text_length=4, code_width=8)
NETWORK = UfcBert(LAYOUT, TransformerConfig(layers=1, width=8, heads=1, dropout=0), "float32")
CODES, TEXT, SAMPLE_COUNT = jnp.arange(48), np.array([1, 2, 3, -1]), 20_000


def sample_many(function):
    return jax.device_get(
        jax.jit(jax.vmap(function))(jax.random.split(jax.random.key(0), SAMPLE_COUNT))
    )


@pytest.fixture(scope="module")
def masks():
    return sample_many(partial(sample_mask, grid=LAYOUT.grid))


def test_mask_strategies_have_the_papers_probabilities(masks):
    np.testing.assert_allclose(
        np.bincount(masks[1]) / SAMPLE_COUNT, [0.7, 0.1, 0.1, 0.1], atol=0.01
    )


def test_each_strategy_masks_its_region(masks):
    random, everything, inside, outside = (masks[0][masks[1] == i] for i in range(4))
    np.testing.assert_allclose(np.bincount(random.sum(1))[1:] / len(random), 1 / 48, atol=0.005)
    np.testing.assert_allclose(random.mean(0), 24.5 / 48, atol=0.02)
    assert everything.all()
    for boxes in (inside, ~outside):
        regions = {ndimage.label(mask.reshape(8, 6))[1] for mask in boxes}
        assert regions == {1, 2, 3}


def test_control_mixes_have_the_papers_probabilities():
    tokens = sample_many(
        lambda k: sample_controls(k, TokenBatch(CODES, TEXT), NETWORK, noise=0.3)
    ).tokens
    text = (tokens >= FIRST_CODE + 48).any(1)
    visual = ((tokens >= FIRST_CODE) & (tokens < FIRST_CODE + 48)).any(1)
    mixes = [text & visual, text & ~visual, ~text & visual, ~text & ~visual]
    np.testing.assert_allclose(np.mean(mixes, 1), [0.20, 0.55, 0.20, 0.05], atol=0.01)


def test_references_are_one_to_three_slices_of_the_target():
    references = sample_many(lambda key: sample_references(key, LAYOUT, CODES))
    is_used = references[:, :, 0, 0] >= 0
    np.testing.assert_allclose(
        np.bincount(is_used.sum(1)) / SAMPLE_COUNT, [0, 1 / 3, 1 / 3, 1 / 3], atol=0.015
    )
    sizes = set()
    for reference in references[is_used][:2000]:
        top, left = divmod(reference[0, 0], 6)
        rows, columns = (reference[:, 0] >= 0).sum(), (reference[0] >= 0).sum()
        expected = np.arange(48).reshape(8, 6)[top : top + rows, left : left + columns]
        assert reference[reference >= 0].tolist() == expected.ravel().tolist()
        sizes.add((rows, columns))
    assert sizes == {(rows, columns) for rows in (1, 2, 3, 4) for columns in (1, 2, 3)}


def test_caption_noise_leaves_most_captions_unchanged_and_none_empty():
    noisy = sample_many(lambda key: add_caption_noise(key, TEXT, 50, 0.05))
    assert (noisy == TEXT).all(1).mean() == pytest.approx(0.95**6, abs=0.015)
    assert (noisy[:, 0] >= 0).all()
