"""Finds the spans of noun phrases in a sequence of tagged words."""

import itertools
import re
from collections.abc import Iterator, Sequence

from ufc_jax.victr.classes import get_super_class
from ufc_jax.victr.parser.lexicon import lemmatize, parse_word_list, singularize
from ufc_jax.victr.parser.noun_phrases import (
    ATTRIBUTIVE_NOUNS,
    NounPhrase,
    build_noun_phrase,
    parse_count,
)
from ufc_jax.victr.parser.quantities import QUANTIFIERS
from ufc_jax.victr.parser.tagging import is_compound
from ufc_jax.victr.parser.tokens import BODY_PARTS, INVARIANT_NOUNS, Pos, Word, is_animate

Chunk = Word | NounPhrase

# "A slice of pizza" is pizza.
_PORTIONS = parse_word_list("piece, slice, patch, part, half, bit, chunk")
# "A layer of snow" is just snow.
_EXTENTS = parse_word_list("section, portion, area, tuft, layer, wisp, pane, serving")
_TRANSPARENT_NOUNS = parse_word_list("body, kind, type, sort, view, close-up, closeup, image, shot")
IMAGE_NOUNS = parse_word_list("photo, photograph, picture, image")
# Links an image noun to the image's content, as in "a photo showing".
_FRAME_PREDICATE = re.compile(
    r"(that |which |is )*(of|with|has|(show|contain|depict|featur|display|includ)\w*)\b"
    r"|(in which|where)( there)?( is| are)?"
)
# If a caption ends in one of these, the word's object precedes it.
_STRANDED_WORDS = parse_word_list("""on, in, at, to, under, from, against, through, next to,
    wearing, holding, riding, using, carrying""")

_POS_CODES = {
    Pos.DETERMINER: "d", Pos.NUMBER: "#", Pos.ADJECTIVE: "a", Pos.NOUN: "n", Pos.CONJUNCTION: "&",
    Pos.POSSESSIVE: "s", Pos.COPULA: "b", Pos.VERB: "v", Pos.PREPOSITION: "i", Pos.BOUNDARY: ".",
}  # fmt: skip
# Matches a string with one of `_POS_CODES` for each word, or "p" for a past participle.
_NOUN_PHRASE = re.compile(
    r"""[d#]* (?: a (?:&+(?=a))?        # "black and white"
                | n (?=n|a(?:&?a)*n)    # "brick wall", "metal red bench"
                | n+ p (?=[an]*n)       # "snow covered hill"
              )* n
      | [d#]+ (?: a (?:&+(?=a))? )*     # without a noun: "an orange"
      | a+""",
    re.VERBOSE,
)


def _encode_pos(word: Word) -> str:
    is_past = word.pos is Pos.VERB and word.text.endswith("ed")
    return "p" if is_past else _POS_CODES.get(word.pos, "-")


def _is_nominal(words: Sequence[Word], previous: Word | None) -> bool:
    """Returns whether a span is a noun phrase. It may lack a noun tag, as "an orange" does."""
    last = words[-1]
    if last.pos is Pos.NOUN:
        return True
    if last.pos is not Pos.ADJECTIVE or not lemmatize(last.text, "noun") or last.is_participle:
        return False
    if previous is None or previous.pos in (Pos.PREPOSITION, Pos.BOUNDARY):
        return True
    return len(words) > 1 and (previous.pos is not Pos.COPULA or words[0].pos is not Pos.ADJECTIVE)


def _try_merge_partitive(left: NounPhrase, right: NounPhrase) -> bool:
    """Merges `left` into `right` if it only quantifies it ("a herd of cows"). Returns success."""
    measure, entity = left.head, right.head
    if measure.name in QUANTIFIERS:
        is_plural = entity.is_plural or entity.head_noun in INVARIANT_NOUNS
        if entity.count is None and (is_plural or is_animate(entity.name)):
            entity.count = QUANTIFIERS[measure.name] * (measure.count or 1)
    elif measure.name in _PORTIONS:
        entity.attributes += [*measure.attributes, measure.name]
        entity.count, entity.is_plural = measure.count, measure.is_plural
    elif measure.name in _EXTENTS:
        entity.attributes += measure.attributes
    elif measure.head_noun not in _TRANSPARENT_NOUNS:
        return False
    right.words = left.words + right.words
    return True


