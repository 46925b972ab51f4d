"""Parses a caption into a scene graph (VICTR section 3.1).

spaCy tags the caption and parses its dependencies. The result then passes through these modules:
`tokens` merges tokens into words, `tagging` corrects their parts of speech, `chunking` finds noun
phrases, `relations` extracts triples, and `quantities` creates one object per counted instance.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from ufc_jax.errors import UserError
from ufc_jax.victr.parser.chunking import chunk_words
from ufc_jax.victr.parser.language import is_english
from ufc_jax.victr.parser.lexicon import load_pipeline
from ufc_jax.victr.parser.quantities import instantiate_scene
from ufc_jax.victr.parser.relations import extract_relations
from ufc_jax.victr.parser.tagging import tag_words
from ufc_jax.victr.scene import Scene

PARSER_VERSION = 4  # increment it when any caption's scene may change, to invalidate caches
MAX_CHARACTERS = 2000


def get_rejection_reason(caption: str) -> str | None:
    """Returns the reason why `caption` cannot be parsed, or None if it can."""
    if len(caption) > MAX_CHARACTERS:
        return f"The caption has {len(caption):,} characters; the maximum is {MAX_CHARACTERS:,}."
    if not is_english(_normalize_caption(caption)):
        return f"Only English captions can be parsed, and {caption[:60]!r} is not English."
    return None


def _normalize_caption(caption: str) -> str:
    """Normalizes case, whitespace and some spellings, and adds the period that spaCy expects."""
    text = unicodedata.normalize("NFKC", caption).lower().replace("’", "'")
    text = re.sub("[\ud800-\udfff]", " ", text)
    text = re.sub(r"-(and|covered)\b-?", r" \1 ", text)
    text = re.sub(r"(?<=\w )it's(?! (a|an|the|\w+ing)\b)", "its", " ".join(text.split()))
    text = re.sub(r"(^|\ba |\bthe )close up\b", r"\1closeup", text)
    return text.rstrip(" .") + " ."


def parse_scene(caption: str) -> Scene:
    """Parses an English caption into its objects, attributes and relations.

    Args:
        caption: English text of at most 2,000 characters.

    Returns:
        The scene graph, which is empty if the caption has no words.

    Raises:
        UserError: The caption is too long or not English, or spaCy or its model is not installed.
    """
    if scene := next(parse_scenes([caption])):
        return scene
    raise UserError(get_rejection_reason(caption))


def parse_scenes(captions: Iterable[str]) -> Iterator[Scene | None]:
    """Parses many captions in batches, with the same results as `parse_scene`.

    Args:
        captions: The texts to parse. They are consumed lazily.

    Yields:
        Each caption's scene graph, or None if the caption is too long or not English.

    Raises:
        UserError: spaCy or its English model is not installed.
    """
    texts = (
        "" if get_rejection_reason(caption) else _normalize_caption(caption) for caption in captions
    )
    for doc in load_pipeline().pipe(texts, batch_size=128):
        yield instantiate_scene(*extract_relations(chunk_words(tag_words(doc)))) if doc else None
