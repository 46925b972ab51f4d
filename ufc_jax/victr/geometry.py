"""Classifies the relative position of two bounding boxes (section 3.3)."""

import collections
from collections.abc import Iterable, Iterator

from ufc_jax.data.annotations import BoxCorners
from ufc_jax.victr.classes import get_coco_class
from ufc_jax.victr.scene import Scene

POSITIONS = ("left of", "right of", "above", "below", "inside", "surrounding")


def _is_within(a: BoxCorners, b: BoxCorners) -> bool:
    return a[0] >= b[0] and a[1] >= b[1] and a[2] <= b[2] and a[3] <= b[3]


def _compute_area(box: BoxCorners) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def classify_position(a: BoxCorners, b: BoxCorners) -> str:
    """Returns the position of `a` relative to `b`: containment, or else a 90-degree sector."""
    if _is_within(a, b) or _is_within(b, a):
        return "inside" if _is_within(a, b) else "surrounding"
    dx, dy = a[0] + a[2] - b[0] - b[2], a[1] + a[3] - b[1] - b[3]
    if abs(dx) > abs(dy):
        return "left of" if dx < 0 else "right of"
    return "above" if dy < 0 else "below"


def locate_relations(
    scene: Scene, boxes: Iterable[tuple[str, BoxCorners]]
) -> Iterator[tuple[str, tuple[int, str, int]]]:
    """Yields (position, relation) for each relation whose two objects have boxes.

    Captions name prominent objects, so a class's boxes are assigned in decreasing order of area.
    """
    unmatched_boxes = collections.defaultdict(list)
    for name, box in sorted(boxes, key=lambda entry: _compute_area(entry[1])):
        unmatched_boxes[name].append(box)
    object_boxes = {
        i: candidates.pop()
        for i, name in enumerate(scene.objects)
        if (candidates := unmatched_boxes.get(get_coco_class(name) or ""))
    }
    for subject, label, target in scene.relations:
        if subject in object_boxes and target in object_boxes:
            yield (
                classify_position(object_boxes[subject], object_boxes[target]),
                (subject, label, target),
            )
