"""Draws a scene graph from left to right, with a box for each object, relation and attribute."""

import math
from collections import Counter
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from statistics import fmean
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from ufc_jax.errors import UserError
from ufc_jax.victr.scene import Scene
from ufc_jax.visualization.image_grid import FONT_PATH

OBJECT_COLOR, RELATION_COLOR, ATTRIBUTE_COLOR = "#f9c9c4", "#c7e9c0", "#c6dbef"
LINE_COLOR = "#333333"
FONT_SIZE, BOX_HEIGHT, ROW_HEIGHT, COLUMN_GAP = 28, 52, 76, 90  # pixels, at twice the final size
MAX_BOXES = 400


class _Box(NamedTuple):
    label: str
    color: str
    parents: list[int]


def _build_boxes(scene: Scene, unknown_words: Collection[str]) -> list[_Box]:
    def make_box(word: str, color: str, parents: list[int]) -> _Box:
        label, fill = (f"{word} ?", "white") if word in unknown_words else (word, color)
        return _Box(label, fill, parents)

    boxes = [make_box(name, OBJECT_COLOR, []) for name in scene.objects]
    boxes += [_Box(word, ATTRIBUTE_COLOR, [i]) for i, word in scene.attributes]
    for i, word, j in scene.relations:
        boxes[j].parents.append(len(boxes))
        boxes.append(make_box(word, RELATION_COLOR, [i]))
    return boxes


def _compute_layout(boxes: list[_Box]) -> dict[int, tuple[int, float]]:
    """Returns each box's (column, row): right of its parents, in the nearest free row."""
    parents = {i: set(box.parents) for i, box in enumerate(boxes)}
    while True:
        try:
            order = list(TopologicalSorter(parents).static_order())
            break
        except CycleError as error:  # one arrow of the cycle will point backwards
            parent, child, *_ = error.args[1]
            parents[child].remove(parent)
    columns: dict[int, int] = {}
    for i in order:
        columns[i] = max((columns[parent] + 1 for parent in parents[i]), default=0)
    child_counts = Counter(parent for indices in parents.values() for parent in indices)
    rows: dict[int, float] = {}
    for column in range(max(columns.values()) + 1):
        preferred_rows = {
            i: fmean([rows[parent] for parent in parents[i]] or [0])
            for i in range(len(boxes))
            if columns[i] == column
        }
        next_free_row = 0.0
        for i in sorted(preferred_rows, key=preferred_rows.__getitem__):
            rows[i] = max(next_free_row, preferred_rows[i])
            next_free_row = rows[i] + max(1, child_counts[i])
    return {i: (columns[i], rows[i]) for i in order}


def _draw_arrow(draw: ImageDraw.ImageDraw, start: tuple[int, int], end: tuple[int, int]) -> None:
    (left, top), (x, y) = start, end
    path = [start, end]
    if x - left != COLUMN_GAP:  # route between the rows, to avoid the boxes in between
        detour_y = top + ROW_HEIGHT // 2
        path[1:1] = [(left + COLUMN_GAP // 3, detour_y), (x - COLUMN_GAP // 2, detour_y)]
    angle = math.atan2(y - path[-2][1], x - path[-2][0])
    head_corners = [
        (x - 16 * math.cos(angle + a), y - 16 * math.sin(angle + a)) for a in (-0.4, 0.4)
    ]
    draw.line(path, LINE_COLOR, 2)
    draw.polygon([end, *head_corners], LINE_COLOR)


def draw_scene(scene: Scene, unknown_words: Collection[str] = ()) -> Image.Image:
    """Draws objects in red, relations in green, attributes in blue and `unknown_words` in white.

    Args:
        scene: The scene graph to draw.
        unknown_words: The words that have no embedding.
    """
    boxes = _build_boxes(scene, unknown_words) or [_Box("no objects", "white", [])]
    if len(boxes) > MAX_BOXES:
        raise UserError(f"The scene has {len(boxes)} nodes to draw; the maximum is {MAX_BOXES}.")
    font, layout = ImageFont.truetype(FONT_PATH, FONT_SIZE), _compute_layout(boxes)
    width = round(max(font.getlength(box.label) for box in boxes)) + FONT_SIZE
    corners = {
        i: (BOX_HEIGHT + column * (width + COLUMN_GAP), FONT_SIZE + round(row * ROW_HEIGHT))
        for i, (column, row) in layout.items()
    }
    right, bottom = map(max, zip(*corners.values(), strict=True))
    image = Image.new("RGB", (right + width + BOX_HEIGHT, bottom + BOX_HEIGHT + FONT_SIZE), "white")
    draw = ImageDraw.Draw(image)
    for i, (x, y) in corners.items():
        for left, top in (corners[parent] for parent in boxes[i].parents):
            _draw_arrow(draw, (left + width, top + BOX_HEIGHT // 2), (x, y + BOX_HEIGHT // 2))
    for i, (x, y) in corners.items():
        draw.rounded_rectangle((x, y, x + width, y + BOX_HEIGHT), 12, boxes[i].color, LINE_COLOR, 2)
        draw.text((x + width / 2, y + BOX_HEIGHT / 2), boxes[i].label, "black", font, anchor="mm")
    return image.reduce(2)
