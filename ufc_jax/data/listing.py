"""The input and output of every layout's reader: options, and a listing of examples."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ufc_jax.data.decoding import MAX_SAMPLE_BYTES, UnknownEncodingError
from ufc_jax.data.file_report import FileReport
from ufc_jax.data.file_store import RecordLocation
from ufc_jax.data.layouts.columns import GUIDE_FEATURE, ColumnSelection
from ufc_jax.errors import UserError
from ufc_jax.settings.common import (
    DEFAULT_HELD_OUT_FRACTION,
    LEGACY_READER_VERSION,
    READER_VERSION,
    SKETCH,
)

MAX_CAPTION_LENGTH = 10_000  # characters
UNCAPTIONED = "images with no caption"  # a category of the file report
UNMATCHED_ADVICE = "Set data.unmatched to skip or keep."

ListingTask = tuple[str, list[Any]]  # a reader's name and JSON arguments, so any host can run it


@dataclasses.dataclass(frozen=True)
class ReaderOptions:
    """The `data` settings that determine the examples. The field names are in the index's key."""

    image_column: str = ""
    caption_column: str = ""
    held_out: float = DEFAULT_HELD_OUT_FRACTION
    ignore: str = ""
    unmatched: str = "refuse"
    encoding: str = ""
    guide: str = ""
    reader_version: int = READER_VERSION
    feature_columns: tuple[str, ...] = ()  # Not a setting: see `with_columns`.

    @property
    def is_legacy(self) -> bool:
        return self.reader_version == LEGACY_READER_VERSION

    @property
    def needs_captions(self) -> bool:
        return self.caption_column != "none"

    @cached_property
    def columns(self) -> ColumnSelection:
        features = {name: name for name in self.feature_columns}
        if self.guide not in ("", SKETCH):
            features[GUIDE_FEATURE] = self.guide
        return ColumnSelection(self.image_column, self.caption_column, features, self.is_legacy)

    def with_columns(self, columns: Iterable[str]) -> ReaderOptions:
        """Returns options that read `columns` into `Example.features`."""
        names = [columns] if isinstance(columns, str) else [*columns]
        if not all(isinstance(name, str) and name for name in names):
            raise UserError(f"columns must be a sequence of column names, not {columns!r}.")
        names = sorted({*names} - {GUIDE_FEATURE} if self.guide else {*names})
        return dataclasses.replace(self, feature_columns=tuple(names))


class IndexEntry(NamedTuple):
    name: str
    captions: tuple[str, ...]
    split: str
    location: RecordLocation
    features: dict[str, Any]  # An image is a `RecordLocation`, and any other value is JSON.


class ListingPlan(NamedTuple):
    layout: str
    evidence: str  # the name of a file that identifies the layout
    tasks: Iterator[ListingTask]


def normalize_captions(captions: Iterable[str]) -> tuple[str, ...]:
    """Collapses whitespace, and drops empty captions."""
    return tuple(filter(None, (" ".join(text.replace("\0", " ").split()) for text in captions)))


class ExampleListing:
    """Collects the examples that a reader finds, and the problems that it encounters."""

    def __init__(self, options: ReaderOptions) -> None:
        self.options, self.file_report = options, FileReport()
        self.entries: list[IndexEntry] = []
        self.skipped: list[str] = []  # the reason for each skipped example
        self.notes: list[str] = []  # irregularities that skip no example
        self.undecoded: list[bytes] = []  # samples of captions that are not Unicode
        self.column_names: set[str] = set()  # recorded only if features are requested
        self.has_text = False  # whether any file could contain captions

    def to_record(self) -> dict[str, Any]:
        """Returns everything except the entries, as JSON."""
        return {
            "file_report": self.file_report.to_record(),
            "skipped": self.skipped,
            "notes": self.notes,
            "undecoded": b"".join(self.undecoded)[:MAX_SAMPLE_BYTES].decode("latin-1"),
            "column_names": [*self.column_names],
            "has_text": self.has_text,
        }

    def merge_record(self, record: dict[str, Any]) -> None:
        self.file_report.merge_record(record["file_report"])
        self.skipped += record["skipped"]
        self.notes += record["notes"]
        self.column_names.update(record["column_names"])
        self.has_text |= record["has_text"]

    def find_features(self, column_names: Collection[str]) -> dict[str, str]:
        """Records that the data has `column_names`, and maps requested features to them."""
        if not self.options.columns.features:
            return {}
        self.column_names.update(column_names)
        return self.options.columns.find_features(column_names)

    def select_features(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {feature: row[column] for feature, column in self.find_features(row).items()}

    def report_unmatched(self, category: str, name: str, advice: str = UNMATCHED_ADVICE) -> bool:
        """Reports an image as `data.unmatched` requires. Returns whether to list it."""
        outcome = {"refuse": "", "skip": ", skipped", "keep": ", kept"}[self.options.unmatched]
        self.file_report.add_files(category + outcome, [name], "" if outcome else advice)
        return self.options.unmatched != "skip"

    def report_ambiguous_match(self, problem: str) -> None:
        """Reports a name that matches several images, and so is applied to none of them."""
        if self.options.unmatched == "refuse":
            self.file_report.add_files(
                "names that match several images", [problem], UNMATCHED_ADVICE
            )
        else:
            self.skipped.append(f"{problem}.")

    def add_example(
        self,
        name: str,
        captions: Iterable[str] | None,
        split: str | None,
        location: RecordLocation,
        features: dict[str, Any],
    ) -> None:
        """Lists an example, or skips it if its captions are invalid or a feature is missing.

        `captions` is None if they are missing. A lazy iterable may raise `UserError`.
        """
        columns = self.options.columns
        try:
            texts = normalize_captions(captions or ())
            if any(len(text) > MAX_CAPTION_LENGTH for text in texts):
                raise UserError(
                    f"{name} has a caption of more than {MAX_CAPTION_LENGTH:,} characters."
                )
            for feature, column in columns.features.items():
                value = features.get(feature)
                if columns.needs_image(column) and not isinstance(value, RecordLocation):
                    raise UserError(f"{name} has no {feature} in '{column}'.")
                if value in (None, "") or value != value:  # pandas writes NaN for null.
                    raise UserError(f"{name} has no value in the column '{column}'.")
        except UserError as error:
            return self.skip_example(error)
        advice = "Set data.caption_column, or data.unmatched to skip or keep."
        if captions is not None or self.report_unmatched(UNCAPTIONED, name, advice):
            self.entries.append(IndexEntry(name, texts, split or "train", location, features))

    def skip_example(self, error: UserError) -> None:
        self.skipped.append(str(error))
        if isinstance(error, UnknownEncodingError):
            self.undecoded.append(error.sample)
