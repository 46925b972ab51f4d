"""Selects the image, caption, split and feature columns of a table, and converts their cells."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from ufc_jax.data.splits import parse_split_name
from ufc_jax.errors import UserError

# These names are normalized, and in order of preference.
IMAGE_COLUMNS = ("filename", "imagefilename", "image", "imagepath", "filepath", "imagefile",
                 "imagename", "file", "img", "path", "photo", "picture", "jpg", "png")  # fmt: skip
CAPTION_COLUMNS = (
    ("text", "texts", "caption", "captions", "txt", "prompt"),
    ("description", "sentence", "sentences", "alttext"),
    ("labelname", "labelnames", "labeltext", "classname", "classnames", "categoryname"),
    ("label", "class", "category"),
    ("finelabel", "labels", "classes", "categories", "classlabel"),
)
LEGACY_CAPTION_COLUMNS = (*CAPTION_COLUMNS[:2], CAPTION_COLUMNS[3])
STRICT_SPLIT_COLUMNS = ("split", "splits", "partition")  # Any other value there is an error.
SPLIT_COLUMNS = (*STRICT_SPLIT_COLUMNS, "set", "subset", "phase", "usage", "dataset", "istrain",
                 "istraining", "istest", "isval", "isvalid")  # fmt: skip
NON_CAPTION_COLUMNS = ("", "id", "imageid", "index", "key", "url", "width", "height",
                       *SPLIT_COLUMNS, *IMAGE_COLUMNS)  # fmt: skip

GUIDE_FEATURE = "guide"  # the key in `Example.features` of the column that `data.guide` names
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")  # so "007" is text
NULL_CELLS = {"", "none", "null", "nan", "na", "n/a", "#n/a", "#div/0!", "#value!"}
BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@lru_cache(maxsize=2**12)
def normalize_column_name(column: str) -> str:
    """Converts both "File Name" and "file_name" to "filename"."""
    return re.sub(r"[\W_]", "", column).casefold()


def is_same_column(first: str, second: str) -> bool:
    """Ignores plurals, because Diffusers stores `conditioning_image` in `conditioning_images/`."""
    return len({normalize_column_name(name).removesuffix("s") for name in (first, second)}) == 1


@dataclasses.dataclass(frozen=True)
class ColumnSelection:
    """The columns that the user has named. An empty `image` or `caption` is inferred."""

    image: str = ""
    caption: str = ""  # "none" selects no column.
    features: Mapping[str, str] = dataclasses.field(default_factory=dict)  # feature to column
    is_legacy: bool = False  # See `data.reader_version`.

    @property
    def caption_tiers(self) -> tuple[tuple[str, ...], ...]:
        return LEGACY_CAPTION_COLUMNS if self.is_legacy else CAPTION_COLUMNS

    def is_feature(self, column: str) -> bool:
        return any(is_same_column(column, name) for name in self.features.values())

    def needs_image(self, column: str) -> bool:
        """Whether `column` must be read as images, whatever the type of its cells."""
        return GUIDE_FEATURE in self.features and is_same_column(
            column, self.features[GUIDE_FEATURE]
        )

    def find_features(self, columns: Collection[str]) -> dict[str, str]:
        """Maps each requested feature that `columns` provide to its column."""
        return {
            feature: min(
                matches, key=lambda x: normalize_column_name(x) != normalize_column_name(name)
            )
            for feature, name in self.features.items()
            if (matches := [column for column in columns if is_same_column(column, name)])
        }

    def find_image_column(self, columns: Sequence[str]) -> str | None:
        names = [normalize_column_name(self.image)] if self.image else IMAGE_COLUMNS
        return next(
            (x for name in names for x in columns if normalize_column_name(x) == name), None
        )

    def make_image_column_error(self, table: str, columns: Sequence[str]) -> UserError:
        missing = f"'{self.image}'" if self.image else "of images, such as file_name,"
        return UserError(
            f"{table} has no column {missing} among {list(columns)[:12]}. Set data.image_column."
        )

    def has_caption_name(self, column: str) -> bool:
        names = [normalize_column_name(self.caption)] if self.caption else CAPTION_COLUMNS[0]
        return normalize_column_name(column) in names

    def find_caption_columns(
        self, table: str, columns: Sequence[str], class_columns: Collection[str] = ()
    ) -> list[str]:
        """Selects from `columns`. Numbered ones, as "caption_1" and "caption_2", are combined.

        `class_columns` are declared as class labels, so they qualify under any name.
        """
        if self.caption == "none":
            return []
        if self.caption:
            if matches := [*filter(self.has_caption_name, columns)]:
                return matches
            raise UserError(f"{table} has no column '{self.caption}' among {list(columns)}.")
        names = {column: normalize_column_name(column) for column in columns}
        stems = {column: name.rstrip("0123456789") or name for column, name in names.items()}
        by_tier = ([x for x in columns if stems[x] in tier] for tier in self.caption_tiers)
        candidates = [column for column in columns if stems[column] not in NON_CAPTION_COLUMNS]
        matches = next(filter(None, by_tier), [x for x in candidates if x in class_columns])
        # An unknown column may hold prices, for example, so it is never assumed to be captions.
        is_unknown = not matches and not all(map(self.is_feature, candidates))
        if is_unknown or len({stems[column] for column in matches}) > 1:
            raise UserError(
                f"{table}: which of {matches or candidates} contains the captions? Set"
                " data.caption_column to it, or to 'none'."
            )
        return matches


def to_captions(cell: object, context: str) -> list[str]:
    """Flattens `cell` to captions. `context` identifies it in an error."""
    if isinstance(cell, list):
        return [caption for item in cell for caption in to_captions(item, context)]
    if isinstance(cell, dict) and (keys := [x for x in cell if x in ("raw", *CAPTION_COLUMNS[0])]):
        return to_captions(cell[keys[0]], context)
    if isinstance(cell, dict | bytes):
        raise UserError(f"{context} has a caption that is not text.")
    return [] if cell is None else [str(cell)]


def to_json_value(cell: Any) -> Any:
    """Converts arrays to lists and decimals to floats. Other types, such as dates, become text."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple):
        return [*map(to_json_value, cell)]
    if isinstance(cell, Mapping):
        return {str(key): to_json_value(value) for key, value in cell.items()}
    cell = float(cell) if isinstance(cell, Decimal) else cell
    return cell if isinstance(cell, int | float | None) else str(cell)


