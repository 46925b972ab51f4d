"""Lossy hashes of the training captions' words: they detect unknown words, and disclose none."""

import base64
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

# In scripts without spaces, each character is a word: Thai, Lao, Burmese, Khmer, kana and Han.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
WORD_PATTERN = re.compile(f"[{UNSPACED_SCRIPTS}]|[^ {UNSPACED_SCRIPTS}]+")
# The inverse of the false positive rate. Testing a list of names gives mostly false positives.
BUCKETS_PER_WORD = 256


def find_words(text: str) -> Iterator[re.Match[str]]:
    """Case-folds `text`, and splits it at punctuation, separators and control characters."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    characters = (" " if unicodedata.category(char)[0] in "PZC" else char for char in folded)
    return WORD_PATTERN.finditer("".join(characters))


def find_distinct_words(captions: Iterable[str]) -> set[str]:
    chunks = {chunk for caption in captions for chunk in caption.split()}
    return {match[0] for chunk in chunks for match in find_words(chunk)}


def _hash_word(word: str, word_count: int) -> int:
    return zlib.crc32(word.encode()) % (BUCKETS_PER_WORD * max(word_count, BUCKETS_PER_WORD))


def serialize_word_hashes(words: set[str]) -> str:
    hashes = np.sort(np.array([_hash_word(word, len(words)) for word in words], "<u4"))
    return base64.b64encode(hashes.tobytes()).decode()


class WordHashSet:
    """A probabilistic set of words, from the result of `serialize_word_hashes`."""

    def __init__(self, serialized: str) -> None:
        self.hashes = np.frombuffer(base64.b64decode(serialized), "<u4")

    def __contains__(self, word: str) -> bool:
        word_hash = np.uint32(_hash_word(word, len(self.hashes)))
        index = np.searchsorted(self.hashes, word_hash)
        return word_hash in self.hashes[index : index + 1]
