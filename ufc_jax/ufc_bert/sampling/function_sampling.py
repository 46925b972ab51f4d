"""Runs a sampler that a user wrote as a function."""

import inspect

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from ufc_jax.errors import UserError
from ufc_jax.ufc_bert.network import Prediction
from ufc_jax.ufc_bert.sampling.pnag import SamplingTrace, compute_scores
from ufc_jax.ufc_bert.sampling.predictor import Predictor, apply_classifier_free_guidance
from ufc_jax.ufc_bert.sampling.samplers import FunctionSampler


def decode_with_function(
    predictor: Predictor,
    sampler: FunctionSampler,
    key: PRNGKeyArray,
    preserved: Int[Array, " n"],
    guidance_scale: ArrayLike,
) -> SamplingTrace:
    """Samples one image's codes, as a trace of one iteration. See `decode_pnag` for arguments."""

    def predict(targets: Int[Array, "batch n"]) -> Prediction:
        if sampler.guidance:
            encoding, negative_encoding = predictor.encode_with_negative(targets)
            logits = apply_classifier_free_guidance(
                predictor.compute_logits(encoding.features),
                predictor.compute_logits(negative_encoding.features),
                guidance_scale,
            )
        else:
            encoding = predictor.encode(targets)
            logits = predictor.compute_logits(encoding.features)
        return Prediction(logits, encoding.relevance, encoding.fidelity)

    settings = dict(sampler.settings)
    if "grid_shape" in inspect.signature(sampler.function).parameters:
        settings["grid_shape"] = predictor.grid_shape
    codes = jnp.asarray(sampler.function(predict, key, preserved, **settings))
    if codes.shape != preserved.shape or not jnp.issubdtype(codes.dtype, jnp.integer):
        raise UserError(
            f"A sampler function must return integer codes of shape {preserved.shape}, not"
            f" {codes.dtype} of shape {codes.shape}."
        )
    codes = jnp.where(preserved < 0, codes, preserved)[None]
    scores = compute_scores(predictor.encode(codes), relevance_weight=0.5)
    return SamplingTrace(
        codes, *scores, iteration_count=jnp.ones((), int), chosen_index=jnp.zeros((), int)
    )
