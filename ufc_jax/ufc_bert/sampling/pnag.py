"""Progressive non-autoregressive generation (PNAG, section 3.5).

Mask-Predict and the other built-in samplers are the same loop with other `Sampler` settings.
Shapes: T iterations, B candidates, n target tokens.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ufc_jax.errors import UserError
from ufc_jax.nets.cost_scale import set_expected_trip_count
from ufc_jax.ufc_bert.network import EncoderOutput
from ufc_jax.ufc_bert.sampling.predictor import Predictor, apply_classifier_free_guidance
from ufc_jax.ufc_bert.sampling.samplers import Sampler
from ufc_jax.ufc_bert.sequence import ABSENT

# Each gives the tokens' priorities to stay unmasked. Ranking by log weight plus Gumbel noise
# samples in proportion to the weights, without replacement.
UNMASKING_ORDERS: dict[str, Callable[[Array, Array], Array]] = {
    "proportional": lambda probabilities, noise: jnp.log(probabilities) + noise,
    "softmax": lambda probabilities, noise: probabilities + noise,
    "most probable": lambda probabilities, noise: probabilities,
    "fixed order": lambda probabilities, noise: noise,
}


class SamplingTrace(NamedTuple):
    """One image's iterations. Row t - 1 is iteration t, and only `iteration_count` rows are set."""

    codes: Int[Array, "T n"]
    relevance: Float[Array, " T"]
    fidelity: Float[Array, " T"]
    score: Float[Array, " T"]
    iteration_count: Int[Array, ""]
    chosen_index: Int[Array, ""]  # the row of the result


class LoopState(NamedTuple):
    trace: SamplingTrace
    probabilities: Float[Array, " n"]  # of each token when it was last sampled: Y in the paper


def compute_mask_count(sampler: Sampler, iteration: Array, free_count: Array) -> Int[Array, ""]:
    """The mask schedule: how many tokens `iteration`, counted from 1, masks.

    The ratio applies to the free tokens, or a large preserved region would leave none unmasked.
    """
    if sampler.schedule:
        ratio = jnp.clip(sampler.schedule((iteration - 1) / sampler.iterations), 0, 1)
    else:
        remaining = (sampler.iterations - iteration) / max(sampler.iterations - 1, 1)
        ratio = sampler.last_ratio + remaining * (sampler.first_ratio - sampler.last_ratio)
    mask_count = jnp.ceil(free_count * ratio - 1e-3).astype(int)  # 4.0000005 rounds to 4
    return jnp.where(iteration == 1, free_count, mask_count)


def sample_masks(
    sampler: Sampler,
    key: PRNGKeyArray,
    iteration: Array,
    probabilities: Float[Array, "rows columns"],
    is_free: Bool[Array, " n"],
) -> Bool[Array, "B n"]:
    """The PNAG mask step: each candidate masks the free tokens that have the lowest priorities."""
    key = jax.random.fold_in(key, 0 if sampler.keep == "fixed order" else iteration)
    noise = jax.random.gumbel(key, (sampler.candidates, *probabilities.shape))
    priority_fn = sampler.keep if callable(sampler.keep) else UNMASKING_ORDERS[sampler.keep]
    priorities = jax.vmap(partial(priority_fn, probabilities))(noise)
    if priorities.shape != noise.shape:
        raise UserError(
            f"The sampler's keep function must return an array of shape {noise.shape[1:]}, not"
            f" {priorities.shape[1:]}."
        )
    # Finite priorities put every free token before the preserved ones.
    priorities = jnp.nan_to_num(priorities.reshape(sampler.candidates, -1))
    ranks = jnp.argsort(jnp.argsort(jnp.where(is_free, priorities, jnp.inf)))
    return ranks < compute_mask_count(sampler, iteration, is_free.sum())


def compute_scores(
    encoding: EncoderOutput, relevance_weight: Array | float
) -> tuple[Array, Array, Array]:
    """Returns the relevance, the fidelity and their weighted mean, each from 0 to 1."""
    relevance, fidelity = jax.nn.sigmoid(encoding.relevance), jax.nn.sigmoid(encoding.fidelity)
    return relevance, fidelity, relevance_weight * relevance + (1 - relevance_weight) * fidelity


