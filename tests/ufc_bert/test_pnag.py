import dataclasses
import math
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from ufc_jax import SAMPLERS, Sampler, UserError
from ufc_jax.config import defaults
from ufc_jax.ufc_bert.network import EncoderOutput
from ufc_jax.ufc_bert.sampling.function_sampling import decode_with_function
from ufc_jax.ufc_bert.sampling.pnag import decode_pnag, get_chosen_codes, sample_masks
from ufc_jax.ufc_bert.sampling.samplers import make_guided_sampler, make_mnag_sampler, make_sampler

GRID_SHAPE, TOKEN_COUNT, CODE_COUNT = (4, 5), 20, 6
ALL_FREE = np.full(TOKEN_COUNT, -1)
rng = np.random.default_rng(0)
LOGITS = rng.standard_normal((TOKEN_COUNT, CODE_COUNT + 1, TOKEN_COUNT * CODE_COUNT), "f4") / 3
SCORES = rng.standard_normal((TOKEN_COUNT, CODE_COUNT + 1, 2), "f4") / 3


def encode_by_lookup(targets, xp=jnp):
    """A fake network whose features are its logits. Every output depends on every input."""
    logits = xp.asarray(LOGITS)[np.arange(TOKEN_COUNT), targets].sum(1)
    scores = xp.asarray(SCORES)[np.arange(TOKEN_COUNT), targets].sum(1)
    return EncoderOutput(logits.reshape(-1, TOKEN_COUNT, CODE_COUNT), scores[:, 0], scores[:, 1])


def encode_negative(targets, xp=jnp):
    return encode_by_lookup(targets[:, ::-1], xp)


def make_fake_predictor(encode=encode_by_lookup):
    return SimpleNamespace(
        grid_shape=GRID_SHAPE,
        encode=encode,
        encode_negative=encode_negative,
        encode_with_negative=lambda targets: (encode(targets), encode_negative(targets)),
        compute_logits=lambda features: features,
    )


def decode_as_in_paper(key, preserved, sigma, sampler):
    """Section 3.5 in plain Python. It shares only its random numbers with `decode_pnag`."""
    free_indices = [i for i in range(TOKEN_COUNT) if preserved[i] < 0]
    codes, probabilities = list(preserved), [1.0] * TOKEN_COUNT
    history, best_score, best_iteration, last = [], 0.0, 1, sampler.iterations
    alpha, beta = Fraction(str(sampler.first_ratio)), Fraction(str(sampler.last_ratio))
    mask_key, sample_key = jax.random.split(key)
    for iteration in range(1, last + 1):
        candidates = [codes]
        if iteration > 1:
            ratio = beta + Fraction(last - iteration, last - 1) * (alpha - beta)
            mask_count, candidates = math.ceil(len(free_indices) * ratio), []
            special_weights = {"softmax": softmax(probabilities), "fixed order": 1}
            weights = special_weights.get(sampler.keep, probabilities)
            key = jax.random.fold_in(mask_key, 0 if sampler.keep == "fixed order" else iteration)
            for noise in np.asarray(jax.random.gumbel(key, (sampler.candidates, TOKEN_COUNT))):
                priorities = np.multiply(weights, np.exp(noise * (sampler.keep != "most probable")))
                masked = sorted(free_indices, key=priorities.__getitem__)[:mask_count]
                candidates.append([-1 if i in masked else codes[i] for i in range(TOKEN_COUNT)])
        logits, relevance, fidelity = encode_by_lookup(np.array(candidates), np)
        scores = sigma * expit(relevance) + (1 - sigma) * expit(fidelity)
        best, key = scores.argmax(), jax.random.fold_in(sample_key, iteration)
        codes, noise = list(candidates[best]), np.asarray(jax.random.gumbel(key, logits.shape[1:]))
        unguided = softmax(logits, axis=-1)
        negative_logits = encode_negative(np.array(candidates), np).features
        logits = (1 + sampler.guidance) * logits - sampler.guidance * negative_logits
        logits[unguided < sampler.min_p * unguided.max(-1, keepdims=True)] = -np.inf
        for i in range(TOKEN_COUNT):
            if codes[i] < 0:
                codes[i] = (logits[best, i] / sampler.temperature + noise[i]).argmax()
                probabilities[i] = softmax(logits[best, i])[codes[i]]
        history.append(codes)
        if iteration > 1 and (scores[best] > best_score or not sampler.patience):
            best_score, best_iteration = scores[best], iteration
        if sampler.patience and iteration - best_iteration == sampler.patience:
            break
    return history, best_iteration


