"""Detects whether a caption is English."""

import re
import runpy
import unicodedata
from functools import cache
from pathlib import Path

from ufc_jax.victr.parser.lexicon import is_known_word

OTHER_LANGUAGES = ("cs", "da", "de", "es", "fi", "fr", "id", "it", "nl", "pl", "pt", "sv", "tr")
_ENGLISH_MARKERS = re.compile(r"^a |\b(?:the|and|with|of|is|are|at|this|men|women|[io]n an?)\b")


@cache
def _load_foreign_stop_words() -> frozenset[str]:
    import spacy

    # Importing the language packages would also build their tokenizers, which takes seconds.
    paths = (Path(spacy.__file__).parent / f"lang/{code}/stop_words.py" for code in OTHER_LANGUAGES)
    return frozenset(word for path in paths for word in runpy.run_path(str(path))["STOP_WORDS"])


def is_english(text: str) -> bool:
    """Weighs known English words against non-Latin letters, accents and foreign stop words.

    Other unknown words have little weight, because they may be brand names or typos.
    """
    is_latin = [
        unicodedata.name(letter, "").startswith("LATIN") for letter in text if letter.isalpha()
    ]
    if 2 * sum(is_latin) < len(is_latin):
        return False
    words = [word for word in re.findall(r"\w[\w-]*", text.lower()) if word.isalpha()]
    known_words = [word for word in words if is_known_word(word)]
    unknown_words = [word for word in words if len(word) > 1 and word not in known_words]
    if 2 * len(unknown_words) <= len(known_words):
        return True
    foreign_count = sum(
        not word.isascii() or word in _load_foreign_stop_words() for word in unknown_words
    )
    if not foreign_count:
        return len(unknown_words) <= 3 * len(known_words) + 2
    marker_count = len(_ENGLISH_MARKERS.findall(" ".join(words)))
    return len(unknown_words) + foreign_count <= len(known_words) + 2 * marker_count
