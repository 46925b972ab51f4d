"""Fallbacks for phrases that are not in the graphs."""

from collections.abc import Iterator

from ufc_jax.victr.classes import get_coco_class
from ufc_jax.victr.graphs import OBJECT, RELATION

# Prepositions with about the same spatial meaning, in order of preference.
_SYNONYM_SETS = (
    *(
        [
            f"{prefix}{side} {suffix}"
            for suffix in ("of", "side of")
            for prefix in ("to ", "on ", "at ", "")
        ]
        for side in ("left", "right")
    ),
    ["above", "over", "on top of", "higher than"],
    ["under", "lower than"],
    ["next to", "beside", "near", "close to", "alongside", "adjacent to", "by"],
    ["in", "inside", "within"],
)
_SYNONYMS = {name: names for names in _SYNONYM_SETS for name in names}


def iter_fallbacks(kind: str, phrase: str) -> Iterator[str]:
    """Yields `phrase` and then its substitutes, the most similar first.

    "tennis coach" falls back to "coach", "puppy" to "dog", and "hang over" to "above".
    """
    words = phrase.split()
    for suffix in (" ".join(words[start:]) for start in range(len(words))):
        yield suffix
        if kind == RELATION:
            yield from _SYNONYMS.get(suffix, ())
    if kind == OBJECT and (name := get_coco_class(phrase)):
        yield name
