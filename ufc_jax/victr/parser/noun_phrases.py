"""Converts the words of a noun phrase to a name, its attributes and its count."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ufc_jax.victr.classes import COCO_CLASSES, get_super_class
from ufc_jax.victr.parser.lexicon import has_lemma, parse_word_list, singularize
from ufc_jax.victr.parser.quantities import QUANTIFIERS, Mention, Triple, parse_number
from ufc_jax.victr.parser.tagging import CLOSED_COMPOUNDS, SHADES, is_compound
from ufc_jax.victr.parser.tokens import BODY_PARTS, COLORS, INVARIANT_NOUNS, Pos, Word

# Nouns that become attributes of the next noun. Other nouns form a compound with it.
ATTRIBUTIVE_NOUNS = parse_word_list("""metal, wood, brick, glass, stone, plastic, concrete, cement,
    asphalt, steel, iron, chrome, tin, aluminum, brass, copper, marble, granite, porcelain, ceramic,
    clay, wicker, straw, bamboo, wire, mesh, hardwood, pine, leather, fur, denim, cotton, wool,
    velvet, silk, lace, rubber, tile, gravel, dirt, rock, paper, plaid, square, round, oval, baby,
    adult, male, female, toy, giant, dark, cream, cobblestone, mahogany, oak, foam, canvas, linen,
    vinyl, lavender, mini""")
_ATTRIBUTE_SUFFIXES = parse_word_list("colored, coloured, skinned, shaped, sized, decker, link")
# Nouns with a plural form that denote one object.
_PLURALIA_TANTUM = parse_word_list("""glasses, sunglasses, eyeglasses, goggles, jeans, pants,
    shorts, trousers, scissors, tongs, binoculars, headphones, clothes, overalls, pajamas,
    leggings""")
# "A bus door" is the door of a bus.
_PART_NOUNS = BODY_PARTS | parse_word_list(
    "branch, screen, engine, door, frame, lid, handle, tire, wheel"
)
_POSITIONS = parse_word_list("left, right, front, back, rear, hind")
_ROOMS = parse_word_list("bathroom, kitchen, bedroom")
# "A dark haired man" has dark hair.
_POSSESSIVE_MODIFIERS = {
    "haired": "hair", "eyed": "eye", "legged": "leg", "leaved": "leaf", "leafed": "leaf",
    "sleeved": "sleeve", "sleeve": "sleeve", "framed": "frame", "screen": "screen",
}  # fmt: skip
_COVERING_MODIFIERS = {"covered": "cover", "capped": "cover", "lined": "line"}
_INDEFINITE_PRONOUNS = parse_word_list("someone, somebody")


@dataclass
class NounPhrase:
    """A noun phrase. Only `head` takes part in relations outside the phrase."""

    words: list[Word]
    head: Mention
    dependents: list[Mention] = field(default_factory=list)
    triples: list[Triple] = field(default_factory=list)

    @property
    def is_definite(self) -> bool:
        return self.words[0].text == "the"

    @property
    def is_bare(self) -> bool:
        return self.words[0].pos is not Pos.DETERMINER

    @property
    def has_possessive(self) -> bool:
        return self.words[0].text in ("his", "her", "its", "their")


def extract_attributes(words: Sequence[Word]) -> list[str]:
    """Returns the attributes that the modifiers express. "light blue" is one attribute."""
    texts = [word.text for word in words if word.pos in (Pos.ADJECTIVE, Pos.NOUN, Pos.VERB)]
    attributes: list[str] = []
    for previous, text in zip(["", *texts], texts, strict=False):
        if previous in COLORS and text in ("colored", "coloured", "color"):
            continue
        if (previous in SHADES and text in COLORS) or (previous and text in _ATTRIBUTE_SUFFIXES):
            attributes[-1] += f" {text}"
        else:
            attributes.append("wooden" if text == "wood" else text)
    return attributes


def parse_count(words: Sequence[Word], is_plural: bool) -> int | None:
    """Returns the count that the determiners and numerals in `words` express, if any."""
    texts = [word.text for word in words if word.pos in (Pos.DETERMINER, Pos.NUMBER)]
    numbers = [value for text in texts if (value := parse_number(text)) is not None]
    if "no" in texts:
        return 0
    # "Two dog" is a typo, but "a 2 story house" and "747 jet" are single objects.
    if numbers and (is_plural or (words[0].pos is Pos.NUMBER and numbers[0] < 10)):
        return math.prod(numbers) if texts[-1] in QUANTIFIERS else numbers[0]
    return next((QUANTIFIERS[text] for text in texts if text in QUANTIFIERS), None)


def _count_name_words(words: Sequence[Word]) -> int:
    """Returns how many of the final words form the object's name."""
    length = 1
    for word, following in reversed(list(itertools.pairwise(words[-3:]))):
        if word.text in _POSITIONS and singularize(following.text) in _PART_NOUNS:  # "left hand"
            return length + 1
        if is_compound(word, following):
            return length + 1  # "a toy fire hydrant" is still a fire hydrant
        is_attributive = word.text in ATTRIBUTIVE_NOUNS or word.text in _ATTRIBUTE_SUFFIXES
        is_brand = not has_lemma(word.text)
        if is_attributive or is_brand or word.pos is not Pos.NOUN:
            break
        length += 1
    return length


