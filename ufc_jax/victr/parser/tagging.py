"""Assigns a part of speech to each content word.

spaCy's tagger was trained on complete sentences, and in a fragment it tags "towel" as a verb or
"surfing" as a noun. Its tags are therefore checked against the dictionary and the adjacent words.
"""

from typing import TYPE_CHECKING

from ufc_jax.victr.classes import COCO_CLASSES, get_super_class
from ufc_jax.victr.parser.lexicon import is_known_word, lemmatize, parse_word_list, singularize
from ufc_jax.victr.parser.tokens import BODY_PARTS, COLORS, Pos, Word, is_animate, split_words

if TYPE_CHECKING:
    from spacy.tokens import Doc

SHADES = parse_word_list("light, dark, bright, pale, deep, navy, neon, lime")
# Nouns that look like participles.
_ING_NOUNS = parse_word_list("""building, ceiling, clothing, railing, painting, awning, frosting,
    icing, topping, lettering, writing, siding, bedding, fencing, flooring, lighting, drawing,
    opening, netting, padding, piping, molding, paneling, seating, dressing, wedding, evening,
    morning, crossing, marking, carving, landing, clearing, scaffolding, earring, pudding, stuffing,
    carpeting, shelving, housing""")
# Compound nouns whose first word looks like a verb, an adjective or a material.
_COMPOUNDS = COCO_CLASSES.keys() | parse_word_list("""dining room, dining area, living room, living
    area, parking lot, parking space, parking garage, cutting board, bathing suit, swimming pool,
    shopping cart, shopping bag, frying pan, baking sheet, serving tray, steering wheel, washing
    machine, sleeping bag, landing gear, fishing pole, fishing boat, rocking chair, diving board,
    polar bear, remote control, french fry, orange juice, paper towel, wet suit, high chair, light
    pole, light post, light switch, light fixture, light bulb, street light, top hat, dirt bike,
    toilet paper, train track, railroad track, ski pole, ski lift""")
# One-word compounds that captions also write as two words.
CLOSED_COMPOUNDS = parse_word_list("""cellphone, wetsuit, countertop, stovetop, sidewalk,
    windshield, hillside, ponytail, lighthouse, briefcase, sweatshirt""")
_PLURAL_MODIFIERS = parse_word_list("""sports, clothes, glasses, sunglasses, jeans, arts, crafts,
    sales, electronics, drinks, games, goods, news""")  # as in "sports drink"
# Verbs that are seldom the second noun of a compound.
_ACTION_VERBS = parse_word_list("""sit, hold, wear, hang, lie, lay, eat, carry, have, look, lean,
    surround, graze, walk, play, ride, run, jump, leap, fly, rest, grow, swim, wait, catch, throw,
    pose, go, take, stand, hit, serve, touch, kick""")
_PRENOMINAL = (Pos.DETERMINER, Pos.NUMBER, Pos.POSSESSIVE, Pos.ADJECTIVE)
_PREVERBAL = (Pos.NOUN, Pos.COPULA, Pos.PRONOUN, Pos.RELATIVE, Pos.SUBORDINATOR, Pos.NEGATION)


def is_compound(word: Word, following: Word) -> bool:
    noun = singularize(following.text)
    return f"{word.text} {noun}" in _COMPOUNDS or word.text + noun in CLOSED_COMPOUNDS


def _is_verb_of_subject(subject: Word, word: Word, following: Word) -> bool:
    """Returns whether `word` is the verb of the noun `subject`: "dog runs", not "dog toys"."""
    lemma = lemmatize(word.text, "verb")
    has_verb_tag, is_action = word.token.tag_.startswith("VB"), lemma in _ACTION_VERBS
    agrees = (lemma != word.text) != subject.is_plural
    if (
        following.pos is Pos.COPULA
        or following.text == "of"
        # "tree tops swaying"
        or (not is_action and following.text.endswith("ing") and following.is_participle)
        or (singularize(word.text) in BODY_PARTS and not has_verb_tag)
    ):
        return False
    if is_animate(subject.text):
        if not agrees:  # "a man and a dog stand on a rock"
            return has_verb_tag or (is_action and following.pos is Pos.PREPOSITION)
        has_bare_object = following.pos is Pos.CONTENT and following.token.tag_.startswith(
            ("NN", "JJ")
        )
        has_complement = has_bare_object or following.pos in (Pos.PREPOSITION, Pos.SUBORDINATOR)
        return has_verb_tag or is_action or has_complement
    if (
        agrees
        and subject.is_plural
        and following.pos is Pos.PREPOSITION
        and not get_super_class(word.text)
        and subject.text not in _PLURAL_MODIFIERS
    ):
        return True  # "finches perch on", since a plural seldom starts a compound
    if not agrees or get_super_class(word.text):  # "park benches"
        return has_verb_tag and is_action
    return (has_verb_tag or is_action) and following.pos is not Pos.BOUNDARY