def make_batch_decoder(sampler, encode=encode_by_lookup):
    predictor = make_fake_predictor(encode)
    return jax.vmap(partial(decode_pnag, predictor, sampler, guidance_scale=sampler.guidance))


def make_keys(count):
    return jax.random.split(jax.random.key(0), count)


def decode_batch(sampler, preserved, has_controls=True, encode=encode_by_lookup):
    decode, count = jax.jit(make_batch_decoder(sampler, encode)), len(preserved)
    return decode(make_keys(count), preserved, np.broadcast_to(has_controls, count))


@pytest.mark.parametrize(
    "sampler",
    [
        Sampler(),
        Sampler(keep="softmax", temperature=0.7, guidance=1),
        make_mnag_sampler(),
        make_guided_sampler(4, min_p=0.2),
    ],
)
def test_jitted_loop_equals_the_papers_algorithm(sampler):
    preserved_fractions = np.array([0, 0, 0, 0, 0.3, 0.5, 0.9, 1])[:, None]
    is_preserved = rng.random((8, TOKEN_COUNT)) < preserved_fractions
    preserved = np.where(is_preserved, rng.integers(0, CODE_COUNT, (8, TOKEN_COUNT)), -1)
    has_controls = np.arange(8) % 3 > 0
    trace = jax.device_get(decode_batch(sampler, preserved, has_controls))
    for i, key in enumerate(make_keys(8)):
        history, chosen = decode_as_in_paper(key, preserved[i], 0.5 * has_controls[i], sampler)
        assert trace.codes[i, : trace.iteration_count[i]].tolist() == history
        assert trace.chosen_index[i] + 1 == chosen
    assert len(set(trace.iteration_count.tolist())) > 1 or not sampler.patience


def test_best_of_returns_the_finished_image_with_the_highest_score():
    single_run = make_guided_sampler(3)
    trace = decode_batch(make_guided_sampler(3, best_of=3), np.tile(ALL_FREE, (4, 1)))
    for key, actual in zip(make_keys(4), get_chosen_codes(trace).tolist(), strict=True):
        run_keys = jax.random.split(key, 3)
        finished = [decode_as_in_paper(x, ALL_FREE, 0.5, single_run)[0][-1] for x in run_keys]
        scores = expit(encode_by_lookup(np.array(finished), np)[1:]).sum(0)
        assert actual == finished[scores.argmax()]


def test_each_example_stops_when_its_score_stalls():
    def encode(targets):
        # The score rises as fewer tokens are masked, unless the first token is 1.
        score = jnp.where(targets[:, 0] == 1, 0.0, (targets >= 0).mean(1))
        return EncoderOutput(jnp.zeros((*targets.shape, CODE_COUNT)), score, score)

    preserved = np.tile(ALL_FREE, (2, 1))
    preserved[:, 0] = [1, 0]
    trace = decode_batch(Sampler(), preserved, encode=encode)
    assert trace.iteration_count.tolist() == [5, 10]
    assert (trace.chosen_index + 1).tolist() == [2, 10]


def test_batch_is_one_while_loop():
    arguments = make_keys(4), np.tile(ALL_FREE, (4, 1)), np.ones(4, bool)
    assert str(jax.make_jaxpr(make_batch_decoder(Sampler()))(*arguments)).count("while[") == 1


