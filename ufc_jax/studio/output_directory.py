"""The studio's output directory: results, their input images, and which files may be served."""

import hashlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from ufc_jax.data.images import Size, is_high_bit_depth, open_image
from ufc_jax.errors import UserError
from ufc_jax.filesystem import write_atomic

RESULT_NAME = re.compile(r"([0-9]+)-[^/\\\0\ud800-\udfff]*\.png")
INPUT_NAME = re.compile(r"[0-9a-f]{12}\.png")
INPUT_SUBDIRECTORY = "inputs"


def encode_png(image: Image.Image, max_side: int | None = None) -> bytes:
    if max_side and max(image.size) > max_side:
        (image := image.copy()).thumbnail((max_side, max_side))
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _get_sort_key(name: str) -> tuple[int, str]:
    return int(match[1]) if (match := RESULT_NAME.fullmatch(name)) else -1, name


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def save_input(self, content: bytes, mask_size: Size | None = None) -> Path:
        """Saves an upload under its hash. With `mask_size`, it is resized and binarized."""
        digest = hashlib.sha256(repr(mask_size).encode() + content).hexdigest()
        if not (path := self.path / INPUT_SUBDIRECTORY / f"{digest[:12]}.png").exists():
            image = open_image(content, "An upload")
            if mask_size:
                image = image.convert("L").resize(mask_size, Image.Resampling.BOX)
                image = image.point(lambda value: 255 * (value >= 128))
                if not image.getbbox():
                    raise UserError("The region to repaint covers less than one pixel.")
            # The model scales images of more than 8 bits itself, so they are saved unchanged.
            is_raw = not mask_size and is_high_bit_depth(Image.open(io.BytesIO(content)))
            write_atomic(path, content if is_raw else encode_png(image))
        return path

    def find_input(self, name: str) -> Path | None:
        path = self.path / INPUT_SUBDIRECTORY / name
        is_valid = INPUT_NAME.fullmatch(name) and path.is_file() and not path.is_symlink()
        return path if is_valid else None

    def read_metadata(self, name: str) -> dict[str, Any] | None:
        """Returns a result's text chunks, or None for any other file, which must not be served."""
        path = self.path / name
        try:
            if not RESULT_NAME.fullmatch(name) or path.is_symlink() or not path.is_file():
                return None
            with Image.open(path, formats=["PNG"]) as image:
                metadata: dict[Any, Any] = image.info
        except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
            return None
        return metadata if {"prompt", "seed", "settings"} <= metadata.keys() else None

    def iterate_results(self, before: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        """Lazily yields names and metadata, newest first, of the results older than `before`."""
        names = os.listdir(self.path) if self.path.is_dir() else []  # noqa: PTH208
        for name in sorted(filter(RESULT_NAME.fullmatch, names), key=_get_sort_key, reverse=True):
            is_older = not before or _get_sort_key(name) < _get_sort_key(before)
            if is_older and (metadata := self.read_metadata(name)):
                yield name, metadata
