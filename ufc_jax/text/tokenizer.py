"""A SentencePiece BPE tokenizer that is trained on the captions, and padding of token ids."""

import hashlib
import io
import re
from collections.abc import Sequence

import numpy as np
import sentencepiece

from ufc_jax.errors import UserError
from ufc_jax.text.vocabulary import (
    WORD_START,
    add_word_hashes,
    extend_vocabulary,
    group_into_words,
    read_word_hashes,
    remove_rare_tokens,
)
from ufc_jax.text.word_hashes import find_distinct_words, find_words

MAX_TRAINING_CAPTIONS = 1_000_000
LENGTH_BUCKET = 16  # padding to a multiple of this length limits the number of compiled shapes


def _replace_separators(text: str) -> str:
    """Replaces hyphens and underscores, so that "t-shirt" and "t shirt" have the same tokens."""
    return re.sub(r"[-_\u2010\u2011]", " ", text)


class Tokenizer:
    """Wraps `model`, a serialized SentencePiece model that is empty for data without captions."""

    def __init__(self, model: bytes) -> None:
        self.model, self.fingerprint = model, hashlib.sha256(model).hexdigest()[:16]
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model) if model else None
        self.word_hashes = read_word_hashes(model)
        # The whole-word tokens from `extend_vocabulary`.
        self.added_ids = (
            {*filter(self.processor.is_unused, range(len(self)))} if self.processor else set()
        )

    @classmethod
    def train(cls, captions: Sequence[str], max_vocab_size: int) -> Tokenizer:
        if not captions:
            return cls(b"")
        buffer, texts = io.BytesIO(), [*map(_replace_separators, captions)]
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts),
                model_writer=buffer,
                model_type="bpe",
                vocab_size=max_vocab_size,
                hard_vocab_limit=False,
                normalization_rule_name="nmt_nfkc_cf",
                byte_fallback=True,
                max_sentence_length=2**16,
                bos_id=-1,
                eos_id=-1,
                minloglevel=2,
            )
        except RuntimeError as error:
            if match := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
                raise UserError(
                    f"These captions need text.vocabulary above {match[1]}, not {max_vocab_size}."
                ) from None
            raise UserError(f"Cannot train a text model on these captions: {error}") from error
        model = remove_rare_tokens(buffer.getvalue(), texts)
        return cls(add_word_hashes(model, find_distinct_words(captions)))

    def extend_vocabulary(self, captions: Sequence[str], max_new_tokens: int) -> Tokenizer:
        """Returns a tokenizer that also covers the new characters and words in `captions`."""
        if not self.processor:
            return Tokenizer.train(captions, max_new_tokens)
        texts = [*map(_replace_separators, captions)]
        model = extend_vocabulary(self.model, texts, max_new_tokens)
        words = find_distinct_words(captions) if self.word_hashes else set()
        new_words = {word for word in words if not self._is_known_word(word)}
        return Tokenizer(add_word_hashes(model, new_words) if new_words else model)

    def _is_known_word(self, word: str) -> bool:
        if self.word_hashes:
            return any(word in hashes for hashes in self.word_hashes)
        # Without hashes, this relies on BPE merging each frequent word into one token.
        return sum(bool(self.decode([token_id]).strip()) for token_id in self.encode(word)) <= 1

    def find_unknown_words(self, text: str) -> list[str]:
        """Returns the words of `text` that no training caption has. Adjacent ones are joined."""
        words, previous_end = list[str](), -1
        for match in find_words(text):
            if not self._is_known_word(match[0]):
                words.append((words.pop() if match.start() == previous_end else "") + match[0])
                previous_end = match.end()
        return [*dict.fromkeys(words)]

    def __len__(self) -> int:
        return self.processor.get_piece_size() if self.processor else 0

    def encode(self, text: str) -> list[int]:
        if self.processor and self.added_ids:
            to_id, token_ids = self.processor.piece_to_id, list[int]()
            tokens = self.processor.encode(_replace_separators(text), out_type=str)
            for word in group_into_words(tokens):
                word_id = to_id("".join(word))
                token_ids += [word_id] if word_id in self.added_ids else to_id(word)
            return token_ids
        if self.processor:
            return self.processor.encode(_replace_separators(text))
        if text.strip():
            raise UserError("This model was trained without captions, so it takes no text.")
        return []

    def decode(self, token_ids: list[int]) -> str:
        return self.processor.decode(token_ids) if self.processor else ""

    def list_common_words(self) -> list[str]:
        """Returns the single-token words of four or more letters, most frequent first."""
        tokens = self.processor.id_to_piece([*range(len(self))]) if self.processor else []
        prefixes = {token[:end] for token in tokens for end in range(len(token))}
        return [
            token[1:]
            for token in tokens
            if token[0] == WORD_START and len(token) > 4 and token not in prefixes
        ]


def get_bucketed_length(token_ids: np.ndarray) -> int:
    """Returns the length of the longest padded sequence, rounded up to `LENGTH_BUCKET`."""
    max_length = max(int(np.sum(token_ids >= 0, axis=1).max()), 1)
    return -(-max_length // LENGTH_BUCKET) * LENGTH_BUCKET
