"""Reads the captions, splits and features of loose images from tables that name them."""

import collections
import dataclasses
import posixpath
import re
from functools import cached_property
from typing import Any, NamedTuple

from ufc_jax.data.decoding import UnknownEncodingError, decode_unicode, detect_encoding
from ufc_jax.data.file_tree import FileSet, get_directory, get_suffix
from ufc_jax.data.image_finder import ImageFinder, fold_case
from ufc_jax.data.images import IMAGE_SUFFIXES
from ufc_jax.data.layouts import coco
from ufc_jax.data.layouts.columns import (
    get_declared_split,
    parse_numbers,
    to_captions,
    to_json_value,
)
from ufc_jax.data.layouts.table_rows import (
    BINARY_SUFFIXES,
    PICKLE_SUFFIXES,
    TABLE_CANDIDATE_SUFFIXES,
    UNTYPED_SUFFIXES,
    NotATableError,
    RowReader,
    make_row_reader,
)
from ufc_jax.data.listing import ExampleListing, ReaderOptions
from ufc_jax.data.splits import (
    find_split_in_path,
    has_split_keyword,
    parse_split_name,
    select_most_held_out,
)
from ufc_jax.data.unused_files import TABLE_SUFFIXES
from ufc_jax.errors import UserError

ABSOLUTE_PATH = re.compile(r"/|~|[a-z]:/|\w+://", re.I)  # on the machine that wrote the table
MAX_TEXT_CANDIDATES = 1000  # Only the largest unpaired text files are tried as tables.


class _TableColumns(NamedTuple):
    image: str
    captions: list[str]
    secondary_images: list[str]
    features: dict[str, str]  # feature to column


def _infer_table_split(table: str, finder: ImageFinder) -> str | None:
    """Uses the name, as in train.csv, or a directory without images, as in test/names.pickle."""
    directory, _, name = table.rpartition("/")
    if "partition" in name.lower():  # CelebA's list_eval_partition.txt covers all splits.
        return None
    has_images = finder.has_images_under(directory)
    return find_split_in_path(name) or (
        None if has_images else parse_split_name(posixpath.basename(directory))
    )


def _merge_split(splits: dict[str, str], image: str, split: str) -> None:
    splits[image] = select_most_held_out(splits.get(image), split) or split


