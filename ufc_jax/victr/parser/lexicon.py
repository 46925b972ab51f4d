"""Loads spaCy's English pipeline, and looks words up in its lemmatizer's dictionary."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Literal, get_args

from ufc_jax.errors import UserError

if TYPE_CHECKING:
    from spacy.language import Language

SPACY_MODEL = "en_core_web_sm"

WordClass = Literal["noun", "verb", "adj", "adv"]

_SINGULARS = {"people": "person", "men": "man", "gas": "gas", "lens": "lens", "bases": "base"}


def parse_word_list(text: str) -> frozenset[str]:
    """Returns the entries of a comma-separated list, with their whitespace normalized."""
    return frozenset(" ".join(entry.split()) for entry in text.split(","))


def invert_word_lists[T](word_lists: dict[T, str]) -> dict[str, T]:
    """Maps each entry of the comma-separated lists to the key of its list."""
    return {word: key for key, text in word_lists.items() for word in parse_word_list(text)}


@cache
def load_pipeline() -> Language:
    """Loads the tagger and the dependency parser, and the lemmatizer for its tables only."""
    download_command = f"python -m spacy download {SPACY_MODEL}"
    try:
        import spacy
    except ImportError:
        install_command = f"pip install 'spacy>=3.8,<3.9' && {download_command}"
        raise UserError(f"Parsing captions needs spaCy. Run: {install_command}") from None
    try:
        return spacy.load(
            SPACY_MODEL, exclude=["attribute_ruler", "ner", "senter"], disable="lemmatizer"
        )
    except OSError:
        raise UserError(
            f"Parsing captions needs spaCy's English model. Run: {download_command}"
        ) from None


@cache
def _get_lemma_tables(
    word_class: WordClass,
) -> tuple[frozenset[str], dict[str, list[str]], list[list[str]]]:
    get_table = load_pipeline().get_pipe("lemmatizer").lookups.get_table  # type: ignore[attr-defined]
    exceptions = get_table("lemma_exc").get(word_class, {})
    return (
        frozenset(get_table("lemma_index")[word_class]),
        exceptions,
        get_table("lemma_rules").get(word_class, []),
    )


@lru_cache(maxsize=1 << 16)
def lemmatize(word: str, word_class: WordClass) -> str | None:
    """Returns the lemma of `word` in `word_class`, or None if it is not in that class."""
    lemmas, exceptions, suffix_rules = _get_lemma_tables(word_class)
    if word in exceptions:
        return exceptions[word][0]
    stems = [word.removesuffix(old) + new for old, new in suffix_rules if word.endswith(old)]
    if word.endswith(("nging", "nged")):  # "swing" before "swinge"
        stems.reverse()
    if word_class == "adj":  # "vest" is not a superlative
        stems = [stem for stem in stems if len(stem) > 2]
    # The dictionary also lists plurals such as "glasses", so a noun's stems take precedence.
    may_be_plural = word_class == "noun" and not word.endswith(("ss", "us"))
    forms = [*stems, word] if may_be_plural else [word, *stems]
    return next((form for form in forms if form in lemmas), None)


@lru_cache(maxsize=1 << 16)
def singularize(noun: str) -> str:
    prefix, hyphen, head = noun.rpartition("-")
    if head in _SINGULARS:
        return prefix + hyphen + _SINGULARS[head]
    if not head.endswith(("s", "men", "ren", "eet", "eeth", "eese", "ice", "xen", "cti")):
        return noun
    return prefix + hyphen + (lemmatize(head, "noun") or re.sub("(?<=..[^sui])s$", "", head))


def has_lemma(word: str) -> bool:
    return any(lemmatize(word, word_class) for word_class in get_args(WordClass))


def is_known_word(word: str) -> bool:
    if word in load_pipeline().Defaults.stop_words:
        return True
    # The dictionary lists nearly every pair of letters as an abbreviation, and "café" as "cafe".
    ascii_word = unicodedata.normalize("NFD", word).encode("ascii", "ignore").decode()
    return len(ascii_word) > 2 and has_lemma(ascii_word)