def _build_mention(words: Sequence[Word]) -> Mention:
    split = len(words) - _count_name_words(words)
    modifiers, (*compound, noun) = words[:split], [word.text for word in words[split:]]
    is_plural = words[-1].is_plural
    count = parse_count(modifiers, is_plural or noun in INVARIANT_NOUNS)
    if count is None and words[0].text in ("a", "an"):
        is_plural = False
    is_tableware = noun == "glasses" and (count or "wine" in compound)
    if noun in _PLURALIA_TANTUM and not is_tableware:
        is_plural = False
    else:
        noun = "person" if noun in _INDEFINITE_PRONOUNS else singularize(noun)
    name = " ".join([*compound, noun])
    closed_form = name.replace(" ", "")
    if closed_form in COCO_CLASSES or closed_form in CLOSED_COMPOUNDS:  # "surf board"
        name = closed_form
    return Mention(name, extract_attributes(modifiers), is_plural, count)


def build_noun_phrase(words: list[Word]) -> NounPhrase:
    """Builds a phrase. Modifiers such as "snow covered" and "dark haired" become dependents."""
    for i, (previous, word) in enumerate(itertools.pairwise(words[:-1])):
        is_covering = word.text in _COVERING_MODIFIERS and previous.pos is Pos.NOUN
        if is_covering or (word.text in _POSSESSIVE_MODIFIERS and previous.pos is Pos.ADJECTIVE):
            phrase = build_noun_phrase(words[:i] + words[i + 2 :])
            if is_covering:
                dependent = _build_mention([previous])
                triple = dependent, _COVERING_MODIFIERS[word.text], phrase.head
            else:
                dependent = Mention(
                    _POSSESSIVE_MODIFIERS[word.text], [previous.text], phrase.head.is_plural
                )
                triple = phrase.head, "have", dependent
            return NounPhrase(
                words, phrase.head, [*phrase.dependents, dependent], [*phrase.triples, triple]
            )
    return _split_compound(words)


def _split_compound(words: list[Word]) -> NounPhrase:
    """Splits a compound that denotes two objects, such as "tree branch" or "bathroom sink"."""
    head = _build_mention(words)
    modifier, _, noun = head.name.rpartition(" ")
    if (
        noun in _PART_NOUNS
        and (get_super_class(modifier) or modifier == "tree")
        and not get_super_class(head.name)
    ):
        owner, head.name = Mention(modifier), noun
        return NounPhrase(words, head, [owner], [(owner, "have", head)])
    if modifier in _ROOMS and (get_super_class(noun) or noun in ("mirror", "wall", "floor")):
        room, head.name = Mention(modifier), noun
        return NounPhrase(words, head, [room], [(head, "in", room)])
    if modifier in ("word", "letter"):  # "the word stop"
        head.name = modifier
        head.attributes.append(noun)
    elif modifier and noun == "scene":
        head.name = modifier
    return NounPhrase(words, head)
