"""Matches simple and multiword prepositions, and maps synonyms to one canonical form."""

import re

from ufc_jax.victr.parser.lexicon import invert_word_lists, parse_word_list

PREPOSITIONS = parse_word_list("""on, in, at, of, with, without, by, to, from, for, under, over,
    above, behind, beside, near, inside, outside, between, against, around, across, along,
    alongside, through, up, down, off, out, into, onto, toward, towards, past, beyond, among,
    within, during, about, like, next to, close to, out of, across from, away from, full of, ahead
    of, adjacent to, opposite, after, before, left of, right of""")
_SYNONYMS = {
    "under": "below, beneath, underneath, down below",
    "above": "up above",
    "on top of": "atop, ontop of, atop of, at top of",
    "on bottom of": "at bottom of",
    "on edge of": "at edge of",
    "on side of": "at side of, by side of",
    "on": "upon, up on, on to",
    "in": "up in",
    "into": "in to",
    "in front of": "infront of, infront",
    "inside": "inside of",
    "outside": "outside of",
    "off": "off of",
    "between": "in between",
    "near": "nearby, near to, near by",
    "beside": "besides",
    "among": "amongst, amid, amidst",
    "through": "thru",
    "alongside": "along side, along side of",
    "against": "up against",
    "with": "along with, w/",
    "left of": "further left than, farther left than",
    "right of": "further right than, farther right than",
    "higher than": "higher up than",
    "lower than": "lower down than",
}
_CANONICAL_FORMS = {name: name for name in PREPOSITIONS} | invert_word_lists(_SYNONYMS)
_HAND = r"(?:(?:- )?hand )?"
# "on the left side of", "in front of", "to the far right of"
_REGION = re.compile(
    r"(on|in|at|to|along|near|by|down|over|off|from) (?:the |a )?(?:far |immediate |very )?"
    rf"((?:top |bottom |upper |lower )?(?:left |right |both |each |either |other )?){_HAND}"
    r"(top|bottom|front|back|rear|sides?|edges?|ends?|middle|center|corner|left|right)"
    r" (?:of|from)\b"
)
# "to its left", but not "on his left wrist"
_POSSESSED_SIDE = re.compile(
    rf"(\w+) (?:its|his|her|their) (?:immediate )?(left|right)(?: {_HAND}side)?"
    r"(?= (?:[,.;]|(?:and|is|are|there|an?|the|one|two|three|four|five|\d+|sits?|stands?) ))"
)
MAX_PREPOSITION_LENGTH = 10  # words


def match_possessed_side(words: list[str]) -> tuple[str, int] | None:
    """Matches a leading "to its left". Returns "to left of" and the span's length in words."""
    side = _POSSESSED_SIDE.match(" ".join(words)) if words[0] in ("on", "at", "to") else None
    return (f"{side[1]} {side[2]} of", len(side[0].split())) if side else None


def match_preposition(words: list[str]) -> tuple[str, int] | None:
    """Returns the canonical form and word count of the longest preposition that starts `words`."""
    if region := _REGION.match(" ".join(words)):
        phrase = f"{region[1]} {region[2]}{region[3]} of"
        return _CANONICAL_FORMS.get(phrase, phrase), len(region[0].split())
    if words[0].endswith("er") and words[1:2] == ["than"]:
        return f"{words[0]} than", 2
    candidates = ((_CANONICAL_FORMS.get(" ".join(words[:length])), length) for length in (3, 2, 1))
    return next(((name, length) for name, length in candidates if name), None)