class TableSet:
    """The merged content of the tables among `names`. The other files are listed in `unread`.

    The finders cover the images to train on, those that the user excluded, and image features.
    """

    def __init__(
        self,
        files: FileSet,
        names: list[str],
        finder: ImageFinder,
        ignored_finder: ImageFinder,
        feature_finder: ImageFinder,
        listing: ExampleListing,
    ) -> None:
        self.files, self.listing, self.finder = files, listing, finder
        self.ignored_finder, self.feature_finder = ignored_finder, feature_finder
        self.captions: dict[str, tuple[str, ...]] = {}  # by image, in table order
        self.splits: dict[str, str] = {}  # by image
        # By feature and then by image: the values of requested columns, or the files they name.
        self.values = collections.defaultdict[str, dict[str, Any]](dict)
        self.image_features = collections.defaultdict[str, dict[str, str]](dict)
        self.secondary_images: set[str] = set()  # named in a column other than the image column
        self.caption_tables: list[str] = []
        self.has_train_list = False  # If so, an image that is in no list may be held out.
        self.skipped_row_count = 0
        self._root_names = {*fold_case(files.store.root).split("/")}
        self.typed_features: set[str] = set()  # from formats that distinguish numbers from text
        text_suffixes = TABLE_CANDIDATE_SUFFIXES - TABLE_SUFFIXES
        texts = sorted((x for x in names if get_suffix(x) in text_suffixes), key=files.get_size)
        self.candidates = {*texts[-MAX_TEXT_CANDIDATES:]} | {
            name for name in names if get_suffix(name) in TABLE_CANDIDATE_SUFFIXES & TABLE_SUFFIXES
        }
        self.unread = [x for x in names if x not in self.candidates or not self._try_read_table(x)]
        for feature in self.values.keys() - self.typed_features:
            cells = self.values[feature]
            cells.update(zip([*cells], parse_numbers([*cells.values()]), strict=True))

    def _find_images(self, table: str, cell: Any, finder: ImageFinder) -> list[str]:
        """Resolves a cell, whose path may lack directories or be from another machine."""
        cell = cell.get("path") if isinstance(cell, dict) else cell
        name = re.sub(r"#\d+$", "", "" if cell is None else str(cell).strip().replace("\\", "/"))
        if not name or not finder.images:
            return []
        directory = get_directory(table)
        is_path = directory or "/" in name or get_suffix(name) in IMAGE_SUFFIXES
        path = posixpath.normpath(posixpath.join(directory, name))
        if is_path and (matches := finder.find_by_path(path)):
            return matches
        matches, unmatched = finder.find_by_tail(posixpath.normpath(name))
        is_outside_root = ABSOLUTE_PATH.match(name) or self._root_names.issuperset(unmatched)
        if unmatched and (unmatched[0] in finder.directory_names or not is_outside_root):
            return []
        matches = [image for image in matches if image.startswith(f"{directory}/")] or [
            image for image in matches if not self._has_nearer_table(image, table)
        ]
        split = len(matches) > 1 and _infer_table_split(table, self.finder)
        return [
            x for x in matches if split and split in map(parse_split_name, x.split("/")[:-1])
        ] or matches

    def _has_nearer_table(self, image: str, table: str) -> bool:
        """Whether a parent directory of `image` has a table with the same name as `table`."""
        parents = (image[: slash.end()] for slash in re.finditer("/", image))
        return any(parent + posixpath.basename(table) in self.files for parent in parents)

    @cached_property
    def _options_with_encoding(self) -> ReaderOptions:
        """One encoding is detected for all tables, because a small table alone is ambiguous."""
        samples = []
        for name in sorted(x for x in self.candidates if get_suffix(x) not in BINARY_SUFFIXES):
            try:
                decode_unicode(self.files.read(name), name)
            except UnknownEncodingError as error:
                samples.append(error.sample)
        encoding, notes = detect_encoding(samples)
        self.listing.notes += notes
        return dataclasses.replace(self.listing.options, encoding=encoding)

    def _open_table(self, table: str) -> RowReader:
        def is_image(cell: str) -> bool:
            return any(
                self._find_images(table, cell, x) for x in (self.finder, self.ignored_finder)
            )

        content = self.files.read(table)
        try:
            return make_row_reader(table, content, self.listing.options, is_image)
        except UnknownEncodingError:
            if self.listing.options.encoding:
                raise
            return make_row_reader(table, content, self._options_with_encoding, is_image)

    def _try_read_table(self, table: str) -> bool:
        """Returns whether `table` was added to the file report, as used or as an error."""
        try:
            self._read_table(table, self._open_table(table))
        except UserError as error:
            suffix = get_suffix(table)
            if isinstance(error, NotATableError) and suffix not in TABLE_SUFFIXES:
                is_required = bool(
                    suffix in PICKLE_SUFFIXES and "filenames" in table and find_split_in_path(table)
                )
            else:
                is_required = self.listing.options.needs_captions or has_split_keyword(table)
            if not is_required:
                return False
            cause = str(error) if str(error) != table else f"{table} names none of the images."
            self.listing.file_report.add_files(
                f"table that cannot be read ({table})", [table], cause
            )
        return True

    def _select_columns(self, table: str, read_rows: RowReader) -> _TableColumns:
        columns, first_cells = self.listing.options.columns, dict[str, Any]()
        for _, row in read_rows([]):
            if not row.keys() <= first_cells.keys():
                first_cells = row | first_cells
        names = [*first_cells]
        path_columns = [
            name
            for name, cell in first_cells.items()
            if isinstance(cell, str) and get_suffix(cell) in IMAGE_SUFFIXES
        ]
        candidates = [x for x in path_columns if not (columns.is_legacy or columns.is_feature(x))]
        image = columns.find_image_column(names) or ("image" if "image" in names else None)
        if not image and len(candidates) == 1 and not columns.image:
            image = candidates[0]
        if not image:
            is_table = candidates or (get_suffix(table) in TABLE_SUFFIXES and names)
            raise (
                columns.make_image_column_error(table, names) if is_table else NotATableError(table)
            )
        others = [name for name in names if name != image]
        secondary = [name for name in others if columns.needs_image(name) or name in path_columns]
        texts = [name for name in others if name not in secondary or columns.has_caption_name(name)]
        features = self.listing.find_features([*filter(None, names)])
        if columns.caption and not any(map(columns.has_caption_name, texts)):
            return _TableColumns(image, [], secondary, features)  # Another file may have it.
        captions = columns.find_caption_columns(table, texts)
        return _TableColumns(image, captions, [x for x in secondary if x not in texts], features)

    @cached_property
    def _has_split_directories(self) -> bool:
        return any(map(parse_split_name, self.finder.directory_names))

    def _find_row_images(self, table: str, cell: Any, coco_part: str) -> list[str]:
        """COCO's parts, such as train2017/, may repeat each other's file names."""
        if coco_part:
            matches = self._find_images(table, f"../{coco_part}/{cell}", self.finder)
            if matches or self._has_split_directories:
                return matches
        return self._find_images(table, cell, self.finder)

    def _read_other_columns(
        self, table: str, row: dict[str, Any], image: str, columns: _TableColumns
    ) -> None:
        for column in columns.secondary_images:
            self.secondary_images.update(self._find_images(table, row.get(column), self.finder))
        for feature, column in columns.features.items():
            cell = row.get(column)
            if column not in columns.secondary_images:
                self.values[feature][image] = to_json_value(cell)
                continue
            searches = (
                self._find_images(table, cell, x) for x in (self.feature_finder, self.finder)
            )
            if len(files := next(filter(None, searches), [])) == 1 and files != [image]:
                self.image_features[feature][image] = files[0]

    def _read_table(self, table: str, read_rows: RowReader) -> None:
        listing, columns = self.listing, self._select_columns(table, read_rows)
        coco_part = match["part"] if (match := coco.CAPTIONS_PATH.fullmatch(table)) else ""
        table_split, matched_count = _infer_table_split(table, self.finder), 0
        skipped, ambiguities = list[str](), list[str]()
        captions, splits = dict[str, tuple[str, ...]](), dict[str, str]()
        for line_number, row in read_rows(skipped):
            context, cell = f"{table} line {line_number}", row.get(columns.image)
            matches = self._find_row_images(table, cell, coco_part)
            if not matches and self._find_images(table, cell, self.ignored_finder):
                matched_count += 1
                continue
            split = get_declared_split(row, context) or table_split
            if len(matches) > 1:
                ambiguities.append(f"{context}: '{cell}' could be any of {matches[:5]}")
                continue
            try:
                if not matches:
                    raise UserError(f"{context}: the image '{cell or ''}' is not in the directory.")
                texts = to_captions([row.get(column) for column in columns.captions], context)
            except UserError as error:
                skipped.append(str(error))
                continue
            image, matched_count = matches[0], matched_count + 1
            if columns.captions:
                captions[image] = tuple(dict.fromkeys([*captions.get(image, ()), *texts]))
            if split:
                _merge_split(splits, image, split)
            self._read_other_columns(table, row, image, columns)

        for ambiguity in ambiguities:
            listing.report_ambiguous_match(ambiguity)
        if coco_part and not matched_count:  # COCO's annotations archive covers every split.
            listing.notes.append(f"{table} is not used: the directory has none of its images.")
            return listing.file_report.add_files("tables of absent images", [table])
        if not matched_count:
            is_table = skipped and get_suffix(table) in TABLE_SUFFIXES
            raise UserError(skipped[0]) if is_table else NotATableError(table)
        is_used = columns.captions or splits or columns.features
        if not (is_used or listing.options.caption_column):
            raise UserError(f"{table} names images, but gives them no captions and no splits.")
        self.has_train_list |= "train" in splits.values() and not columns.captions
        self.skipped_row_count += len(skipped)
        self.typed_features.update(
            () if get_suffix(table) in UNTYPED_SUFFIXES else columns.features
        )
        listing.skipped += skipped
        listing.file_report.add_files(
            "tables, used" if is_used else "tables without the caption column", [table]
        )
        self._merge_table(table, captions, splits)

    def _merge_table(
        self, table: str, captions: dict[str, tuple[str, ...]], splits: dict[str, str]
    ) -> None:
        if any(self.captions.get(image, texts) != texts for image, texts in captions.items()):
            conflict = f"{table} beside {' and '.join(self.caption_tables[-3:])}"
            category = "tables with other captions for the same images"
            return self.listing.file_report.add_files(category, [conflict], "Keep one.")
        self.caption_tables += [table] if captions else []
        self.captions |= captions
        for image, split in splits.items():
            _merge_split(self.splits, image, split)
