"""Extracts (subject, relation, object) triples from a sequence of words and noun phrases.

The rules rely mostly on word order, because the dependency parse of a fragment often has the wrong
root. The parse resolves preposition attachment and the scope of conjunctions.
"""

import itertools
import re
from collections.abc import Sequence

from ufc_jax.victr.parser.chunking import IMAGE_NOUNS, Chunk
from ufc_jax.victr.parser.lexicon import parse_word_list
from ufc_jax.victr.parser.noun_phrases import NounPhrase, extract_attributes
from ufc_jax.victr.parser.predicates import Conjuncts, Predicate, is_body_part, is_worn
from ufc_jax.victr.parser.quantities import Mention, Triple
from ufc_jax.victr.parser.tokens import COLORS, Pos, Word, is_animate

MAX_CONJUNCTS = 8  # that share a relation, so that a scene's size is linear in its caption's

_SIDES = parse_word_list("left, right, top, bottom, front, back, side, middle, center")
_REGIONS = _SIDES | parse_word_list("background, foreground, distance")
# "on the left", "at the top", "on the right-hand side"
_REGION_PHRASE = re.compile(
    rf"(?:the )?(?:far )?({'|'.join(sorted(_REGIONS))})(?:(?:[ -]hand)? side)?"
)
# (region, relation, opposite region): objects in the two regions have that relation.
_OPPOSITES = (("left", "left of", "right"), ("top", "above", "bottom"))
_VERTICAL_REGIONS = {"above": "top", "under": "bottom"}
# Their object may be an implicit "it".
_INTRANSITIVE_PREPOSITIONS = parse_word_list("above, under, behind, beside, near")
_PRONOUN_NOUNS = {"he": "man", "she": "woman", "they": "person"}
_PARTICLES = parse_word_list("up, down, out")
# A following preposition attaches to their object.
_PLACEMENT_VERBS = parse_word_list("put, pour, place, load, dip, set, stick")
# Their object is the subject of the next verb.
_OBJECT_CONTROL_VERBS = parse_word_list("watch, see, help, make, let")
# Path prepositions attach to the verb, and goal prepositions to its object.
_PATH_PREPOSITIONS = parse_word_list("down, up, along, across, through, past, toward, towards")
_GOAL_PREPOSITIONS = parse_word_list("into, onto, out of, from, over, to")


def _has_pos(chunk: Chunk, *tags: Pos) -> bool:
    return isinstance(chunk, Word) and chunk.pos in tags


def _is_finite_verb(chunk: Chunk) -> bool:
    if isinstance(chunk, Word) and chunk.pos is Pos.VERB:
        return not chunk.is_participle
    return isinstance(chunk, Word) and chunk.pos is Pos.COPULA and chunk.text != "being"


def _is_body_phrase(chunk: Chunk) -> bool:
    return isinstance(chunk, NounPhrase) and is_body_part(chunk.head)


def _is_possessed_body_phrase(chunk: Chunk) -> bool:
    return isinstance(chunk, NounPhrase) and chunk.has_possessive and is_body_part(chunk.head)


def _is_agent(conjuncts: Conjuncts) -> bool:
    return bool(conjuncts) and is_animate(conjuncts[0].name)


def _is_relative_location(location: Chunk) -> bool:
    if isinstance(location, NounPhrase):
        return location.head.name in _SIDES
    return location.pos is Pos.PRONOUN


def _is_locative_inversion(chunks: Sequence[Chunk]) -> bool:
    """Detects a location before its subject, as in "above it is a cat" or "on the left, a cat"."""
    match chunks:
        case [Word(pos=Pos.PREPOSITION), location, *rest] if _is_relative_location(location):
            for chunk in rest[:2]:
                if isinstance(chunk, NounPhrase) or chunk.text == "there":
                    return True
                if chunk.text != "," and not _is_finite_verb(chunk):
                    break
    return False


