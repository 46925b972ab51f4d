"""Whether UFC-BERT learns its tasks, on a dataset of solid colors."""

import numpy as np
import pytest
from PIL import Image

import ufc_jax
from tests.helpers import COLORS, classify_colors

pytestmark = pytest.mark.slow

PROMPTS = [f"a {color} ball on a table" for color in COLORS]
SOLID_IMAGES = [Image.new("RGB", (16, 16), color) for color in COLORS.values()]


def test_images_follow_the_text(toy):
    assert classify_colors(toy.generate(PROMPTS, num=4)) == np.repeat([*COLORS], 4).tolist()


def test_images_follow_a_reference_and_vary_without_one(toy):
    for color, image in zip(COLORS, SOLID_IMAGES, strict=True):
        assert classify_colors(toy.generate(references=[image], num=16)) == [color] * 16
    assert len({*classify_colors(toy.generate(num=64, sampler="guided"))}) > 2


def test_relevance_head_beats_random_guessing(toy):
    held_out = ufc_jax.read_log(toy.run.path, "ufc_bert")[-1]
    assert all(held_out[f"held_out/relevance_auc_{masked}"] > 0.9 for masked in (20, 50, 80))


def test_judge_prefers_the_matching_caption(toy):
    scores = toy.judge(np.repeat(PROMPTS, 4).tolist(), [*map(np.asarray, SOLID_IMAGES)] * 4)
    assert ((scores.relevance.reshape(4, 4) > 0.5) == np.eye(4)).all()
    assert scores.fidelity.shape == (16,) and 0 < scores.fidelity.min() <= scores.fidelity.max() < 1
    np.testing.assert_allclose(
        toy.judge(PROMPTS[0], SOLID_IMAGES * 4).relevance[:4], scores.relevance[:4], atol=1e-5
    )
