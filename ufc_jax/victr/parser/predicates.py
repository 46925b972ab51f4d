"""Determines the label and direction of a relation from its verb and prepositions."""

from dataclasses import dataclass, field

from ufc_jax.victr.parser.lexicon import lemmatize, parse_word_list
from ufc_jax.victr.parser.quantities import Mention, Triple
from ufc_jax.victr.parser.tokens import BODY_PARTS, Word, is_animate

Conjuncts = list[Mention]  # "a cat and a dog"

# Verbs that mean no more than "is".
_LIGHT_VERBS = parse_word_list("locate, see, situate, position, show, place, picture")
# After these, "by" means "beside".
_STATIVE_VERBS = _LIGHT_VERBS | parse_word_list("park, seat, dock, stop, gather, set")
_VERB_SYNONYMS = {"lie": "lay", "seat": "sit"}  # captions use them interchangeably
_CONTAINERS = parse_word_list("""cup, glass, mug, bowl, bottle, box, bag, basket, jar, can, vase,
    pot, pan, container, bucket, pitcher, crate, carton""")
_HOLDERS = parse_word_list("tray, platter, dish, pool, field, forest, shelf")
_DEPICTIONS = parse_word_list(
    "picture, photo, photograph, painting, drawing, portrait, statue, map"
)
_CLOTHES = parse_word_list("""shirt, t-shirt, top, blouse, sweater, sweatshirt, hoodie, jersey,
    jacket, coat, vest, suit, wetsuit, swimsuit, bikini, uniform, costume, outfit, dress, skirt,
    pants, jeans, shorts, hat, cap, helmet, mask, tie, scarf, glasses, sunglasses, boot, shoe,
    clothes, clothing, gear, attire, sneaker, sock, glove, goggles, apron, robe, gown""")


def is_body_part(mention: Mention) -> bool:
    return mention.head_noun in BODY_PARTS


def is_worn(clothes: Mention, wearer: Mention) -> bool:
    return clothes.head_noun in _CLOTHES and is_animate(wearer.name)


def _resolve_genitive(subject: Mention, target: Mention, is_contents: bool) -> Triple:
    """Resolves "of": "a cup of tea" is tea in cup, and "the leg of a table" is table have leg."""
    if subject.head_noun in _DEPICTIONS:
        return subject, "of", target
    if is_contents and subject.head_noun in _CONTAINERS:
        return target, "in", subject
    if is_contents and subject.head_noun == "plate":
        return target, "on", subject
    if subject.head_noun in _HOLDERS:
        return subject, "have", target
    return target, "have", subject


@dataclass
class Predicate:
    """A relation's subjects, verb and prepositions, without its object."""

    subjects: Conjuncts
    verb: Word | None = None
    prepositions: list[str] = field(default_factory=list)
    is_negated: bool = False
    is_contents: bool = False  # "a basket of eggs", unlike "the basket of a bicycle"
    complement: str = ""  # the " photo" of "take photo", which is not an object

    @property
    def verb_lemma(self) -> str:
        """The canonical lemma; empty without a verb, or for a light verb with a preposition."""
        lemma = lemmatize(self.verb.text, "verb") or self.verb.text if self.verb else ""
        is_light = lemma in _LIGHT_VERBS and self.prepositions
        return "" if is_light else _VERB_SYNONYMS.get(lemma, lemma) + self.complement

    @property
    def preposition(self) -> str:
        return self.prepositions[-1] if self.prepositions else ""

    @property
    def negates_object(self) -> bool:
        """Whether the object is absent: "without a hat", "not wearing a hat"."""
        is_absent = self.is_negated and self.verb_lemma in ("have", "wear", "hold", "carry")
        return is_absent or self.preposition == "without"

    def make_triple(self, subject: Mention, target: Mention) -> Triple:
        is_stative = self.verb and lemmatize(self.verb.text, "verb") in _STATIVE_VERBS
        is_passive = self.verb and self.verb.is_past_participle and not is_stative
        match self.verb_lemma, self.preposition:
            case (verb_lemma, "by") | ("cover" as verb_lemma, "in" | "with") if is_passive:
                return target, verb_lemma, subject
            case "", "of":
                return _resolve_genitive(subject, target, self.is_contents)
            case _, "full of":
                return subject, "fill with", target
            case (("" | "dress"), "in") if is_worn(target, subject):
                return subject, "wear", target
            case "hold", "up" | "on" | "onto" if not is_passive:
                return subject, "hold", target
            case "hold", "in" if is_passive and is_body_part(target):
                return target, "hold", subject
            case "", "with" if is_body_part(target):
                return subject, "have", target
        return subject, f"{self.verb_lemma} {self.preposition}".strip(), target