class _RelationExtractor:
    """Consumes chunks from left to right, and tracks the possible heads of the next chunk."""

    def __init__(self) -> None:
        self.mentions: list[Mention] = []
        self.triples: list[Triple] = []
        self.possessives: list[Triple] = []  # from "his", "her", "its" and "their"
        self.mention_by_token: dict[int, Mention] = {}
        self.topic: Conjuncts = []  # the caption's first subject
        self.fronted: tuple[Predicate, Conjuncts] | None = None  # "on the table is a cat"
        self.fronted_region: tuple[str, str] | None = None  # "on the left is a cat"
        self.regions: dict[str, Conjuncts] = {}  # keyed by "left", "top" and so on
        self._start_clause([])

    def _start_clause(self, subject: Conjuncts, gap: Conjuncts | None = None) -> None:
        self.subject = subject
        self.last_phrase = subject  # with its conjuncts
        self.agent: Conjuncts = []  # the subject of the last verb
        self.gap = gap  # "the shirt" in "the shirt that the man is wearing"
        self.pending: Predicate | None = None  # has no object yet
        self.completed: Predicate | None = None  # its object is `last_phrase`
        self.outer: Predicate | None = None  # `completed` before the last "of"
        self.has_finite_verb = False
        self.topic = self.topic or subject
        if self.fronted and subject:
            (predicate, targets), self.fronted = self.fronted, None
            predicate.subjects = subject
            self._add_triples(predicate, targets)
        if self.fronted_region and subject:
            self._assign_region(subject, *self.fronted_region)
            self.fronted_region = None

    def _assign_region(self, conjuncts: Conjuncts, region: str, attribute: str) -> None:
        self.regions[region] = self.agent = conjuncts  # as after a verb, "and" then starts a clause
        _add_attributes(conjuncts, [attribute])

    def consume_chunk(self, previous: Chunk, chunk: Chunk, lookahead: Sequence[Chunk]) -> None:
        following = lookahead[0] if lookahead else chunk
        match chunk:
            case Word(pos=Pos.CONJUNCTION | Pos.SUBORDINATOR) if _is_locative_inversion(lookahead):
                self._close_pending()
                self._start_clause([])
            case NounPhrase():
                self._handle_noun_phrase(previous, chunk, following)
            case Word(pos=Pos.VERB | Pos.COPULA):
                self._handle_verb(previous, chunk)
            case Word(pos=Pos.PREPOSITION):
                self._handle_preposition(previous, chunk, following)
            case Word(pos=Pos.PRONOUN):
                self._handle_pronoun(chunk)
            case Word(pos=Pos.ADJECTIVE):
                self._handle_adjective(previous, chunk)
            case Word(pos=Pos.NEGATION) if self.pending:
                self.pending.is_negated = True
            case Word(pos=Pos.SUBORDINATOR):
                self._close_pending()
            case Word(pos=Pos.BOUNDARY):
                self._close_pending()
                self._start_clause([])

    def _add_triples(self, predicate: Predicate, targets: Conjuncts) -> None:
        if predicate.negates_object:
            for target in targets:
                target.count = 0
        elif not predicate.is_negated:
            self.triples += [
                predicate.make_triple(subject, target)
                for subject in predicate.subjects
                for target in targets
            ]

    def _close_pending(self) -> None:
        """Closes a predicate that has no object. In "a man standing", the verb is an attribute."""
        predicate, self.pending = self.pending, None
        if not predicate or predicate.is_negated:
            return
        subjects, verb, preposition = predicate.subjects, predicate.verb, predicate.preposition
        if self.gap and (predicate.verb_lemma or preposition):
            self._add_triples(predicate, self.gap)
            self.gap = None
        elif preposition in _INTRANSITIVE_PREPOSITIONS and (owners := self._pop_owners(subjects)):
            self._add_triples(predicate, owners)  # "a table with a cat underneath"
        elif verb and predicate.verb_lemma and verb.is_participle:
            particle = f" {preposition}" if preposition in _PARTICLES else ""
            _add_attributes(subjects, [verb.text + predicate.complement + particle])
        elif preposition in _VERTICAL_REGIONS:  # "a cat above and a dog below"
            self.regions[_VERTICAL_REGIONS[preposition]] = subjects
        elif preposition == "on" and not verb and self.triples:
            wearer, label, clothes = self.triples[-1]
            if label in ("have", "with") and is_animate(wearer.name):  # "has a hat on"
                self.triples[-1] = wearer, "wear", clothes
        if preposition in ("inside", "outside"):
            _add_attributes(subjects, [preposition])

    def _handle_noun_phrase(self, previous: Chunk, phrase: NounPhrase, following: Chunk) -> None:
        # Lists often lack their commas.
        is_conjunct = _has_pos(previous, Pos.CONJUNCTION) or (
            isinstance(previous, NounPhrase) and not phrase.is_definite
        )
        if is_conjunct:
            self._close_pending()
            if self.completed and self.completed.is_contents and not phrase.is_bare:
                # "a cup of tea and a spoon" makes "spoon" a conjunct of "cup"
                self.last_phrase, self.completed = self.completed.subjects, self.outer
        if self.pending and self._try_as_attribute(self.pending, phrase, following):
            return
        head = phrase.head
        if (
            _has_pos(previous, Pos.BOUNDARY)
            and phrase.is_definite
            and not (head.attributes or phrase.dependents)
        ):
            head = next((mention for mention in self.mentions if mention.name == head.name), head)
        self.mentions += [
            mention for mention in (*phrase.dependents, head) if mention not in self.mentions
        ]
        self.triples += phrase.triples
        if phrase.has_possessive and (owners := self.agent or self.subject):
            self.possessives.append((owners[0], "have", (phrase.dependents or [head])[0]))
        self.mention_by_token |= {word.token.i: head for word in phrase.words}
        if self.pending and self.pending.prepositions and not self.pending.subjects:
            self.fronted, self.pending = (self.pending, [head]), None
        elif self.fronted and isinstance(previous, Word) and previous.text == "and":
            self.fronted = self.fronted[0], [*self.fronted[1], head][-MAX_CONJUNCTS:]
        elif (
            self.pending
            and self.pending.subjects
            and (self.pending.verb or self.pending.prepositions)
        ):
            self._add_triples(self.pending, [head])
            self.last_phrase, self.completed, self.pending = [head], self.pending, None
        elif is_conjunct and self.last_phrase and not self._is_new_subject(phrase, following):
            self.last_phrase = [*self.last_phrase, head][-MAX_CONJUNCTS:]
            if self.completed:
                self._add_triples(self.completed, [head])
            else:
                self.subject = self.last_phrase
        else:
            is_relative = isinstance(previous, NounPhrase) or _has_pos(previous, Pos.RELATIVE)
            self._start_clause([head], self.subject if is_relative and not self.agent else None)

    def _is_new_subject(self, phrase: NounPhrase, following: Chunk) -> bool:
        """Returns whether a phrase after "and" starts a clause instead of adding a conjunct."""
        if not self.completed:
            return bool(self.agent)
        if _is_finite_verb(following) and self.has_finite_verb:
            return True
        head_mention = self.mention_by_token.get(phrase.words[-1].token.head.i)
        if head_mention in self.subject and _has_pos(following, Pos.PREPOSITION):
            return True
        return (
            _is_agent([phrase.head])
            and _is_agent(self.agent or self.subject)
            and not _is_agent(self.last_phrase)
        )

    def _try_as_attribute(self, predicate: Predicate, phrase: NounPhrase, following: Chunk) -> bool:
        """Consumes a phrase that is not a new object, and returns whether it did.

        Examples are "is a surfer", "in black" and "on the left".
        """
        head, subjects, preposition = phrase.head, predicate.subjects, predicate.preposition
        text = " ".join(word.text for word in phrase.words)
        if predicate.verb_lemma == "take" and head.name in IMAGE_NOUNS and not preposition:
            predicate.complement = " photo"  # which is not an object in the scene
            return True
        if phrase.dependents or (isinstance(following, Word) and following.text == "of"):
            return False
        is_frame = head.name in IMAGE_NOUNS and text.split()[:-1] in (["the"], ["this"])
        if is_frame and preposition.endswith(" of"):
            preposition, _, side = preposition.removesuffix(" of").partition(" ")
            text = f"the {side}"  # "on the left of the picture" is "on the left"
        region = _REGION_PHRASE.fullmatch(text) if preposition in ("on", "in", "at", "to") else None
        if not subjects:
            if region:
                self.fronted_region, self.pending = (region[1], f"{preposition} {text}"), None
            return bool(region)
        is_last_object = (
            self.completed and self.completed.preposition != "of" and subjects == self.last_phrase
        )
        attributes = []
        if not predicate.verb and not preposition:
            attributes = [*head.attributes, head.name]
        elif preposition == "in" and head.name in COLORS and phrase.is_bare:
            attributes = [f"in {text}"]
            predicate.verb = None if predicate.verb_lemma == "dress" else predicate.verb
        elif not (is_frame and predicate.preposition == "in"):
            if not region:
                return False
            is_on_side = is_last_object and region[1] in _SIDES and not self.regions
            if is_on_side and (owners := self._pop_owners(subjects)):  # "a pole with a lamp on top"
                self._add_triples(
                    Predicate(subjects, None, [f"{preposition} {region[1]} of"]), owners
                )
            else:
                self._assign_region(
                    [] if predicate.is_negated else subjects, region[1], f"{preposition} {text}"
                )
        _add_attributes(subjects, [] if predicate.is_negated else attributes)
        predicate.prepositions = []
        self._close_pending()
        return True

    def _pop_owners(self, possessions: Conjuncts) -> Conjuncts:
        """Removes triples such as "plate with food", which "on it" replaces. Returns the owners."""
        removed = [
            triple
            for triple in self.triples
            if triple[1] in ("with", "have") and triple[2] in possessions
        ]
        self.triples = [triple for triple in self.triples if triple not in removed]
        return list(dict.fromkeys(owner for owner, _, _ in removed))

    def _handle_verb(self, previous: Chunk, verb: Word) -> None:
        is_negated = _has_pos(previous, Pos.NEGATION)
        if _has_pos(previous, Pos.CONJUNCTION, Pos.SUBORDINATOR):
            self._close_pending()
            self.agent = self.agent or self.subject
        elif not self.pending:
            self.agent = self._resolve_subjects(previous, verb)
        # An infinitive retains the agent: "swinging a bat to hit a ball".
        elif self.pending != Predicate(self.last_phrase, None, ["to"]) or not _is_agent(self.agent):
            self.agent, is_negated = self.pending.subjects, self.pending.is_negated  # "is riding"
        main_verb = verb if verb.pos is Pos.VERB else None
        self.pending = Predicate(self.agent, main_verb, is_negated=is_negated)

    def _resolve_subjects(self, previous: Chunk, verb: Word) -> Conjuncts:
        """Returns the subjects of a verb that starts a new predicate."""
        completed, last_phrase = self.completed or Predicate([]), self.last_phrase
        has_object_control = completed.verb_lemma in _OBJECT_CONTROL_VERBS  # "watching a kite fly"
        if _has_pos(previous, Pos.RELATIVE) or (has_object_control and not completed.preposition):
            return last_phrase
        if _is_finite_verb(verb):
            self.has_finite_verb = True
            return self.subject
        is_active = not verb.is_past_participle or verb.text in ("dressed", "seated")
        if _is_agent(self.subject) and not _is_agent(last_phrase) and is_active:
            # "a man in a hat riding a horse", but "a dog with its tongue hanging out"
            is_absolute = _is_possessed_body_phrase(previous) and completed.preposition == "with"
            return last_phrase if is_absolute else self.subject
        is_partitive = completed.preposition in ("of", "full of") and not verb.is_past_participle
        return completed.subjects if is_partitive and not _is_agent(last_phrase) else last_phrase

    def _handle_preposition(self, previous: Chunk, word: Word, following: Chunk) -> None:
        if _has_pos(previous, Pos.CONJUNCTION) and self.completed and not self.pending:
            # "off a dock and into water"
            self.pending = Predicate(self.completed.subjects, self.completed.verb)
        elif not self.pending:
            self.pending = self._attach_preposition(word, following)
        self.pending.prepositions.append(word.text)
        if word.text == "of":
            self.outer = self.completed
            self.pending.is_contents = isinstance(following, NounPhrase) and following.is_bare

    def _attach_preposition(self, preposition: Word, following: Chunk) -> Predicate:
        """Returns the predicate for a preposition after a noun phrase, with its head as subject."""
        text, completed = preposition.text, self.completed
        ends_phrase = _has_pos(following, Pos.BOUNDARY, Pos.CONJUNCTION)
        if (
            _has_pos(following, Pos.PRONOUN)  # "a cat on it"
            or (_is_body_phrase(following) and text != "with")  # "a ball in his hand"
            or (text in _INTRANSITIVE_PREPOSITIONS and ends_phrase)  # "a cat underneath"
        ):
            return Predicate(self.last_phrase)
        if text == "of":
            return Predicate(self.last_phrase[-1:])
        if not completed:
            return Predicate(self.last_phrase)
        if completed.verb and text in _PATH_PREPOSITIONS:
            return Predicate(completed.subjects, completed.verb)
        if text != "with" and is_worn(self.last_phrase[-1], completed.subjects[0]):
            return Predicate(completed.subjects)
        if completed.verb_lemma in _PLACEMENT_VERBS and not completed.preposition:
            return Predicate(self.last_phrase)
        head = preposition.token.head
        head = head.head if head.dep_ == "advmod" else head  # the "to" of "next to"
        if noun := self.mention_by_token.get(head.i):
            return Predicate(self.last_phrase if noun in self.last_phrase else [noun])
        is_goal = text in _GOAL_PREPOSITIONS and not completed.preposition
        if is_goal or completed.preposition == "with" or not _is_agent(self.agent):
            return Predicate(self.last_phrase)
        return Predicate(self.agent)

    def _handle_pronoun(self, pronoun: Word) -> None:
        predicate, self.pending = self.pending, None
        if not predicate:
            if not self.topic and pronoun.text in _PRONOUN_NOUNS:
                self.topic = [
                    Mention(_PRONOUN_NOUNS[pronoun.text], is_plural=pronoun.text == "they")
                ]
                self.mentions += self.topic
            self._start_clause(self.subject or self.topic)
        elif predicate.preposition == "of" or not (predicate.verb or predicate.preposition):
            return
        elif not predicate.subjects:  # "above it is a cat"
            self.fronted = predicate, self.topic
        elif pronoun.text in ("each other", "one another"):
            self._add_triples(predicate, predicate.subjects)
        else:
            if predicate.subjects == self.subject and predicate.preposition:
                predicate.subjects = self.last_phrase  # "a table with a cat sitting on it"
            is_coordination = len(predicate.subjects) > 1 and predicate.subjects[0] in self.topic
            if is_coordination and predicate.preposition not in ("", "in", "at", "to", "with"):
                predicate.subjects = predicate.subjects[1:]  # "a dog and two cats above it"
            owners = self._pop_owners(predicate.subjects) if predicate.preposition else []
            for conjuncts in (owners, self.subject, self.topic, self.last_phrase):
                if targets := [
                    mention for mention in conjuncts if mention not in predicate.subjects
                ]:
                    return self._add_triples(predicate, targets)

    def _handle_adjective(self, previous: Chunk, word: Word) -> None:
        if self.pending and self.pending.is_negated:
            return
        if self.pending and self.pending.verb_lemma == "wear":
            _add_attributes(self.pending.subjects, [f"in {word.text}"])
            self.pending = None
            return
        for mention in self.pending.subjects if self.pending else self.last_phrase:
            if isinstance(previous, Word) and previous.pos is Pos.ADJECTIVE and mention.attributes:
                mention.attributes[-1:] = extract_attributes([previous, word])  # "is light blue"
            else:
                mention.attributes.append(word.text)


def _add_attributes(conjuncts: Conjuncts, attributes: list[str]) -> None:
    for mention in conjuncts:
        mention.attributes += attributes


def extract_relations(chunks: Sequence[Chunk]) -> tuple[list[Mention], list[Triple]]:
    """Returns a caption's mentions and their triples. `chunks` must end in a period."""
    extractor = _RelationExtractor()
    for i, chunk in enumerate(chunks):
        extractor.consume_chunk(chunks[i - 1], chunk, chunks[i + 1 : i + 6])
    for region, label, opposite in _OPPOSITES:
        pairs = itertools.product(
            extractor.regions.get(region, []), extractor.regions.get(opposite, [])
        )
        extractor.triples += [(a, label, b) for a, b in pairs if a is not b]
    # "A man walking his dog" needs no additional possessive triple.
    related_pairs = {(subject, target) for subject, _, target in extractor.triples}
    possessives = [
        (a, label, b) for a, label, b in extractor.possessives if (a, b) not in related_pairs
    ]
    return extractor.mentions, extractor.triples + possessives
