"""Parses a table of captions or splits into rows: CSV, plain text, JSON, Parquet or pickle."""

import collections
import csv
import io
import itertools
import json
import pickle
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from ufc_jax.data.decoding import MAX_LINE_BYTES, decode_unicode, split_lines
from ufc_jax.data.file_tree import get_suffix
from ufc_jax.data.images import IMAGE_SUFFIXES
from ufc_jax.data.layouts import coco, parquet
from ufc_jax.data.layouts.columns import ColumnSelection, normalize_column_name
from ufc_jax.data.listing import ReaderOptions
from ufc_jax.data.splits import parse_split_name
from ufc_jax.errors import UserError
from ufc_jax.pickles import read_next_pickle

PICKLE_SUFFIXES = {".pickle", ".pkl"}
BINARY_SUFFIXES = {".parquet", *PICKLE_SUFFIXES}
JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
UNTYPED_SUFFIXES = {".csv", ".tsv", ".txt", ".token", ".lst", ".list"}  # Every cell is text.
TABLE_CANDIDATE_SUFFIXES = {".json", *BINARY_SUFFIXES, *JSON_LINES_SUFFIXES, *UNTYPED_SUFFIXES}
SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50  # above the header
IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
# The start of another row inside a quoted cell, which means that the quote was not closed.
EMBEDDED_ROW = re.compile(rf"\n.*({IMAGE_SUFFIX_PATTERN})\W*[{SEPARATORS}]", re.I)
SPACE_SEPARATED_ROW = re.compile(rf"\s*(.+?(?:{IMAGE_SUFFIX_PATTERN})(?:#\d+)?):?\s+(.*)", re.I)
JSON_LINES_START = re.compile(rb"\W*\{.*\}[, \r]*\n\s*\{")

TableRow = tuple[int, dict[str, Any]]  # the line number, and the cells by normalized column name
RowReader = Callable[[list[str]], Iterator[TableRow]]  # It appends skipped lines to its argument.

csv.field_size_limit(MAX_LINE_BYTES)


class NotATableError(UserError):
    """A file has no rows that name images."""


