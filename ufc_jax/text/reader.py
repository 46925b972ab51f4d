"""Tokenizes prompts and training captions identically, and stores a stage's tokenizer."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from functools import partial

from PIL import Image

from ufc_jax.data.token_cache import EncodedExamples, TokenBatch, pad_sequences
from ufc_jax.errors import UserError
from ufc_jax.storage.runs import Run
from ufc_jax.text.encoder import LazyEncoderFeatures, PretrainedTextEncoder
from ufc_jax.text.tokenizer import Tokenizer

TEXT_MODEL_FILE = "text.model"  # a SentencePiece model, or JSON that names a pretrained encoder
MAX_LISTED_WORDS = 10

AnyTokenizer = Tokenizer | PretrainedTextEncoder


def read_tokenizer(run: Run, stage_name: str) -> AnyTokenizer:
    expected = run.get_record(stage_name)["sources"]["text"]
    get_path = partial(run.get_file_path, stage_name)
    path = get_path(TEXT_MODEL_FILE)
    with contextlib.suppress(OSError, RuntimeError, json.JSONDecodeError, KeyError):
        is_json = (model := path.read_bytes()).startswith(b"{")
        tokenizer = (
            PretrainedTextEncoder.from_stored(model, get_path) if is_json else Tokenizer(model)
        )
        if tokenizer.fingerprint == expected:
            return tokenizer
    raise UserError(
        f"{path} is missing, or is not the text model that {stage_name} was trained with."
        " Restore the original file."
    )


def serialize_tokenizer(tokenizer: AnyTokenizer) -> dict[str, bytes]:
    """Returns the files that `read_tokenizer` reads, by name."""
    files = tokenizer.read_local_files() if isinstance(tokenizer, PretrainedTextEncoder) else {}
    return files | {TEXT_MODEL_FILE: tokenizer.model}


def format_word_list(words: Sequence[str]) -> str:
    return ", ".join(words[:MAX_LISTED_WORDS]) + ", ..." * (len(words) > MAX_LISTED_WORDS)


@dataclasses.dataclass(frozen=True)
class CaptionReader:
    tokenizer: AnyTokenizer
    max_length: int  # the `text.length` setting

    @property
    def encoder(self) -> PretrainedTextEncoder | None:
        return self.tokenizer if isinstance(self.tokenizer, PretrainedTextEncoder) else None

    @property
    def feature_width(self) -> int:
        """The dimension of the pretrained encoder's features, or 0 without one."""
        return self.encoder.width if self.encoder else 0

    @property
    def scene_length(self) -> int:
        return 0

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each trained component, by its key in a stage record's "sources"."""
        return {"text": self.tokenizer.fingerprint}

    @property
    def cache_key(self) -> object:
        """Everything besides the data that the encoded captions depend on."""
        return self.fingerprints

    def tokenize_text(self, text: str) -> list[int]:
        """Returns the untruncated token ids. Blank text gets none of an encoder's special ones."""
        return self.tokenizer.encode(text) if text.strip() or not self.encoder else []

    def encode_prompts(self, texts: Sequence[str]) -> TokenBatch:
        token_ids = pad_sequences([*map(self.tokenize_text, texts)], self.max_length)
        features = LazyEncoderFeatures(self.encoder, token_ids) if self.encoder else None
        return TokenBatch(None, token_ids, features=features)

    def encode_captions(self, captions_by_image: Sequence[Sequence[str]]) -> EncodedExamples:
        return EncodedExamples(
            None, [[*map(self.tokenize_text, captions)] for captions in captions_by_image]
        )

    def get_warnings(self, text: str) -> list[str]:
        messages, tokenizer = [], self.tokenizer
        if len(token_ids := self.tokenize_text(text)) > self.max_length:
            prefix = tokenizer.decode(token_ids[: self.max_length])
            messages.append(f"A prompt was cut to the model's {self.max_length} tokens: '{prefix}'")
        if isinstance(tokenizer, Tokenizer) and (words := tokenizer.find_unknown_words(text)):
            messages.append(
                "The model has seldom or never seen some words of a prompt:"
                f" '{format_word_list(words)}'"
            )
        return messages

    def make_illustration(self, text: str) -> Image.Image | None:
        return None
