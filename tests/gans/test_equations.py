"""Compares the modules and losses with the papers' equations, written as plain loops."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

from ufc_jax.gans.attngan import WordAttention
from ufc_jax.gans.damsm import ImageFeatures, LstmTextEncoder, compute_damsm_losses
from ufc_jax.gans.discriminators import DiscriminatorLogits, compute_discriminator_loss
from ufc_jax.gans.dmgan import DynamicMemory
from ufc_jax.gans.layers import GeneratorBase, GeneratorConfig
from ufc_jax.gans.text_features import TextFeatures
from ufc_jax.nets.convolution import Halve

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
LENGTHS, GAMMAS = (5, 2, 3, 1), (4.0, 5.0, 10.0)
IS_WORD = np.arange(5) < np.array(LENGTHS)[:, None]
# The padding is nonzero, so that missing masking changes the results.
TEXT = TextFeatures(RNG.normal(size=(4, 5, 6)), IS_WORD, RNG.normal(size=(4, 6)))
REGIONS = RNG.normal(size=(4, 2, 3, 4))
IMAGE = ImageFeatures(RNG.normal(size=(4, 7, 6)), RNG.normal(size=(4, 6)))


def make_random_variables(init, *inputs):
    shapes = jax.eval_shape(init, KEY, *inputs)
    return jax.tree.map(lambda x: RNG.normal(size=x.shape).astype("f4") / 2, shapes)


def apply_with_random_params(module, *inputs):
    variables = make_random_variables(module.init, *inputs)
    return variables["params"], jax.jit(module.apply)(variables, *inputs)


def test_word_attention_matches_equations():
    params, (output, weights) = apply_with_random_params(WordAttention(), REGIONS, TEXT)
    for n, y, x in np.ndindex(REGIONS.shape[:3]):
        h, words = REGIONS[n, y, x], TEXT.words[n, : LENGTHS[n]] @ params["u"]["kernel"]
        beta = softmax([h @ e for e in words])
        context = sum(b * e for b, e in zip(beta, words, strict=True))
        np.testing.assert_allclose(output[n, y, x], [*h, *context], atol=1e-5)
        np.testing.assert_allclose(weights[n, y, x], np.pad(beta, (0, 5 - len(beta))), atol=1e-5)


def test_dynamic_memory_matches_equations():
    params, (output, _) = apply_with_random_params(DynamicMemory(), REGIONS, TEXT)

    def apply_dense(name, x):
        return x @ params[name]["kernel"] + params[name].get("bias", 0)

    def apply_dense_relu(name, x):
        return np.maximum(apply_dense(name, x), 0)

    for n, y, x in np.ndindex(REGIONS.shape[:3]):
        h, pooled, memory = REGIONS[n, y, x], REGIONS[n].mean((0, 1)), []
        for e in TEXT.words[n, : LENGTHS[n]]:
            g = expit(apply_dense("a", e) + apply_dense("b", pooled))
            memory.append(
                g * apply_dense_relu("m_w", e) + (1 - g) * apply_dense_relu("m_r", pooled)
            )
        alpha = softmax([apply_dense_relu("key", m) @ h for m in memory])
        o = sum(a * apply_dense_relu("value", m) for a, m in zip(alpha, memory, strict=True))
        r = expit(apply_dense("response", np.concatenate([o, h])))
        np.testing.assert_allclose(output[n, y, x], np.tile(r * o + (1 - r) * h, 2), atol=1e-5)


def compute_cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def compute_word_score(image_index, caption_index):
    words, regions = TEXT.words[caption_index, : LENGTHS[caption_index]], IMAGE.regions[image_index]
    weights = softmax(words @ regions.T, axis=0)
    contexts = [softmax(GAMMAS[0] * row) @ regions for row in weights]
    return logsumexp(GAMMAS[1] * np.array([*map(compute_cosine, contexts, words, strict=True)]))


def compute_sentence_score(image_index, caption_index):
    return compute_cosine(IMAGE.pooled[image_index], TEXT.sentence[caption_index])


@pytest.mark.parametrize("captions", [(0, 1, 2, 3), (0, 1, 0, 3), (2, 2, 2, 2)])
def test_damsm_losses_exclude_negatives_with_the_same_caption(captions):
    token_ids = np.stack([np.full(4, 7), captions], axis=1)
    losses = jax.jit(compute_damsm_losses)(TEXT, IMAGE, token_ids, GAMMAS)
    score_functions = {"word_loss": compute_word_score, "sentence_loss": compute_sentence_score}
    for name, score in score_functions.items():
        expected = 0
        for i in range(4):
            candidates = [j for j in range(4) if j == i or captions[j] != captions[i]]
            for scores in ([score(i, j) for j in candidates], [score(j, i) for j in candidates]):
                expected -= np.log(softmax(GAMMAS[2] * np.array(scores))[candidates.index(i)]) / 4
        assert losses[name] == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_discriminator_loss_ignores_mismatched_pairs_with_equal_captions():
    real = DiscriminatorLogits([np.zeros(2)], np.array([9.0, 0.0]))
    fake = DiscriminatorLogits([np.zeros(2)], np.zeros(2))
    masked_loss = compute_discriminator_loss(real, fake, np.array([False, True]))
    assert masked_loss == pytest.approx(2 * np.log(2))
    assert compute_discriminator_loss(real, fake, np.array([True, True])) > 3


def test_text_encoder_ignores_padding_and_accepts_empty_caption():
    encoder = LstmTextEncoder(9, 4, 6, 0.5)
    token_ids = np.array([[3, 1, -1, -1, -1], [-1] * 5, [2] * 5])
    variables = make_random_variables(lambda key: encoder.init(key, token_ids, False))
    encode = jax.jit(lambda token_ids: encoder.apply(variables, token_ids, False))
    with_padding, without_padding = encode(token_ids), encode(token_ids[:1, :2])
    words = without_padding.words[0]
    np.testing.assert_allclose(with_padding.words[0], np.pad(words, ((0, 3), (0, 0))), atol=1e-6)
    np.testing.assert_allclose(with_padding.sentence[0], [*words[1, :3], *words[0, 3:]], atol=1e-6)
    assert with_padding.is_word.sum(1).tolist() == [2, 1, 5]


def test_conditioning_augmentation_reports_the_kl_of_its_samples():
    class ConditioningAugmentation(GeneratorBase):
        @nn.compact
        def __call__(self, sentence, keys):
            return self.sample_condition(sentence, keys)

    module = ConditioningAugmentation(GeneratorConfig((16, 16), 4, 1, 1, 4, 3, True, "float32"))
    sentences, keys = np.tile(TEXT.sentence[0], (50_000, 1)), jax.random.split(KEY, 50_000)
    _, (samples, kl) = apply_with_random_params(module, sentences, keys)
    mean, variance = np.float64(samples).mean(0), np.float64(samples).var(0)
    assert kl == pytest.approx(np.mean(mean**2 + variance - 1 - np.log(variance)) / 2, rel=0.03)


def test_downsampling_equals_strided_convolution():
    x = RNG.normal(size=(2, 6, 4, 3)).astype("f4")
    params, y = apply_with_random_params(Halve(5, "float32", use_bias=False), x)
    kernel = params["Conv_0"]["kernel"].reshape(2, 2, 2, 2, 3, 5).swapaxes(1, 2).reshape(4, 4, 3, 5)
    x = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for i, j in np.ndindex(3, 2):
        window = x[:, 2 * i : 2 * i + 4, 2 * j : 2 * j + 4]
        np.testing.assert_allclose(y[:, i, j], np.tensordot(window, kernel, 3), atol=1e-5)