def _is_verb(previous: Word, word: Word, following: Word) -> bool:
    text, has_verb_tag = word.text, word.token.tag_.startswith("VB")
    lemma = lemmatize(text, "verb")
    if not lemma:  # "a woman texting", which the dictionary lacks
        return is_animate(previous.text) and text.endswith("ing") and not is_known_word(text)
    if text in COLORS or is_compound(previous, word) or is_compound(word, following):
        return False
    if text in ("has", "have"):
        return True
    takes_object = following.pos in (Pos.DETERMINER, Pos.PRONOUN, Pos.NUMBER)
    if text in _ING_NOUNS:
        has_subject = previous.pos is Pos.COPULA or is_animate(previous.text)
        return previous.pos not in _PRENOMINAL and (takes_object or has_subject)
    if previous.pos is Pos.ADJECTIVE and following.pos is Pos.PREPOSITION:
        # "an orange placed on a plate", "an orange sits on a plate", "a man in red sitting on it"
        return sum((previous.text in COCO_CLASSES, word.is_participle, lemma in _ACTION_VERBS)) > 1
    if previous.pos in _PRENOMINAL:
        # "a man in black riding a horse", "another holding a cup"
        return word.is_participle and takes_object
    if word.is_participle:
        if previous.pos is Pos.COPULA and any(left.dep_ == "expl" for left in previous.token.lefts):
            return False  # "there are chopped onions"
        if (
            (previous.pos is Pos.CONJUNCTION or previous.is_past_participle)
            and lemma in _ACTION_VERBS
            and not word.is_past_participle
        ):
            return True  # "and holding flowers"
        if previous.pos in _PREVERBAL:
            return has_verb_tag or text.endswith(("ing", "ed"))
        is_modifier = following.pos is Pos.CONTENT and word.token.dep_ in ("amod", "compound")
        may_start_phrase = (
            previous.pos in (Pos.BOUNDARY, Pos.PREPOSITION, Pos.VERB) or word.is_past_participle
        )
        return not (is_modifier or (may_start_phrase and following.pos is Pos.CONTENT))
    if previous.pos in (Pos.PRONOUN, Pos.RELATIVE, Pos.NEGATION):
        return has_verb_tag or previous.pos is Pos.RELATIVE
    if previous.text in ("has", "have") and word.token.tag_ == "VBN":
        return takes_object or following.pos is Pos.PREPOSITION
    if previous.pos is Pos.NOUN:
        is_bare = lemma == text and not (
            has_verb_tag or lemma in _ACTION_VERBS or previous.is_plural
        )
        if is_bare and not is_animate(previous.text):  # "the tennis court the man is on"
            return False
        return takes_object or _is_verb_of_subject(previous, word, following)
    if previous.text == "to":
        return takes_object or (lemma == text and (has_verb_tag or lemma in _ACTION_VERBS))
    if previous.pos is Pos.CONJUNCTION:
        joins_verb = word.token.head.tag_.startswith("VB") and following.pos is not Pos.CONTENT
        return takes_object or (has_verb_tag and (lemma in _ACTION_VERBS or joins_verb))
    return previous.pos is Pos.COPULA and word.token.tag_ == "VBN"


def _tag_content_word(previous: Word, word: Word, following: Word) -> Pos:
    text, tag = word.text, word.token.tag_
    if _is_verb(previous, word, following):
        return Pos.VERB
    can_be_noun, adjective_lemma = bool(lemmatize(text, "noun")), lemmatize(text, "adj")
    if (
        is_compound(word, following)
        or is_compound(previous, word)
        or text in _ING_NOUNS
        or (is_animate(text) and following.is_participle)  # "a female hitting a ball"
    ):
        return Pos.NOUN
    starts_phrase = previous.pos in (Pos.BOUNDARY, Pos.PREPOSITION, Pos.DETERMINER)
    precedes_noun = following.token.tag_.startswith("NN") and not following.is_participle
    is_mistagged = tag in ("NNP", "RB") and adjective_lemma == text and not get_super_class(text)
    if starts_phrase and precedes_noun and is_mistagged:
        return Pos.ADJECTIVE  # "small hill", "still water"
    has_adverb_tag = tag.startswith("RB") and previous.pos not in _PRENOMINAL
    if lemmatize(text, "adv") and (has_adverb_tag or (text.endswith("ly") and not adjective_lemma)):
        return Pos.ADVERB
    is_phrase_final = following.pos in (Pos.PREPOSITION, Pos.BOUNDARY, Pos.COPULA)
    if previous.pos is Pos.DETERMINER and is_phrase_final and can_be_noun and word.is_participle:
        return Pos.NOUN  # "a moped"
    is_head = previous.pos in _PRENOMINAL and following.pos is not Pos.CONTENT
    is_predicate = previous.pos is Pos.COPULA and following.pos in (Pos.BOUNDARY, Pos.CONJUNCTION)
    is_adjective = (
        text in COLORS
        or word.is_participle
        or (text.endswith(("ed", "less")) and not can_be_noun)
        or (text in SHADES and following.text in COLORS)
        or (tag.startswith("JJ") and (adjective_lemma or not (can_be_noun or is_head)))
        or (adjective_lemma and (is_predicate or not can_be_noun))
        or ("-" in text and following.pos is Pos.CONTENT)
    )
    return Pos.ADJECTIVE if is_adjective else Pos.NOUN


def tag_words(doc: Doc) -> list[Word]:
    """Returns the tagged words of a lowercase text that ends in a period, without its adverbs."""
    words = list(split_words(doc))
    previous = boundary = Word(".", Pos.BOUNDARY, doc[-1])
    for word, following in zip(words, [*words[1:], boundary], strict=False):
        if word.pos is Pos.CONTENT:
            word.pos = _tag_content_word(previous, word, following)
        elif word.text == "her" and following.pos not in (Pos.CONTENT, Pos.NUMBER):
            word.pos = Pos.PRONOUN
        elif word.text == "it" and previous.pos is Pos.PREPOSITION and following.text in BODY_PARTS:
            word.text, word.pos = "its", Pos.DETERMINER
        elif word.pos is Pos.NUMBER and previous.pos is Pos.NOUN:
            word.pos = Pos.ADVERB  # the number in "gate 5" is not a count
        if word.pos is not Pos.ADVERB:
            previous = word
    return [word for word in words if word.pos is not Pos.ADVERB]
