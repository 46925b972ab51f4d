"""Samples the mask and the controls of one training example (section 3.4, task 1)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.ufc_bert.sequence import (
    ABSENT,
    TEXT,
    ControlSequence,
    ExampleRandomness,
    get_compaction_indices,
    make_features,
)

MASK_STRATEGIES = {"random": 0.70, "all": 0.10, "inside boxes": 0.10, "outside boxes": 0.10}
# The probability of each combination of (has text, has visual controls).
CONTROL_MIXES = {(True, True): 0.20, (True, False): 0.55, (False, True): 0.20, (False, False): 0.05}
MAX_BOXES = 3
MIN_BOX_SIDE, MAX_BOX_SIDE = 0.2, 0.8  # as fractions of the grid's side


def sample_uniforms(key: PRNGKeyArray, *shapes: tuple[int, ...]) -> list[Array]:
    """Samples all `shapes` in one call, because each PRNG call is slow to compile."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = jnp.split(jax.random.uniform(key, (ends[-1],)), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def scale_to_index(uniform: Array, limit: Array | int) -> Array:
    return (uniform * limit).astype(int)


def _sample_category(uniform: Array, probabilities: dict) -> Int[Array, ""]:
    return jnp.sum(uniform >= np.cumsum([*probabilities.values()])[:-1])


def sample_mask(
    key: PRNGKeyArray, grid: tuple[int, int]
) -> tuple[Bool[Array, " n"], Int[Array, ""]]:
    """Returns True where the target is masked, and the index in MASK_STRATEGIES."""
    n, limits, per_box = math.prod(grid), jnp.array(grid), (MAX_BOXES, 1, 2)
    choice, count, order, sides, corners = sample_uniforms(key, (), (), (n,), per_box, per_box)
    random = jnp.argsort(order) <= scale_to_index(count, n)

    fractions = MIN_BOX_SIDE + sides * (MAX_BOX_SIDE - MIN_BOX_SIDE)
    sides = jnp.maximum(jnp.round(fractions * limits), 1).astype(int)
    corners = scale_to_index(corners, limits - sides + 1)
    cells = np.indices(grid).reshape(2, -1).T
    is_used = jnp.arange(MAX_BOXES) <= scale_to_index(count, MAX_BOXES)
    boxes = (((cells >= corners) & (cells < corners + sides)).all(-1) & is_used[:, None]).any(0)

    strategy = _sample_category(choice, MASK_STRATEGIES)
    return jnp.stack([random, jnp.ones(n, bool), boxes, ~boxes])[strategy], strategy


def add_caption_noise(
    key: PRNGKeyArray, text: Int[Array, " n"], vocab_size: int, noise: float
) -> Array:
    """Deletes and inserts tokens with probability `noise`, since prompts differ from captions."""
    insert, delete, token = sample_uniforms(key, text.shape, text.shape, text.shape)
    inserted = jnp.where((insert < noise) & (text >= 0), scale_to_index(token, vocab_size), ABSENT)
    is_deleted = (delete < noise) & jnp.any((delete >= noise) & (text >= 0))  # never all of them
    noisy = jnp.stack([inserted, jnp.where(is_deleted, ABSENT, text)], axis=1).ravel()
    return noisy[get_compaction_indices(noisy >= 0, len(text))]


def scramble_caption(key: PRNGKeyArray, text: Int[Array, " n"], vocab_size: int) -> Array:
    """Resamples the tokens of `text` and adds random ones, to imitate unfamiliar wording."""
    index, insert, token, rate = sample_uniforms(key, text.shape, text.shape, text.shape, ())
    sampled = text[scale_to_index(index, len(text))]
    noisy = jnp.where((sampled < 0) & (insert < rate), scale_to_index(token, vocab_size), sampled)
    return noisy[get_compaction_indices(noisy >= 0, len(text))]


def sample_controls(
    key: PRNGKeyArray, tokens: TokenBatch, network: Any, noise: float
) -> ControlSequence:
    """Samples which controls one training example keeps, and packs them for `network`."""
    layout, (dropout_key, text_key, visual_key) = network.layout, jax.random.split(key, 3)
    mix = _sample_category(jax.random.uniform(dropout_key), CONTROL_MIXES)
    has_text, has_visual = jnp.array([*CONTROL_MIXES])[mix]
    randomness = ExampleRandomness(dropout_key, text_key, visual_key, has_text, has_visual)
    text = add_caption_noise(
        text_key, layout.get_text_tokens(tokens.text), layout.vocab_size, noise
    )
    example = make_features(tokens) | {TEXT: jnp.where(has_text, text, ABSENT)}
    for control in network.control_types:
        example = control.transform_example(example, randomness, layout)
    return network.pack_example(example)
