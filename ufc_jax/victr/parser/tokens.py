"""Converts spaCy's tokens to words: normalizes spelling, merges idioms and tags function words."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING

from ufc_jax.victr.classes import COCO_CLASSES, get_super_class
from ufc_jax.victr.parser.lexicon import (
    invert_word_lists,
    is_known_word,
    lemmatize,
    parse_word_list,
    singularize,
)
from ufc_jax.victr.parser.prepositions import (
    MAX_PREPOSITION_LENGTH,
    PREPOSITIONS,
    match_possessed_side,
    match_preposition,
)
from ufc_jax.victr.parser.quantities import parse_number

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

# Parts of speech. CONJUNCTION includes commas, and BOUNDARY ends a sentence. CONTENT marks a noun,
# adjective, verb or adverb that has not been tagged yet.
Pos = Enum(
    "Pos",
    """NOUN ADJECTIVE VERB ADVERB PREPOSITION DETERMINER NUMBER PRONOUN POSSESSIVE COPULA NEGATION
    CONJUNCTION RELATIVE SUBORDINATOR BOUNDARY CONTENT""",
)


@dataclass
class Word:
    """One or more tokens that act as a unit. `token` links it to the dependency parse."""

    text: str
    pos: Pos
    token: Token

    @property
    def is_participle(self) -> bool:
        text, lemma = self.text, lemmatize(self.text, "verb")
        if lemma in (None, text) or text.endswith("s") or text in _NOT_PARTICIPLES:
            return False
        return text.endswith(("ing", "ed")) or self.token.tag_ in ("VBN", "VBD")

    @property
    def is_past_participle(self) -> bool:
        return self.is_participle and not self.text.endswith("ing")

    @property
    def is_plural(self) -> bool:
        token = self.token
        if self.text not in INVARIANT_NOUNS:
            return singularize(self.text) != self.text
        if self.text != "cattle" and any(left.text in ("the", "this") for left in token.lefts):
            return token.doc[token.i + 1].tag_ == "VBP"  # only the verb shows it: "the sheep are"
        return token.tag_ == "NNS"


_FUNCTION_WORDS = invert_word_lists(
    {
        Pos.DETERMINER: """a, an, the, this, these, those, some, any, no, each, every, another,
            other, all, both, several, many, few, multiple, various, numerous, his, her, its, their,
            my, your, our""",
        Pos.PRONOUN: """it, them, him, he, she, they, we, i, you, itself, himself, herself,
            themselves""",
        Pos.COPULA: "is, are, was, were, be, been, being, am, 're, appears, appear, seems, seem",
        Pos.NEGATION: "not, n't, never",
        Pos.CONJUNCTION: "and, or, &, but, plus",
        Pos.RELATIVE: "that, which, who",
        Pos.SUBORDINATOR: "while, whilst, as, when, where, because",
        Pos.BOUNDARY: "., ;, !, ?, :",
        Pos.ADVERB: """there, here, very, together, also, just, almost, away, too, so, really, then,
            can't, will, could, may, might, currently, alone, well, today, somewhere, mostly,
            partly, exactly, only""",
    }
) | {",": Pos.CONJUNCTION, "/": Pos.CONJUNCTION, "whose": Pos.POSSESSIVE}
_IDIOMS = invert_word_lists(
    {
        Pos.PRONOUN: "each other, one another",
        Pos.CONJUNCTION: "as well as",
        Pos.ADVERB: "more than, in color, a total of",
        Pos.ADJECTIVE: """upside down, old fashioned, one way, no parking, stainless steel,
            high speed, multi colored""",
        Pos.NOUN: "t shirt, tee shirt",
    }
)
_SPELLINGS = invert_word_lists(
    {
        "t-shirt": "t shirt, tee shirt, tshirt, teeshirt",
        "multi-colored": "multi colored, multicolored, multicolor",
    }
)

COLORS = parse_word_list("""white, black, blue, green, red, brown, yellow, gray, grey, orange,
    silver, pink, tan, purple, beige, gold, maroon, teal, navy, khaki, turquoise, burgundy, blond,
    blonde""")
BODY_PARTS = parse_word_list("""hair, beard, mustache, eye, ear, nose, mouth, tongue, face, head,
    neck, arm, hand, leg, foot, paw, tail, horn, tusk, mane, wing, beak, fur""")
_NOT_PARTICIPLES = parse_word_list("ground, left, rose, bed, dove, bit, shot")
# Nouns whose plural equals their singular.
INVARIANT_NOUNS = parse_word_list("sheep, deer, fish, cattle, bison, moose, aircraft")
_ANIMATE_COLLECTIVES = parse_word_list("couple, family, group, crowd, team, animal")
# Correcting against the full dictionary would also replace brand names and new words.
_CORRECTION_TARGETS = parse_word_list("""people, woman, building, sitting, standing, holding,
    wearing, hanging, leaning, walking""").union(
    COCO_CLASSES, (name + "s" for name in COCO_CLASSES), COLORS, PREPOSITIONS
)


def is_animate(name: str) -> bool:
    return get_super_class(name) in ("person", "animal") or name in _ANIMATE_COLLECTIVES


def _tag_function_word(token: Token) -> Pos | None:
    """Returns the tag of a function word, CONTENT for other words, or None to drop the token."""
    text, previous = token.text, token.doc[token.i - 1]
    if text in ("'s", "'"):
        has_determiner = any(dependent.dep_ in ("det", "nummod") for dependent in previous.lefts)
        if (
            (previous.text in ("men", "women") and not has_determiner)  # "men's shoes"
            or (previous.text == "it" and token.doc[token.i - 2].text in PREPOSITIONS)  # "its"
        ):
            return None
        return Pos.COPULA if previous.text in _FUNCTION_WORDS else Pos.POSSESSIVE
    if token.dep_ == "expl":  # "there is" starts a new clause
        return Pos.BOUNDARY
    if text in ("that", "couple") and token.dep_ in ("det", "nummod"):
        return Pos.DETERMINER
    follows_copula = _FUNCTION_WORDS.get(previous.text) is Pos.COPULA
    if (
        (text == "single" and previous.text in ("a", "one"))
        or (text in ("color", "colour") and previous.text in COLORS)
        or (text in ("all", "both") and follows_copula and token.dep_ != "det")  # "are all wearing"
    ):
        return None
    if text in _FUNCTION_WORDS:
        return _FUNCTION_WORDS[text]
    if token.dep_ == "aux" and (text in ("do", "does", "did") or _is_modal(previous, token)):
        return None
    if parse_number(text) is not None:
        return Pos.NUMBER
    return Pos.CONTENT if re.search("[a-z]", text) else None


def _is_modal(previous: Token, token: Token) -> bool:
    """Distinguishes "a man can" from "a trash can"."""
    is_subject = is_animate(previous.text) or previous.tag_ == "PRP"
    return token.tag_ == "MD" and (is_subject or token.doc[token.i + 1].text == "be")


def _is_side_noun(texts: list[str], start: int) -> bool:
    """Detects "the inside of" and "what is left of", which are not prepositions."""
    context = texts[max(0, start - 2) : start] or [""]
    is_noun = context[-1] in ("the", "top", "bottom", "upper", "lower") or context[0] == "what"
    return texts[start] in ("left", "right", "inside", "outside") and is_noun


@lru_cache(maxsize=1 << 16)
def _correct_spelling(text: str) -> str:
    """Corrects a typo such as "girafe", and normalizes variant spellings."""
    if len(text) < 5 or not text.isalpha() or is_known_word(text) or get_super_class(text):
        return _SPELLINGS.get(text, text)
    candidates = [word for word in _CORRECTION_TARGETS if word[0] == text[0] and len(word) > 4]
    matches = difflib.get_close_matches(text, candidates, n=1, cutoff=0.83)
    return _SPELLINGS.get(text, matches[0] if matches else text)


def split_words(doc: Doc) -> Iterator[Word]:
    """Yields the words of `doc`. A span such as "t-shirt" or "in front of" is one word."""
    texts, start = [_correct_spelling(token.text) for token in doc], 0
    while start < len(doc):
        end, lookahead = start + 1, texts[start : start + MAX_PREPOSITION_LENGTH]
        while texts[end : end + 1] == ["-"] and not doc[end].whitespace_:
            end += 2
        if end > start + 1:
            yield Word("".join(texts[start:end]), Pos.CONTENT, doc[end - 1])
        elif idiom := next((i for n in (3, 2) if (i := " ".join(lookahead[:n])) in _IDIOMS), None):
            end = start + len(idiom.split())
            yield Word(_SPELLINGS.get(idiom, idiom), _IDIOMS[idiom], doc[start])
        elif lookahead[:3] == ["side", "by", "side"]:
            end = start + 3
            yield Word("side by side with", Pos.PREPOSITION, doc[start])
            yield Word("each other", Pos.PRONOUN, doc[start])
        elif side := match_possessed_side(lookahead):
            end = start + side[1]
            yield Word(side[0], Pos.PREPOSITION, doc[start])
            yield Word("it", Pos.PRONOUN, doc[end - 1])
        elif (preposition := match_preposition(lookahead)) and not _is_side_noun(texts, start):
            name, length = preposition
            end = start + length
            yield Word(name, Pos.PREPOSITION, doc[start])
        elif pos := _tag_function_word(doc[start]):
            yield Word(texts[start], pos, doc[start])
        start = end
