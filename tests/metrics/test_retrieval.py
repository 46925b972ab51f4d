import numpy as np
import pytest

from ufc_jax.metrics import r_precision


def test_r_precision_is_the_expectation_over_99_sampled_captions():
    rng = np.random.default_rng(0)
    captions = rng.normal(size=(600, 8)) * rng.uniform(0.1, 9, (600, 1))
    normalized = captions / np.linalg.norm(captions, axis=1, keepdims=True)
    images, hits = normalized + rng.normal(size=(600, 8)) / 4, []
    for index in [*range(600)] * 20:
        candidates = [*rng.choice(np.delete(np.arange(600), index), 99, replace=False), index]
        hits.append((normalized[candidates] @ images[index]).argmax() == 99)
    assert 0.2 < np.mean(hits) < 0.8
    texts = [*map(str, range(600))]
    assert r_precision(images, captions, texts) == pytest.approx(np.mean(hits), abs=0.01)


def test_duplicate_caption_is_not_a_negative_and_a_tie_is_a_miss():
    vectors = np.array([[1, 0], [1, 0], [0, 1]])
    assert r_precision(vectors, vectors, ["cat", "cat", "dog"]) == 1
    assert r_precision(vectors, vectors, ["cat", "cow", "dog"]) == pytest.approx(1 / 3)