def _append_phrase(chunks: list[Chunk], phrase: NounPhrase) -> None:
    """Appends `phrase`, and merges a preceding quantifier or possessor into it."""
    match chunks[-2:]:
        case [NounPhrase() as owner, Word(pos=Pos.POSSESSIVE)]:
            phrase.words = owner.words + phrase.words
            phrase.dependents += [*owner.dependents, owner.head]
            phrase.triples += [*owner.triples, (owner.head, "have", phrase.head)]
            del chunks[-2:]
        case [NounPhrase() as measure, Word(text="of")] if _try_merge_partitive(measure, phrase):
            del chunks[-2:]
        case [Word(pos=Pos.NUMBER | Pos.DETERMINER) as amount, Word(text="of")]:
            phrase.head.count = parse_count([amount], is_plural=True) or phrase.head.count
            del chunks[-2:]
    chunks.append(phrase)


def _get_leading_text(chunks: Sequence[Chunk]) -> str:
    """Returns the text before the first noun phrase."""
    words = itertools.takewhile(lambda chunk: isinstance(chunk, Word), chunks)
    return " ".join(word.text for word in words if isinstance(word, Word))


def _strip_frame(chunks: list[Chunk]) -> list[Chunk]:
    """Drops an opening such as "this photo shows" or "in the picture", which names no object."""
    start = next((i for i, chunk in enumerate(chunks) if isinstance(chunk, NounPhrase)), None)
    if start is None or not isinstance(frame := chunks[start], NounPhrase):
        return chunks
    prefix, rest = _get_leading_text(chunks), chunks[start + 1 :]
    if frame.head.head_noun not in IMAGE_NOUNS and frame.head.name != "scene":
        return chunks  # "a street scene" is not a frame
    if prefix == "in":
        return rest
    if re.fullmatch("(this|it)? ?(is|'s)?", prefix) and (
        predicate := _FRAME_PREDICATE.match(_get_leading_text(rest))
    ):
        return rest[len(predicate[0].split()) :]
    return chunks


def _is_unmarked_possessor(words: Sequence[Word], i: int) -> bool:
    """Detects the possessor in "the mans hat" and "dogs tail", but not in "boys jacket"."""
    text, following = words[i].text, words[i + 1]
    if words[i].pos is not Pos.NOUN or following.pos not in (Pos.NOUN, Pos.ADJECTIVE):
        return False
    if text in ("mens", "womens") or not text.endswith("s") or not is_animate(text[:-1]):
        return False
    is_specific = words[i - 1].pos is Pos.DETERMINER and following.pos is Pos.NOUN
    return is_specific or text.endswith("mans") or singularize(following.text) in BODY_PARTS


def _find_zero_relative(words: Sequence[Word]) -> int | None:
    """Returns the index at which "that" is omitted, as in "bench people sit on", or None."""
    clause = re.fullmatch("[d#]*[an&]*n(n)(?:b?vi?|bi)[.]", "".join(map(_encode_pos, words)))
    if not clause or words[-2].text not in _STRANDED_WORDS:
        return None
    antecedent, subject = words[clause.start(1) - 1 : clause.end(1)]
    is_single_phrase = is_compound(antecedent, subject) or antecedent.text in ATTRIBUTIVE_NOUNS
    is_agent = get_super_class(subject.text) in ("person", "animal", "vehicle")
    return clause.start(1) if is_agent and not is_single_phrase else None


def _restore_omissions(words: list[Word]) -> Iterator[Word]:
    """Yields `words`, with any "that" or possessive marker that the caption omits."""
    relative_index = _find_zero_relative(words)
    for i, word in enumerate(words):
        if i == relative_index:
            yield Word("that", Pos.RELATIVE, word.token)
        if i + 1 not in (relative_index, len(words)) and _is_unmarked_possessor(words, i):
            yield Word(word.text[:-1], Pos.NOUN, word.token)
            yield Word("'s", Pos.POSSESSIVE, word.token)
        else:
            yield word


def chunk_words(words: list[Word]) -> list[Chunk]:
    """Returns `words` with each noun phrase's span replaced by a `NounPhrase`."""
    words = list(_restore_omissions(words))
    codes = "".join(map(_encode_pos, words))
    chunks: list[Chunk] = []
    consumed = 0
    for match in _NOUN_PHRASE.finditer(codes):
        start, end = match.span()
        if _is_nominal(words[start:end], words[start - 1] if start else None):
            chunks += words[consumed:start]
            _append_phrase(chunks, build_noun_phrase(words[start:end]))
            consumed = end
    return _strip_frame(chunks + words[consumed:])
