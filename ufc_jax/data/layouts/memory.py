"""Data in memory: a sequence of rows, or a Hugging Face `Dataset`.

An image is requested each time that it is needed, so a lazy sequence stays lazy.
"""

import io
import os
import threading
from collections.abc import Mapping
from typing import Any

from PIL import Image

from ufc_jax.data.dataset import Example
from ufc_jax.data.file_store import RecordLocation
from ufc_jax.data.file_tree import get_suffix
from ufc_jax.data.images import IMAGE_SUFFIXES, is_high_bit_depth, open_image, to_pil_image
from ufc_jax.data.layouts.columns import (
    GUIDE_FEATURE,
    ColumnSelection,
    decode_labels,
    get_declared_split,
    normalize_column_name,
    to_json_value,
)
from ufc_jax.data.listing import ExampleListing
from ufc_jax.data.splits import SPLITS, parse_split_name
from ufc_jax.errors import UserError
from ufc_jax.filesystem import expand_user

IN_MEMORY_LAYOUT = "in memory"

_load_lock = threading.Lock()  # Threads would share the file position of a lazy PIL image.


def _to_file_bytes(image: Any, name: str, preserves_bit_depth: bool = False) -> bytes:
    if isinstance(image, Example):
        return image.read()
    if isinstance(image, Mapping):  # an undecoded `datasets.Image`
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        return expand_user(image).read_bytes()
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        with _load_lock:
            image.load()
    if preserves_bit_depth and is_high_bit_depth(image):
        to_pil_image(image).save(file := io.BytesIO(), "TIFF")
    else:
        open_image(image, name).save(file := io.BytesIO(), "PPM")  # PPM only copies the pixels.
    return file.getvalue()


def _is_image(cell: Any) -> bool:
    if isinstance(cell, str | os.PathLike):
        return get_suffix(os.fspath(cell)) in IMAGE_SUFFIXES
    if isinstance(cell, Mapping):
        return cell.keys() == {"bytes", "path"}
    is_pixel_array = getattr(cell, "ndim", 0) > 1 and cell.dtype == "uint8"
    return is_pixel_array or isinstance(cell, Image.Image | bytes | Example)


def _split_pair(row: Any) -> tuple[Any, Any]:
    """Returns the image and the captions of a row that is either a pair or only an image."""
    return tuple(row) if isinstance(row, tuple | list) and len(row) == 2 else (row, None)


def _flatten_captions(cell: Any, name: str) -> list[str]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple):
        return [caption for item in cell for caption in _flatten_captions(item, name)]
    if not isinstance(cell, str | int | None):  # An integer is a class.
        raise UserError(f"{name} has a caption that is not text. A pair is (image, caption).")
    return [] if cell is None else [str(cell)]


def _get_class_names(rows: Any, columns: ColumnSelection) -> dict[str, list[str]]:
    """Covers a Hugging Face `Dataset`'s columns of class labels, or of lists of them."""
    types = getattr(rows, "features", {})
    if not columns.is_legacy:
        types = {column: getattr(kind, "feature", kind) for column, kind in types.items()}
    return {column: kind.names for column, kind in types.items() if hasattr(kind, "names")}


class MemoryRows:
    """The rows of the split that `key` names, or of all the data if `key` is empty."""

    def __init__(self, key: str, rows: Any, columns: ColumnSelection) -> None:
        if key and not parse_split_name(key):
            raise UserError(
                f"A dict of data must have splits as its keys, from {SPLITS}, not {key!r}."
            )
        if not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")) or isinstance(rows, str):
            raise UserError(
                f"Data in memory must be a sequence, such as a list, not {type(rows).__name__}."
            )
        self.key, self.columns, self.class_names = key, columns, _get_class_names(rows, columns)
        self.is_arrow_table = hasattr(rows, "features") and rows.format["type"] != "custom"
        self.rows = rows.with_format(None) if self.is_arrow_table else rows  # to avoid tensors
        self.image_column, self.caption_columns, self.image_features = "", list[str](), list[str]()
        if len(rows) and isinstance(first_row := self.rows[0], Mapping):
            self._select_columns(first_row)
        elif len(rows) and columns.caption not in ("", "none"):
            raise UserError(
                f"The data has no column '{columns.caption}', because it is not a table."
            )

    def _is_image_feature(self, cells: Mapping, column: str) -> bool:
        return self.columns.is_feature(column) and (
            self.columns.needs_image(column) or _is_image(cells[column])
        )

    def _select_columns(self, row: Mapping) -> None:
        columns = self.columns
        self.image_features = [column for column in row if self._is_image_feature(row, column)]
        names = [column for column in row if column not in self.image_features]
        images = [column for column in names if isinstance(row[column], Image.Image)]
        is_unique = len(images) == 1 and not columns.image
        if not (image := images[0] if is_unique else columns.find_image_column(names)):
            raise columns.make_image_column_error("The data", names)
        candidates = [column for column in names if column not in (image, *images)]
        self.image_column = image
        self.caption_columns = columns.find_caption_columns(
            "The data", candidates, self.class_names
        )

    def _get_cells(self, row: Any) -> Mapping[str, Any]:
        if isinstance(row, Example):  # `read_dataset` stored its guide under another name.
            guide_column = self.columns.features.get(GUIDE_FEATURE, GUIDE_FEATURE)
            return row.features | ({guide_column: row.guide} if row.guide else {})
        return row if self.image_column else {}

    def read_image(self, location: RecordLocation, name: str) -> bytes:
        try:
            row = self.rows[location.row]
            if column := location.reader.partition(":")[2]:
                return _to_file_bytes(
                    self._get_cells(row).get(column), name, not self.columns.is_legacy
                )
            return _to_file_bytes(
                row[self.image_column] if self.image_column else _split_pair(row)[0], name
            )
        except OSError as error:
            raise UserError(f"{name} cannot be read: {error}") from error

    def list_examples(self, listing: ExampleListing) -> None:
        rows, class_names = self.rows, self.class_names
        if self.is_arrow_table:  # Drop the images, so that reading a row does not decode them.
            images = [*filter(None, (self.image_column, *self.image_features))]
            rows = (
                rows.remove_columns(images)
                if len(rows.features) > len(images)
                else [{}] * len(rows)
            )
        for index in range(len(rows)):
            # The name determines the held-out split and the fingerprint, so it must not change.
            row, name = rows[index], f"{self.key} picture {index}".strip()
            split, cells = parse_split_name(self.key), self._get_cells(row)
            texts: Any = _split_pair(row)[1]
            if isinstance(row, Example):
                name, texts, split = row.name, row.captions, split or row.split
            elif self.image_column:
                texts = [
                    decode_labels(row[column], class_names[column])
                    if column in class_names
                    else row[column]
                    for column in self.caption_columns
                ]
                normalized = {normalize_column_name(column): cell for column, cell in row.items()}
                split = split or get_declared_split(normalized, name)
            captions = _flatten_captions(texts, name) if listing.options.needs_captions else []
            location = RecordLocation(f"/{self.key}", row=index)
            features = {
                feature: location.with_column(column)
                if column in self.image_features or self._is_image_feature(cells, column)
                else to_json_value(cells[column])
                for feature, column in listing.find_features([*self.image_features, *cells]).items()
            }
            listing.add_example(name, captions, split, location, features)
