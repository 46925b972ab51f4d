"""A validated call of `Model.generate`."""

import dataclasses
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ufc_jax.errors import UserError

MAX_IMAGE_COUNT = 10_000_000
SURROGATE = re.compile("[\ud800-\udfff]")  # Python's encoding of undecodable bytes in argv


@dataclasses.dataclass(frozen=True)
class GenerationRequest:
    """A request for `num` images for each text in turn. `Model.request` creates it.

    Attributes:
        texts: The prompts.
        num: The number of images for each prompt.
        seed: The random seed, from 0 to 2**32 - 1.
        controls: The parsed value of each passed control, by name.
        control_prompts: The values of the controls that are prompts themselves.
    """

    texts: Sequence[str]
    num: int = 1
    seed: int = 0
    controls: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    control_prompts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.texts or self.num < 1 or len(self.texts) * self.num > MAX_IMAGE_COUNT:
            raise UserError(
                f"One call generates from 1 to {MAX_IMAGE_COUNT:,} images, but got"
                f" {len(self.texts):,} prompts and num={self.num}."
            )
        for text in self.prompts:
            if not isinstance(text, str):
                raise UserError(f"A prompt must be a string, got {type(text).__name__}.")
            if SURROGATE.search(text):
                raise UserError(f"The prompt {text[:100]!a} is not valid UTF-8.")
        if not 0 <= operator.index(self.seed) < 2**32:
            raise UserError(f"seed must be between 0 and {2**32 - 1}, got {self.seed}.")

    def __len__(self) -> int:
        return len(self.texts) * self.num

    @property
    def prompts(self) -> list[str]:
        """All text that the model will tokenize."""
        return [*self.texts, *self.control_prompts]
