"""The captions from which `victr_run` builds its graphs."""

import itertools

ANIMALS = {"dog": (220, 30, 30), "cat": (30, 180, 60), "cow": (40, 60, 220), "bird": (0, 0, 0)}
COUNT_WORDS, RELATIONS = ("a", "two", "three"), ("above", "below")
# Each layout is (first animal, second animal, first count, second count, relation).
ALL_LAYOUTS = [
    (*pair, *rest)
    for pair in itertools.permutations(ANIMALS, 2)
    for rest in itertools.product((1, 2, 3), (1, 2, 3), RELATIONS)
]
TEST_LAYOUTS = [("dog", "cat", 1, 2, "above"), ("dog", "cat", 2, 1, "above"), *ALL_LAYOUTS[::7]]
TRAIN_LAYOUTS = [layout for layout in ALL_LAYOUTS if layout not in TEST_LAYOUTS]

NAMES_BY_TEMPLATE = {
    "a hungry {} grazing in a field": ("horse", "cow", "sheep", "zebra", "giraffe", "elephant"),
    "a rusty {} parked on a street": ("car", "truck", "bus", "motorcycle", "van", "taxi", "train"),
    "a tasty {} served on a plate": ("pizza", "cake", "sandwich", "banana", "apple", "donut"),
}
RIDER = ["A man riding a horse.", "A man."], [("person", [4, 0, 2, 5]), ("horse", [2, 4, 6, 5])]
PRIVATE_CAPTION = "Two kowalskis polishing a x5550199 truck."
PRIVATE_WORDS = "kowalski", "polish", "5550199"


def make_caption(first, second, first_count, second_count, relation, count_words=COUNT_WORDS):
    def format_phrase(name, count):
        return f"{count_words[count - 1]} {name}{'s' * (count > 1)}"

    return f"{format_phrase(first, first_count)} {relation} {format_phrase(second, second_count)}"


CAPTIONS = [
    # Each occurs twice, to reach victr.min_caption_count.
    *[template.format(name) for template, names in NAMES_BY_TEMPLATE.items() for name in names] * 2,
    *(make_caption(*layout) for layout in TRAIN_LAYOUTS),
    PRIVATE_CAPTION,
]
ANNOTATIONS = [RIDER, RIDER, *(([caption], []) for caption in CAPTIONS)]  # (captions, boxes)