def parse_numbers(cells: list[Any]) -> list[Any]:
    """Parses a column of untyped text as numbers, if every cell that is not null is a number."""
    texts = [str(cell).strip() for cell in cells]
    values = [text for text in texts if text.lower() not in NULL_CELLS]
    if values and all(map(JSON_NUMBER.fullmatch, values)):
        return [None if text.lower() in NULL_CELLS else json.loads(text) for text in texts]
    return cells


def decode_labels(cell: Any, class_names: Sequence[str]) -> Any:
    """Replaces a class index, or each in a list, by its name. -1 means unlabeled."""
    if isinstance(cell, list):
        return [decode_labels(item, class_names) for item in cell]
    return class_names[cell] if isinstance(cell, int) and 0 <= cell < len(class_names) else None


def get_declared_split(row: Mapping[str, Any], context: str) -> str | None:
    """Returns the split that `row` declares. Its keys are normalized column names."""
    for column in filter(row.__contains__, SPLIT_COLUMNS):
        if not (cell := "" if row[column] is None else str(row[column]).strip()):
            continue
        if column.startswith("is") and (is_member := BOOLEANS.get(cell.lower())) is not None:
            split = parse_split_name(column[2:])
            return split if is_member else "test" if split == "train" else "train"
        if split := parse_split_name(cell):
            return split
        if column in STRICT_SPLIT_COLUMNS:
            raise UserError(
                f"{context} has '{cell}' as its {column}, which is not a known split. Write train,"
                " validation or test there, or rename the column."
            )
    return None
