"""The input sequence of section 3.3: [REL] [FDL] text [EOT] references with [SEP] [EOV] target.

The nodes of a scene graph follow the text.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray
from ml_collections import ConfigDict

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.ufc_bert.settings import MAX_REFERENCES
from ufc_jax.vqgan.config import VqganConfig

PAD, REL, FDL, EOT, SEP, EOV, MASK = range(7)
FIRST_CODE = 7  # ids are ordered: special tokens, codes, text tokens, scene graph nodes
SPECIAL_TOKEN_COUNT = 4  # REL, FDL, EOT and EOV are in every row
ABSENT = -1  # in text, references and targets: a missing or masked token
INPUT_PROBABILITY = 0.4  # that a training example keeps an `OptionalInput`

# An example or a batch: each control's input under its name, and the token cache's under these.
Features = dict[str, Any]
CODES, TEXT, SCENE, TEXT_FEATURES = "target/codes", "text/ids", "text/scene", "text/features"


@dataclasses.dataclass(frozen=True)
class SequenceSpec:
    """The sizes of the input sequence, and its ranges of token ids."""

    grid: tuple[int, int]  # rows and columns of the target
    codebook_size: int
    vocab_size: int
    text_length: int
    code_width: int
    stride: int = 1  # the side of one code, in pixels
    text_width: int = 0  # of a pretrained encoder's features
    max_nodes: int = 0  # of a scene graph

    @property
    def image_size(self) -> tuple[int, int]:
        """The image's width and height."""
        return self.grid[1] * self.stride, self.grid[0] * self.stride

    @property
    def first_text_token(self) -> int:
        return FIRST_CODE + self.codebook_size

    @property
    def first_node_token(self) -> int:
        """The token id of a scene graph's first object."""
        return self.first_text_token + self.vocab_size

    @property
    def target_length(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def reference_grid(self) -> tuple[int, int]:
        """The rows and columns of the largest reference: half of the target's."""
        return max(self.grid[0] // 2, 1), max(self.grid[1] // 2, 1)

    @property
    def max_row_length(self) -> int:
        return self.target_length + self.get_control_length(MAX_REFERENCES)

    def get_control_length(self, reference_count: int) -> int:
        """Returns the maximum number of control tokens with `reference_count` references."""
        separator_count = max(reference_count - 1, 0)
        visual_length = reference_count * math.prod(self.reference_grid) + separator_count
        return SPECIAL_TOKEN_COUNT + self.text_length + self.max_nodes + visual_length

    def get_text_tokens(self, text: Int[Array, "*batch n"]) -> Int[Array, "*batch n"]:
        """With a pretrained encoder, replaces each id with the index of its feature vector."""
        return jnp.where(text >= 0, jnp.arange(text.shape[-1]), ABSENT) if self.text_width else text

    def extract_windows(self, target: Int[Array, "batch n"]) -> Int[Array, "batch n 9"]:
        """Returns the 3x3 codes around each code in row-major order, ABSENT beyond the edge."""
        rows, columns = self.grid
        grid = jnp.pad(
            target.reshape(-1, rows, columns), ((0, 0), (1, 1), (1, 1)), constant_values=ABSENT
        )
        shifted = [grid[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3)]
        return jnp.stack(shifted, axis=-1).reshape(*target.shape, 9)


def make_sequence_spec(
    config: ConfigDict, vqgan: VqganConfig, vocab_size: int, text_width: int = 0, max_nodes: int = 0
) -> SequenceSpec:
    grid, length = vqgan.get_grid_shape(config.data.width, config.data.height), config.text.length
    vocab_size = length if text_width else vocab_size
    return SequenceSpec(
        grid, vqgan.codes, vocab_size, length, vqgan.code_width, vqgan.stride, text_width, max_nodes
    )


class OptionalInput(NamedTuple):
    """A control's input, whose features are added to the target tokens if it is present."""

    value: Any
    is_present: Any


def make_features(tokens: TokenBatch) -> Features:
    """Converts an example or a batch to a dict, with every optional input present."""
    arrays = {
        CODES: tokens.codes,
        TEXT: tokens.text,
        SCENE: tokens.scene,
        TEXT_FEATURES: tokens.features,
    }
    is_present = np.ones(tokens.text.shape[:-1], bool)
    optional = {name: OptionalInput(x, is_present) for name, x in (tokens.conditions or {}).items()}
    return {key: x for key, x in arrays.items() if x is not None} | optional


def get_optional_inputs(features: Features) -> dict[str, OptionalInput]:
    return {k: features[k] for k in sorted(features) if isinstance(features[k], OptionalInput)}


class ExampleRandomness(NamedTuple):
    """The keys of one training example, and which of the paper's two kinds of control it keeps."""

    dropout_key: PRNGKeyArray
    text_key: PRNGKeyArray
    visual_key: PRNGKeyArray
    has_text: Bool[Array, ""]
    has_visual: Bool[Array, ""]

    def drop_input(self, example: Features, name: str) -> Features:
        """Keeps the `OptionalInput` under `name` with INPUT_PROBABILITY."""
        key = jax.random.fold_in(self.dropout_key, [*get_optional_inputs(example)].index(name))
        is_present = jax.random.bernoulli(key, INPUT_PROBABILITY)
        return example | {name: example[name]._replace(is_present=is_present)}


class Segment(NamedTuple):
    """Consecutive tokens of one example. `pack_segments` removes those that are PAD."""

    tokens: Int[Array, " n"]
    positions: Int[Array, " n"]
    is_text: bool = False  # whether it precedes [EOT]

    @classmethod
    def from_special_tokens(cls, *tokens: Array | int) -> Segment:
        return cls(jnp.array(tokens), jnp.zeros(len(tokens), int))


class ControlSequence(NamedTuple):
    """The control tokens of the input sequence, with the padding last, and their features."""

    tokens: Int[Array, "*batch length"]
    positions: Int[Array, "*batch length"]  # 0 for special tokens, then text, then references
    features: Features = {}  # noqa: RUF012

    @property
    def lengths(self) -> Int[Array, "*batch"]:
        return jnp.sum(self.tokens != PAD, axis=-1)


def get_compaction_indices(is_present: Bool[Array, " n"], length: int) -> Int[Array, " length"]:
    """Returns the indices that move the present elements to the front, in order."""
    return jnp.argsort(~is_present, stable=True)[:length]


def pack_segments(
    layout: SequenceSpec, example: Features, segments: Sequence[Segment]
) -> ControlSequence:
    """Concatenates one example's text and its controls' `segments`, and moves the padding last."""
    text = example[TEXT]
    segments = [
        Segment.from_special_tokens(REL, FDL),
        Segment(
            jnp.where(text >= 0, layout.first_text_token + text, PAD), 1 + jnp.arange(len(text))
        ),
        *(segment for segment in segments if segment.is_text),
        Segment.from_special_tokens(EOT),
        *(segment for segment in segments if not segment.is_text),
        Segment.from_special_tokens(EOV),
    ]
    tokens = jnp.concatenate([segment.tokens for segment in segments])
    positions = jnp.concatenate([segment.positions for segment in segments])
    order = get_compaction_indices(tokens != PAD, len(tokens))
    features = {key: x for key, x in example.items() if key not in (CODES, TEXT)}
    return ControlSequence(tokens[order], positions[order], features)


def stack_controls(controls: ControlSequence, negative: ControlSequence) -> ControlSequence:
    """Stacks two examples' controls. `negative` may lack some features of `controls`."""
    length = max(len(controls.tokens), len(negative.tokens))

    def pad_tokens(x: ControlSequence) -> ControlSequence:
        padding = 0, length - len(x.tokens)
        return x._replace(
            tokens=jnp.pad(x.tokens, padding), positions=jnp.pad(x.positions, padding)
        )

    # Zeros have no effect: no input is present, and no token refers to a scene or to features.
    zeros = jax.tree.map(jnp.zeros_like, controls.features)
    negative = negative._replace(features=zeros | negative.features)
    return jax.tree.map(lambda *x: jnp.stack(x), pad_tokens(controls), pad_tokens(negative))


def has_text(controls: ControlSequence, layout: SequenceSpec) -> Bool[Array, "*batch"]:
    return jnp.any(controls.tokens >= layout.first_text_token, axis=-1)


def has_control(controls: ControlSequence) -> Bool[Array, "*batch"]:
    flags = (x.is_present for x in get_optional_inputs(controls.features).values())
    return reduce(jnp.logical_or, flags, jnp.any(controls.tokens >= FIRST_CODE, axis=-1))
