"""The workloads of against_pytorch.py: those of the `m2c` config, with random weights."""

import dataclasses
from collections.abc import Callable

from ufc_jax.config import paper

CONFIG = paper()
GRID, CODE_COUNT = (16, 16), CONFIG.vqgan.network.codes
TARGET_LENGTH = GRID[0] * GRID[1]
SPECIAL_TOKEN_COUNT = 4
PROMPT_LENGTH = 32  # tokens, in generation
CAPTION_LENGTH = 16  # tokens, in training

Job = Callable[[], object]  # returns once its result is on the host


@dataclasses.dataclass(frozen=True)
class Size:
    """The paper's size, unless the benchmark itself is under test."""

    batch_size: int  # images in a call, or real examples in a training step
    layers: int = CONFIG.ufc_bert.network.layers
    width: int = CONFIG.ufc_bert.network.width
    vqgan_widths: tuple[int, ...] = CONFIG.vqgan.network.widths
    vqgan_blocks: int = CONFIG.vqgan.network.blocks

    @property
    def image_shape(self) -> tuple[int, ...]:
        stride = 2 ** (len(self.vqgan_widths) - 1)
        return self.batch_size, *(stride * side for side in GRID), 3

    @property
    def microbatch_count(self) -> int:
        """An 80 GB device holds the activations of 64 examples and their negatives."""
        return max(self.batch_size // 64, 1)

    @property
    def negative_count(self) -> int:
        """For each of the two estimators."""
        return max(round(CONFIG.ufc_bert.negative_share * self.batch_size), 1)
