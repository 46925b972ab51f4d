"""Arranges images in grids, with or without labels."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ufc_jax.errors import UserError

FONT_PATH = Path(__file__).parents[1] / "assets/labels.woff"  # Latin and common Chinese
TITLE_FONT_SIZE, LABEL_FONT_SIZE = 16, 13
GAP, LINE_HEIGHT, MAX_LABEL_LINES = 8, 17, 2
MIN_CELL_WIDTH = 112  # narrower images are upscaled by an integer factor
HIGHLIGHT_COLOR = "#d62728"


class GridCell(NamedTuple):
    image: Image.Image
    label: str = ""
    is_highlighted: bool = False


GridSection = tuple[str, Sequence[GridCell]]  # a title and its cells


def tile_images(rows: Sequence[Sequence[np.ndarray] | np.ndarray]) -> Image.Image:
    """Concatenates rows of equal-sized uint8 images, without gaps or labels."""
    return Image.fromarray(np.vstack([np.hstack(list(row)) for row in rows]))


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_PATH, size)


def _wrap_label(text: str, width: int) -> list[str]:
    """Splits `text` into lines of at most `width` pixels, and truncates the last one."""
    lines: list[str] = []
    text, get_width = " ".join(text.split()), load_font(LABEL_FONT_SIZE).getlength
    while text and len(lines) < MAX_LABEL_LINES:
        end = next((i for i in range(1, len(text)) if get_width(text[: i + 1]) > width), None)
        if end and len(lines) == MAX_LABEL_LINES - 1:
            return [*lines, text[: end - 2] + "…"]
        end = (text.rfind(" ", 0, end + 1) + 1 or end) if end else len(text)
        lines.append(text[:end])
        text = text[end:]
    return lines


def _draw_cell(canvas: Image.Image, cell: GridCell, x: int, y: int, size: tuple[int, int]) -> None:
    draw, (width, height) = ImageDraw.Draw(canvas), size
    canvas.paste(cell.image.resize(size, Image.Resampling.BICUBIC), (x, y))
    color, thickness = (HIGHLIGHT_COLOR, 3) if cell.is_highlighted else ("#dddddd", 1)
    draw.rectangle((x - 1, y - 1, x + width, y + height), outline=color, width=thickness)
    for index, line in enumerate(_wrap_label(cell.label, width)):
        draw.text(
            (x, y + height + index * LINE_HEIGHT), line, "#333333", load_font(LABEL_FONT_SIZE)
        )


def make_sectioned_grid(sections: Sequence[GridSection], column_count: int) -> Image.Image:
    """Stacks titled grids of labeled images, each resized to the size of the widest image."""
    widest = max((cell.image for _, cells in sections for cell in cells), key=lambda x: x.width)
    width, height = (side * math.ceil(MIN_CELL_WIDTH / widest.width) for side in widest.size)
    x_stride, y_stride = width + GAP, height + MAX_LABEL_LINES * LINE_HEIGHT + GAP
    title_height = 2 * LINE_HEIGHT if any(title for title, _ in sections) else GAP
    font = load_font(TITLE_FONT_SIZE)
    title_width = max(int(font.getlength(title)) + GAP for title, _ in sections)
    heights = [title_height + y_stride * math.ceil(len(x) / column_count) for _, x in sections]
    canvas = Image.new(
        "RGB", (GAP + max(column_count * x_stride, title_width), sum(heights)), "white"
    )
    for (title, cells), top in zip(sections, np.cumsum([0, *heights]).tolist(), strict=False):
        ImageDraw.Draw(canvas).text((GAP, top + GAP // 2), title, "black", font)
        for index, cell in enumerate(cells):
            row, column = divmod(index, column_count)
            x, y = GAP + column * x_stride, top + title_height + row * y_stride
            _draw_cell(canvas, cell, x, y, (width, height))
    return canvas


def make_image_grid(
    images: Sequence[Image.Image | np.ndarray] | np.ndarray,
    labels: Sequence[object] | None = None,
    column_count: int = 8,
) -> Image.Image:
    """Arranges images in a grid, with a label below each.

    Args:
        images: PIL images or uint8 arrays. Smaller ones are scaled up and padded to the largest.
        labels: One label for each image, truncated to two lines.
        column_count: The maximum number of images in a row.

    Returns:
        An RGB image of the grid.

    Raises:
        UserError: If `images` is empty, `labels` has another length, or `column_count` is below 1.
    """
    labels = [""] * len(images) if labels is None else labels
    if isinstance(labels, str) or len(labels) != len(images):
        raise UserError(f"labels must be a list of {len(images)} labels, not {labels!r:.60}.")
    if min(len(images), column_count) < 1:
        raise UserError(
            f"Got {len(images)} images and column_count={column_count}; both must be at least 1."
        )
    pil_images = [x if isinstance(x, Image.Image) else Image.fromarray(np.array(x)) for x in images]
    size = tuple(np.max([image.size for image in pil_images], axis=0).tolist())
    cells = [
        GridCell(ImageOps.pad(image.convert("RGB"), size, color="white"), str(label))
        for image, label in zip(pil_images, labels, strict=True)
    ]
    return make_sectioned_grid([("", cells)], min(column_count, len(cells)))
