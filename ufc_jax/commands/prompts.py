"""Converts the rows of a `--prompts` file to requests. Each row may set its own controls."""

import contextlib
import difflib
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ufc_jax.commands.prompt_files import (
    FALLBACK_TEXT_COLUMNS,
    TEXT_COLUMNS,
    read_prompt_rows,
    strip_column_number,
)
from ufc_jax.contracts.control import Control, is_given
from ufc_jax.contracts.model import Model
from ufc_jax.contracts.request import GenerationRequest
from ufc_jax.data.layouts.columns import normalize_column_name
from ufc_jax.errors import UserError
from ufc_jax.filesystem import expand_user, path_exists

log = logging.getLogger(__name__)

ControlsByColumn = Mapping[str, type[Control]]


class TextColumn(Control):
    name, aliases = "text", (*TEXT_COLUMNS, *FALLBACK_TEXT_COLUMNS)


class NumColumn(Control):
    name, parse = "num", int


class SeedColumn(Control):
    name, parse = "seed", int


@contextlib.contextmanager
def add_error_location(location: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}" if location else error) from error


class PromptBatch(NamedTuple):
    """Consecutive rows that differ only in their text, and are generated together."""

    locations: list[str]  # of each row, as "FILE line N"
    texts: list[str]
    arguments: dict[str, Any]  # `num`, `seed` and the controls that the rows set

    @property
    def location(self) -> str:
        first, *others = self.locations
        return f"{first} and the {len(others):,} rows after it" if others else first

    def make_request(self, model: Model, defaults: Mapping[str, Any]) -> GenerationRequest:
        """Validates the rows, with `defaults` for their empty cells. An error names its row."""
        arguments = {**defaults, **self.arguments}
        try:
            with add_error_location(self.location):
                request = model.request(self.texts, **arguments)
                model.check_inputs(request)
        except UserError:
            for location, text in zip(self.locations, self.texts, strict=True):
                with add_error_location(location):
                    model.request([text], **arguments)
            raise
        return request


def _format_cell(cell: Any, control: type[Control]) -> list[str]:
    """Returns the cell's values in the syntax of the control's flag."""
    if isinstance(cell, dict):
        raise UserError(f"{control.name} cannot be a JSON object.")
    if not isinstance(cell, list):
        text = str(cell).strip()
        if control.parse is float:  # many locales write a decimal comma
            text = text.replace(",", ".")
        elif control.parse is int:  # pandas writes 7.0 in a column with missing values
            text = text.removesuffix(".0")
        return [text] if is_given(cell) else []
    if cell and all(re.fullmatch(r"-?\d+", str(x)) for x in cell):  # a box
        return [",".join(map(str, cell))]
    return [text for item in cell for text in _format_cell(item, control)]


def _resolve_image_paths(value: Any, directory: Path) -> Any:
    """Resolves a path, a (path, box) pair or a list of those against the table's `directory`."""
    if isinstance(value, list):
        return [_resolve_image_paths(item, directory) for item in value]
    if isinstance(value, tuple):
        return _resolve_image_paths(value[0], directory), *value[1:]
    if not (path := directory / expand_user(value)).is_file():
        raise UserError(f"{path} does not exist.")
    return path


def _parse_row(row: Mapping[str, Any], columns: ControlsByColumn, directory: Path) -> dict:
    """Returns arguments of `Model.request`, which itself parses the controls that are strings."""
    texts: dict[type[Control], list[str]] = {}
    for column, cell in row.items():
        control = columns.get(strip_column_number(column))
        if control and (items := _format_cell(cell, control)):
            texts.setdefault(control, []).extend(items)
    arguments = {}
    for control, items in texts.items():
        if len(items) > 1 and not control.max_count:
            raise UserError(f"The row has {len(items)} values for {control.name}, which takes one.")
        value = items if control.max_count else items[0]
        if control.is_picture:
            value = _resolve_image_paths(control.parse_value(value), directory)
        elif control in (NumColumn, SeedColumn):
            value = control.parse_value(value)
        arguments[control.name] = value
    return arguments


def _check_unknown_columns(path: Path, names: Collection[str], columns: ControlsByColumn) -> None:
    unknown = sorted(name for name in names if name and strip_column_number(name) not in columns)
    for name in (x for x in unknown if not x.endswith("id")):  # "caption_id" is not a typo
        for match in difflib.get_close_matches(name, columns, n=1, cutoff=0.75):
            raise UserError(f"{path} has a column '{name}'. Did you mean {columns[match].name}?")
    if unknown and not any(strip_column_number(name) in TextColumn.aliases for name in names):
        raise UserError(f"{path} has the unknown columns {unknown}. Name the prompts' column text.")
    if unknown:
        log.warning("%s: these columns are ignored: %s", path, ", ".join(unknown))


def read_prompts(path: Path, controls: Iterable[type[Control]]) -> list[PromptBatch]:
    """Reads a prompt file whose columns may be the text, `num`, `seed` and any of `controls`."""
    if not path_exists(path):
        raise UserError(f"{path} does not exist.")
    column_types: tuple[type[Control], ...] = (NumColumn, SeedColumn, *controls, TextColumn)
    columns = {
        normalize_column_name(name): control
        for control in column_types
        for name in (control.name, control.flag, *control.aliases)
    }
    if not (rows := read_prompt_rows(path, columns)):
        raise UserError(f"{path} has no prompts.")
    names = {name for _, row in rows for name in row}
    if any(strip_column_number(name) in TEXT_COLUMNS for name in names):
        columns = {name: x for name, x in columns.items() if name not in FALLBACK_TEXT_COLUMNS}
    _check_unknown_columns(path, names, columns)
    batches: list[PromptBatch] = []
    for line_number, row in rows:
        with add_error_location(location := f"{path} line {line_number}"):
            arguments = _parse_row(row, columns, path.parent)
        text = arguments.pop("text", "")
        # A row with a seed is generated alone, so that it matches the equivalent command.
        if not batches or batches[-1].arguments != arguments or "seed" in arguments:
            batches.append(PromptBatch([], [], arguments))
        batches[-1].locations.append(location)
        batches[-1].texts.append(text)
    return batches
