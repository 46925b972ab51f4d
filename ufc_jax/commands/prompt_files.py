"""Reads a `--prompts` file into rows: a plain list, a CSV or TSV table, or JSON lines."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ufc_jax.data.decoding import decode_text, split_lines
from ufc_jax.data.layouts.columns import CAPTION_COLUMNS, normalize_column_name
from ufc_jax.data.layouts.table_rows import (
    MAX_TITLE_ROWS,
    SEPARATORS,
    TableRow,
    read_cells,
    read_json_lines,
    read_rows_with_header,
    split_line,
)
from ufc_jax.errors import UserError, raise_problems

log = logging.getLogger(__name__)

TEXT_COLUMNS = ("text", "prompt", "prompts", "caption", "captions", "texts", "positiveprompt")
FALLBACK_TEXT_COLUMNS = CAPTION_COLUMNS[1]  # such as "description"; read only without TEXT_COLUMNS
EXCEL_SEPARATOR = re.compile(rf'"?sep=([{SEPARATORS}])"?\W*', re.I)
MARKDOWN_FENCE = re.compile(r"```\w*\s*")
INLINE_OPTION = re.compile(r"(?<=\s)--[a-z]\w*(?=[\s=]|$)")
TOTAL_LABEL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|[合总總][计計])[\W\d]*", re.I)
HEADER_STYLES = [*map(re.compile, (r"^\S+$", r"^[A-Z]", "_"))]  # one word, a capital, snake case

NumberedPrompts = list[tuple[int, str]]  # with their line numbers


def strip_column_number(column: str) -> str:
    """Maps a numbered column, such as "name2", to "name"."""
    return column.rstrip("0123456789")


def _find_header(
    lines: list[str], known_columns: Collection[str], separators: str, is_csv: bool
) -> tuple[int, str, list[str]] | None:
    """Returns the header's line number, separator and cells.

    A header has two known column names. In a CSV file one is enough if it is in the first row, or
    if it names the text and only title rows precede it.
    """
    nonblank_lines = [x for x in enumerate(lines[:MAX_TITLE_ROWS], 1) if x[1].strip()]
    candidates = []
    for separator in separators:
        follows_titles = True
        for index, (line_number, line) in enumerate(nonblank_lines):
            cells = split_line(line, separator)
            names = (strip_column_number(normalize_column_name(cell)) for cell in cells)
            matches = [name for name in names if name in known_columns]
            is_first = not index or (follows_titles and any(x in TEXT_COLUMNS for x in matches))
            if len(matches) > (0 if is_csv and is_first else 1):
                header = line_number, separator, cells
                candidates.append((min(len(matches), 2), -line_number, len(matches), header))
            follows_titles &= sum(map(bool, cells)) < 2
    return max(candidates)[-1] if candidates else None


def _check_single_column(name: str, lines: list[str], separators: str) -> None:
    nonblank_lines = [line.strip() for line in lines if line.strip(f" {separators}")]
    for separator in separators:
        rows = [split_line(line.rstrip(separator), separator) for line in nonblank_lines]
        # In prose a space follows each comma, and the number of commas varies between lines.
        is_regular = len(rows) > 1 and len({*map(len, rows)}) == 1
        wide_rows = [
            row
            for row, line in zip(rows, nonblank_lines, strict=True)
            if len(row) > 1 and (is_regular or re.search(rf"\{separator}[^ ]", line))
        ]
        if wide_rows and 2 * len(wide_rows) >= len(rows):
            raise UserError(
                f"{name} has several columns, {wide_rows[0][:10]}, but no header with a `text`"
                " column. Add that header, or save one prompt per line in a .txt file."
            )


def _check_first_prompt(name: str, texts: list[str]) -> None:
    """Rejects an unknown header: one that mentions prompts, or is styled unlike the other rows."""
    if len(texts) < 2:
        return
    first, *others = texts
    words = re.findall(r"[^\W_]+", first.lower())
    mentions_prompts = not {*words}.isdisjoint((*TEXT_COLUMNS, *FALLBACK_TEXT_COLUMNS))
    is_distinct = len(others) > 1 and any(
        style.search(first) and not any(map(style.search, others)) for style in HEADER_STYLES
    )
    remedy = "Make the first line `text`, instead of a header or above the first prompt."
    if len(words) <= 2 and (mentions_prompts or is_distinct):
        raise UserError(f"{name} seems to have the unknown header {first!r}. {remedy}")
    log.warning("%s has no known header, so %r is read as a prompt. %s", name, first[:100], remedy)


def _read_headerless_csv(name: str, lines: list[str], separators: str) -> NumberedPrompts:
    _check_single_column(name, lines, separators)
    # With a tab as the separator, quotation marks that are not CSV quoting stay in the text.
    rows = read_cells(name, [line.strip().rstrip(separators) for line in lines], "\t", 0)
    prompts = [(line_number, " ".join(cells).strip()) for line_number, cells in rows]
    _check_first_prompt(name, [text for _, text in prompts])
    return prompts


def _convert_plain_list(name: str, prompts: NumberedPrompts) -> list[TableRow]:
    for line_number, text in prompts:
        if option := INLINE_OPTION.search(text):
            raise UserError(
                f"{name} line {line_number} has the option {option[0]}. Inline options are not"
                " supported: use a table with a column for the text and one for each option."
            )
    return [(line_number, {"text": text}) for line_number, text in prompts]


def _check_last_row(name: str, line_number: int, row: Mapping[str, str]) -> None:
    if TOTAL_LABEL.fullmatch(label := next(filter(None, map(str.strip, row.values())), "")):
        raise UserError(
            f"{name} line {line_number} seems to be a spreadsheet's total row, {label!r}. Delete it"
            " or, if it is a prompt, move it above another row."
        )


def read_prompt_rows(path: Path, known_columns: Collection[str]) -> list[TableRow]:
    """Returns each row's line number and cells. A plain list has the single column "text"."""
    name, suffix, errors = str(path), path.suffix.lower(), list[str]()
    lines = split_lines(decode_text(path.read_bytes(), name), name)
    lines = ["" if MARKDOWN_FENCE.fullmatch(line) else line for line in lines]
    is_csv, is_json = suffix in (".csv", ".tsv"), suffix in (".jsonl", ".ndjson", ".json")
    separators = SEPARATORS if is_csv else "\t"
    if declaration := EXCEL_SEPARATOR.fullmatch(lines[0]):
        lines[0], separators, is_csv = "", declaration[1], True
    if is_json:
        rows = [*read_json_lines(name, lines, errors)]
    elif header := _find_header(lines, known_columns, separators, is_csv):
        rows = [*read_rows_with_header(name, lines, header, errors)]
    elif is_csv:
        rows = _convert_plain_list(name, _read_headerless_csv(name, lines, separators))
    else:
        return _convert_plain_list(name, [x for x in enumerate(lines, 1) if x[1].strip()])
    raise_problems(errors[:10])
    if rows and not is_json:
        _check_last_row(name, *rows[-1])
    return rows