def read_cells(
    name: str, lines: list[str], separator: str, start: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and cells of each non-empty row in `lines[start:]`.

    If `separator` is a tab or a bar, quotes are literal text unless they all parse as CSV quoting.
    """

    def parse_rows(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        terminated = (f"{line}\n" for line in itertools.islice(lines, start, None))
        reader = csv.reader(
            terminated, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting
        )
        line_number = start + 1
        try:
            for row in reader:
                if start + reader.line_num > line_number and any(map(EMBEDDED_ROW.search, row)):
                    raise csv.Error("a quotation mark is not closed")
                if any(map(str.strip, row)):
                    yield line_number, row
                line_number = start + 1 + reader.line_num
        except csv.Error as error:
            raise UserError(
                f"{name} line {line_number} has stray quotation marks: {error}."
            ) from error

    if separator in "\t|":
        try:
            collections.deque(parse_rows(csv.QUOTE_MINIMAL), 0)
        except UserError:
            return parse_rows(csv.QUOTE_NONE)
    return parse_rows(csv.QUOTE_MINIMAL)


def split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: list[str], columns: ColumnSelection) -> tuple[int, str, list[str]] | None:
    """Returns the header's line number, separator and cells.

    A line with several cells is preferred, because a title can also contain the word "image".
    """
    headers = [
        (line_number, separator, cells)
        for line_number, line in enumerate(lines[:MAX_TITLE_ROWS], 1)
        for separator in SEPARATORS
        if columns.find_image_column(cells := split_line(line, separator))
        and not any(get_suffix(cell.strip()) in IMAGE_SUFFIXES for cell in cells)
    ]
    return max(headers, key=lambda header: sum(map(bool, header[2])) > 1, default=None)


def read_rows_with_header(
    name: str, lines: list[str], header: tuple, skipped: list[str]
) -> Iterator[TableRow]:
    """Reads the rows below `header`, which is its line number, separator and cells."""
    start, separator, names = header[0], header[1], [*map(normalize_column_name, header[2])]
    # Repeated column names are numbered: "caption", "caption1".
    keys = [key + str(names[:i].count(key) or "") if key else "" for i, key in enumerate(names)]
    width = max(i for i, key in enumerate(keys) if key) + 1
    for line_number, row in read_cells(name, lines, separator, start):
        if any(cell.strip() for cell in row[width:]):
            skipped.append(
                f"{name} line {line_number} has more cells than the header. Quote its text."
            )
        elif (
            normalize_column_name(row[0]) != names[0] or [*map(normalize_column_name, row)] != names
        ):
            yield line_number, dict(zip(keys, row, strict=False))


def _infer_column_names(
    name: str, rows: list[tuple[int, list[Any]]], image_index: int
) -> list[TableRow]:
    """Names the columns "image", "split" and "text" by their content, and drops numeric ones."""
    keys = {image_index: "image"}
    for i in {*range(max(len(row) for _, row in rows))} - {image_index}:
        values = {str(cell).strip() for _, row in rows for cell in row[i : i + 1]} - {""}
        if len(values) > 1 and all(map(parse_split_name, values)):
            keys[i] = "split"
        elif not all(re.fullmatch(r"[-+.\d\s]*", value) for value in values):
            if "text" in keys.values():
                raise UserError(f"{name} has several columns of text. Give it a header.")
            keys[i] = "text"
    return [
        (line_number, {keys[i]: cell for i, cell in enumerate(row) if i in keys})
        for line_number, row in rows
    ]


def _read_rows_without_header(
    name: str, lines: list[str], columns: ColumnSelection, is_image: Callable[[str], bool]
) -> list[TableRow]:
    """Reads lines that each name an image in their first or second cell."""
    head = [*itertools.islice(filter(str.strip, lines), MAX_TITLE_ROWS)]
    # For each (separator, column index), that cell of each line in `head`, as a list of 0 or 1.
    cells = {
        (separator, index): [split_line(line, separator)[index : index + 1] for line in head]
        for separator in SEPARATORS
        for index in (0, 1)
    }
    cells[" ", 0] = [
        [match[1]] if match else [] for match in map(SPACE_SEPARATED_ROW.fullmatch, head)
    ]
    image_counts = {key: sum(map(is_image, itertools.chain(*cells[key]))) for key in cells}
    separator, image_index = best = max(image_counts, key=image_counts.__getitem__)
    if 2 * image_counts[best] < max(len(head), 1):
        raise NotATableError(name)
    first_cell = "".join(cells[best][0]).strip()
    if not (is_image(first_cell) or get_suffix(first_cell) in IMAGE_SUFFIXES):
        # The first line is a header with unknown column names.
        raise columns.make_image_column_error(name, split_line(head[0], separator))
    if separator == " ":
        rows = [
            (
                line_number,
                [*match.groups()] if (match := SPACE_SEPARATED_ROW.fullmatch(line)) else [line],
            )
            for line_number, line in enumerate(lines, 1)
            if line.strip()
        ]
    else:
        rows = [*read_cells(name, lines, separator, 0)]
    if separator in ",;" and not image_index and len({len(row) for _, row in rows}) > 1:
        # The captions contain the separator and are not quoted.
        rows = [(i, [row[0], f"{separator} ".join(filter(None, row[1:]))]) for i, row in rows]
    return _infer_column_names(name, rows, image_index)


class _VerbatimFloat(float):
    """A JSON number that prints as it was written, so that the caption 1.50 keeps its zero."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_float=_VerbatimFloat, parse_constant=lambda _: None)


def _normalize_keys(record: dict) -> dict[str, Any]:
    return {normalize_column_name(str(key)): value for key, value in record.items()}


def read_json_lines(name: str, lines: list[str], skipped: list[str]) -> Iterator[TableRow]:
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield line_number, _normalize_keys(_parse_json(line.rstrip(", ")))
        except ValueError, AttributeError, RecursionError:
            skipped.append(f"{name} line {line_number} is not a JSON object.")


def _to_records(name: str, data: Any, columns: ColumnSelection) -> list[dict[str, Any]]:
    """Converts the content of a JSON file or a pickle to one record per row."""
    if isinstance(data, dict) and data:
        values = data.values()
        if {"images", "annotations"} <= data.keys():  # COCO
            pairs = coco.group_captions_by_image(name, data).values()
            return [{"image": image, "caption": captions} for image, captions in pairs]
        if all(parse_split_name(str(key)) and isinstance(data[key], list | dict) for key in data):
            return [
                row | {"split": key}
                for key in data
                for row in _to_records(name, data[key], columns)
            ]
        if columns.find_image_column([*map(str, data)]) and all(
            isinstance(x, list) for x in values
        ):
            rows = zip(*values, strict=True)  # Each value is a column.
            return [_normalize_keys(dict(zip(data, row, strict=True))) for row in rows]
        tables = [x for x in values if x and isinstance(x, list) and isinstance(x[0], dict)]
        if len(tables) == 1 and columns.find_image_column([*tables[0][0]]):  # Karpathy's splits
            return _to_records(name, tables[0], columns)
        if all(isinstance(value, dict) for value in values):
            return [{"image": image} | _normalize_keys(record) for image, record in data.items()]
        data = [*data.items()]
    if not data or not isinstance(data, list | tuple):
        raise NotATableError(name)
    if all(isinstance(item, dict) for item in data):
        return [*map(_normalize_keys, data)]
    unnamed = [(0, list(item) if isinstance(item, list | tuple) else [item]) for item in data]
    return [row for _, row in _infer_column_names(name, unnamed, 0)]


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _read_records(name: str, content: bytes, options: ReaderOptions) -> list[dict[str, Any]]:
    """Reads a Parquet, JSON or pickle file."""
    if get_suffix(name) == ".parquet":
        return [*map(_normalize_keys, parquet.read_metadata_rows(name, content, options.columns))]
    try:
        if get_suffix(name) == ".json":
            data = _parse_json(decode_unicode(content, name, options.encoding))
        else:
            data = _DataOnlyUnpickler(
                read_next_pickle(io.BytesIO(content)), encoding="utf-8"
            ).load()
        return _to_records(name, data, options.columns)
    except UserError:
        raise
    except (
        pickle.PickleError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
    ) as error:
        raise NotATableError(
            f"{name} is not a plain list of names or captions: {error}."
        ) from error


def make_row_reader(
    name: str, content: bytes, options: ReaderOptions, is_image: Callable[[str], bool]
) -> RowReader:
    """Detects the format of the table `name`. `is_image` tests whether a cell names an image."""
    suffix, columns = get_suffix(name), options.columns
    is_json_lines = suffix in JSON_LINES_SUFFIXES or JSON_LINES_START.match(
        content[:MAX_LINE_BYTES]
    )
    if not is_json_lines and suffix not in UNTYPED_SUFFIXES:
        records = _read_records(name, content, options)
        return lambda _: enumerate(records, 1)
    lines = split_lines(decode_unicode(content, name, options.encoding), name)
    if is_json_lines:
        return partial(read_json_lines, name, lines)
    if header := _find_header(lines, columns):
        return partial(read_rows_with_header, name, lines, header)
    try:
        rows = _read_rows_without_header(name, lines, columns, is_image)
    except NotATableError:
        if suffix in (".csv", ".tsv") and (first_line := next(filter(None, lines), "")):
            names = re.split(f"[{SEPARATORS}]", first_line)
            raise columns.make_image_column_error(name, names) from None
        raise
    return lambda _: iter(rows)