def _run_decoding_loop(
    predictor: Predictor,
    sampler: Sampler,
    preserved: Array,
    relevance_weight: Array,
    guidance_scale: ArrayLike,
    key: PRNGKeyArray,
) -> SamplingTrace:
    mask_key, sample_key = jax.random.split(key)

    def run_iteration(sampler: Sampler, state: LoopState) -> LoopState:
        trace, probabilities = state
        trace_index, iteration = trace.iteration_count, trace.iteration_count + 1

        # 1. Mask step: mask the previous iteration's codes in B ways.
        probability_grid = probabilities.reshape(predictor.grid_shape)
        masks = sample_masks(sampler, mask_key, iteration, probability_grid, preserved < 0)
        candidates = jnp.where(masks, ABSENT, trace.codes[trace_index - 1])

        # 2. Score the candidates with the estimators, and select the best.
        if sampler.guidance and sampler.candidates == 1:
            encoding, negative_encoding = predictor.encode_with_negative(candidates)
        else:
            encoding = predictor.encode(candidates)
        relevance, fidelity, scores = compute_scores(encoding, relevance_weight)
        best_index = jnp.argmax(scores)

        # 3. Predict step: compute its logits, with classifier-free guidance and the min-p filter.
        logits = predictor.compute_logits(encoding.features[best_index][None])[0]
        is_plausible = jnp.exp(logits - logits.max(-1, keepdims=True)) >= sampler.min_p
        if sampler.guidance:
            if sampler.candidates > 1:  # only the best candidate needs the second pass
                negative_encoding = predictor.encode_negative(candidates[best_index][None])
            negative_logits = predictor.compute_logits(negative_encoding.features)[0]
            logits = apply_classifier_free_guidance(logits, negative_logits, guidance_scale)
        if sampler.min_p:  # guidance can promote codes that both passes find improbable
            logits = jnp.where(is_plausible, logits, -jnp.inf)

        # 4. Sample the masked tokens, and update their probabilities.
        iteration_key = jax.random.fold_in(sample_key, iteration)
        sampled = jax.random.categorical(iteration_key, logits / sampler.temperature)
        sampled_probabilities = jnp.take_along_axis(jax.nn.softmax(logits), sampled[:, None], 1)
        codes = jnp.where(masks[best_index], sampled, candidates[best_index])
        probabilities = jnp.where(masks[best_index], sampled_probabilities[:, 0], probabilities)

        # 5. Track the best iteration. Iteration 1 scores a fully masked input, so 2 replaces it.
        has_improved = (trace.chosen_index == 0) | (
            scores[best_index] > trace.score[trace.chosen_index]
        )
        trace = SamplingTrace(
            trace.codes.at[trace_index].set(codes),
            trace.relevance.at[trace_index].set(relevance[best_index]),
            trace.fidelity.at[trace_index].set(fidelity[best_index]),
            trace.score.at[trace_index].set(scores[best_index]),
            iteration_count=iteration,
            chosen_index=jnp.where(
                has_improved | (sampler.patience == 0), trace_index, trace.chosen_index
            ),
        )
        return LoopState(trace, probabilities)

    def should_continue(state: LoopState) -> Array:
        trace = state.trace
        stalled_count = trace.iteration_count - 1 - trace.chosen_index
        return (trace.iteration_count < sampler.iterations) & (stalled_count < sampler.patience)

    codes, scores = jnp.tile(preserved, (sampler.iterations, 1)), jnp.zeros(sampler.iterations)
    zero = jnp.zeros((), int)
    empty_trace = SamplingTrace(codes, scores, scores, scores, zero, zero)
    state = LoopState(empty_trace, probabilities=jnp.ones(len(preserved)))
    if sampler.candidates > 1:  # the first iteration's candidates would all be identical
        state = run_iteration(dataclasses.replace(sampler, candidates=1), state)
    loop_body = partial(run_iteration, sampler)
    remaining_count = sampler.iterations - (sampler.candidates > 1)
    if not sampler.patience:  # with a known trip count, the host never waits for the device
        return jax.lax.fori_loop(0, remaining_count, lambda _, x: loop_body(x), state).trace
    with set_expected_trip_count(remaining_count):
        return jax.lax.while_loop(should_continue, loop_body, state).trace


def decode_pnag(
    predictor: Predictor,
    sampler: Sampler,
    key: PRNGKeyArray,
    preserved: Int[Array, " n"],
    has_controls: Bool[Array, ""],
    guidance_scale: ArrayLike,
) -> SamplingTrace:
    """Samples one image's codes.

    Under `jax.vmap` this is one while loop over the batch, with early stopping per example.

    Args:
        predictor: The network, bound to this example's controls.
        sampler: Static settings. Its `guidance` only turns guidance on or off.
        key: The example's random key.
        preserved: The codes to keep, with ABSENT wherever a token is free.
        has_controls: Whether there is text or a reference. If not, relevance is ignored.
        guidance_scale: The scale of classifier-free guidance, which may be traced.

    Returns:
        The iterations of the best of `sampler.best_of` runs.
    """
    relevance_weight = jnp.where(has_controls, sampler.relevance_weight, 0)
    decode = partial(
        _run_decoding_loop, predictor, sampler, preserved, relevance_weight, guidance_scale
    )
    if sampler.best_of == 1:
        return decode(key)
    traces = jax.vmap(decode)(jax.random.split(key, sampler.best_of))
    *_, scores = compute_scores(predictor.encode(get_chosen_codes(traces)), relevance_weight)
    return jax.tree.map(lambda x: x[jnp.argmax(scores)], traces)


def get_chosen_codes(traces: SamplingTrace) -> Int[Array, "batch n"]:
    """Returns the codes of the chosen iteration of each trace in a batch."""
    return traces.codes[np.arange(len(traces.chosen_index)), traces.chosen_index]
