"""The quantity checker of VICTR section 3.1: one object for each instance that a caption counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ufc_jax.victr.parser.lexicon import invert_word_lists
from ufc_jax.victr.scene import Scene

PLURAL_COUNT, SEVERAL_COUNT, MANY_COUNT = 2, 3, 5
MAX_COPIES = 19  # a larger number is read as "many"
MAX_SCENE_OBJECTS = 100  # beyond this, each further mention becomes one object

_NUMERALS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen twenty"""
_NUMBERS = {word: value for value, word in enumerate(_NUMERALS.split())} | {
    **{"thirty": 30, "forty": 40, "fifty": 50, "sixty": 60, "seventy": 70, "eighty": 80},
    **{"ninety": 90, "dozen": 12, "hundred": 100, "thousand": 1000},
}
# The count that each word implies before a plural, alone or with "of".
QUANTIFIERS = invert_word_lists(
    {
        2: "both, couple, pair",
        SEVERAL_COUNT: """several, few, multiple, various, group, bunch, set, row, line, stack,
            pile, cluster, number, variety, assortment, collection, array, selection, family, team,
            trio, series, bouquet, batch, bundle, mix, mixture, heap, grove""",
        MANY_COUNT: "many, numerous, lot, plenty, flock, herd, crowd, pack, swarm, fleet, ton",
        12: "dozen",
        100: "hundred, thousand",
    }
)


@dataclass(eq=False)
class Mention:
    """The referent of one noun phrase: any number of identical objects."""

    name: str
    attributes: list[str] = field(default_factory=list)
    is_plural: bool = False
    count: int | None = None  # None if the caption gives no count

    @property
    def head_noun(self) -> str:
        return self.name.rpartition(" ")[2]


Triple = tuple[Mention, str, Mention]  # (subject, relation, object)


def parse_number(word: str) -> int | None:
    return int(word) if word.isdecimal() else _NUMBERS.get(word)


def _zip_cyclic(left: Sequence[int], right: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Pairs the two sequences, and cycles the shorter one until the longer one ends."""
    if left and right:
        for i in range(max(len(left), len(right))):
            yield left[i % len(left)], right[i % len(right)]


def _resolve_counts(mentions: Sequence[Mention], triples: Sequence[Triple]) -> dict[Mention, int]:
    subjects = {target: subject for subject, _, target in reversed(triples)}
    counts: dict[Mention, int] = {}
    for mention in mentions:
        if mention.count is not None:
            counts[mention] = mention.count if mention.count <= MAX_COPIES else MANY_COUNT
        elif mention.is_plural:  # three men riding horses have one each
            counts[mention] = max(PLURAL_COUNT, counts.get(subjects.get(mention, mention), 0))
        else:
            counts[mention] = 1
    return counts


def instantiate_scene(mentions: Sequence[Mention], triples: Sequence[Triple]) -> Scene:
    """Copies each mention by its count, with its attributes, and pairs up the copies."""
    objects: list[str] = []
    indices: dict[Mention, range] = {}
    for mention, count in _resolve_counts(mentions, triples).items():
        count = min(count, max(1, MAX_SCENE_OBJECTS - len(objects)))
        indices[mention] = range(len(objects), len(objects) + count)
        objects += [mention.name] * count
    attributes = (
        (i, word) for mention in mentions for i in indices[mention] for word in mention.attributes
    )
    relations: list[tuple[int, str, int]] = []
    for subject, label, target in triples:
        target_indices = list(indices[target])
        if subject is target:  # "facing each other"
            target_indices = target_indices[1:] + target_indices[:1]
        relations += [
            (i, label, j) for i, j in _zip_cyclic(indices[subject], target_indices) if i != j
        ]
    return Scene(tuple(objects), tuple(dict.fromkeys(attributes)), tuple(dict.fromkeys(relations)))