def test_tokens_stay_unmasked_in_proportion_to_their_probability():
    probabilities, sampler = np.array([[0.1, 0.2, 0.7]]), Sampler(2, 20_000, last_ratio=2 / 3)
    sample = jax.jit(partial(sample_masks, sampler))
    masks = sample(jax.random.key(0), 2, probabilities, np.ones(3, bool))
    np.testing.assert_allclose((~masks).mean(0), probabilities[0], atol=0.01)


def get_masks(sampler, is_free=ALL_FREE < 0):
    """Returns each iteration's first mask, as [iterations, rows, columns]."""
    sample = partial(sample_masks, sampler, jax.random.key(0))
    iterations = np.arange(sampler.iterations) + 1
    masks = jax.jit(jax.vmap(lambda x: sample(x, jnp.ones(GRID_SHAPE), is_free)))(iterations)
    return np.asarray(masks)[:, 0].reshape(-1, *GRID_SHAPE)


def test_schedule_function_replaces_only_the_schedule():
    sampler = make_guided_sampler(4, schedule=lambda progress: jnp.cos(progress * jnp.pi / 2))
    masks = get_masks(sampler)
    assert masks.sum((1, 2)).tolist() == [20, 19, 15, 8]
    assert (masks[1:] <= masks[:-1]).all()  # the order is still fixed


def test_keep_function_replaces_only_the_order():
    def rank_left_columns_first(probabilities, noise):
        return -jnp.indices(probabilities.shape)[1]

    masks = get_masks(dataclasses.replace(make_guided_sampler(5), keep=rank_left_columns_first))
    assert masks.all(1).tolist() == masks.any(1).tolist() == np.triu(np.ones((5, 5))).tolist()


def test_invalid_priorities_and_ratios_never_mask_preserved_tokens():
    is_free = np.arange(TOKEN_COUNT) >= 10
    sampler = Sampler(2, keep=lambda _, noise: noise * jnp.nan, schedule=lambda _: 2.0)
    assert (get_masks(sampler, is_free).reshape(2, -1) == is_free).all()
    with pytest.raises(UserError, match=r"shape \(4, 5\), not \(20,\)"):
        get_masks(Sampler(keep=lambda _, noise: noise.ravel()))


@pytest.fixture
def stripes_sampler(monkeypatch):
    def fill_stripes(predict, key, preserved, grid_shape, period=2, scale=1.0, axis=0):
        return jnp.indices(grid_shape)[axis].ravel() % period

    monkeypatch.setitem(SAMPLERS, "stripes", fill_stripes)


@pytest.mark.usefixtures("stripes_sampler")
def test_function_receives_the_grid_shape_and_its_settings():
    sampler = make_sampler("stripes:period=3, axis=1,scale=2")
    trace = decode_with_function(make_fake_predictor(), sampler, None, ALL_FREE, 0)
    assert trace.codes.tolist() == [[0, 1, 2, 0, 1] * 4]


def test_settings_after_a_name_replace_fields():
    actual = make_sampler("pnag:candidates=10,keep=most probable,guidance=1", guidance=2)
    assert actual == Sampler(candidates=10, keep="most probable", guidance=2)


@pytest.mark.usefixtures("stripes_sampler")
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pnag:candidates=0", "candidates must be"),
        ("pnag:keep=best", "keep must be"),
        ("pnag:temperature=0", "temperature must be"),
        ("pnag:iterations=2.5", "iterations takes a value like"),
        ("pnag:steps=3", "no setting 'steps'"),
        ("stripes:period=many", "period takes a value like 2, not 'many'"),
        ("stripes:grid_shape=(1,2)", r"settings are \['period', 'scale', 'axis'\]"),
    ],
)
def test_invalid_setting_is_named(text, cause):
    with pytest.raises(UserError, match=cause):
        make_sampler(text)


def test_schedule_must_be_a_function():
    with pytest.raises(UserError, match="schedule must be a function"):
        Sampler(schedule="cosine")


def test_default_config_has_the_balanced_sampler():
    assert Sampler(**defaults().sampler) == SAMPLERS["balanced"]
    assert 2 * defaults().sampler.iterations <= 8  # forward passes, with guidance
