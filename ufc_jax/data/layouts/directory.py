"""Loose image files: with caption files, with a table, in class directories, or uncaptioned."""

import posixpath
import re
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

from ufc_jax.data.batches import map_in_parallel
from ufc_jax.data.file_store import FileStore, RecordLocation
from ufc_jax.data.file_tree import FileSet, get_directory, get_suffix, strip_suffix
from ufc_jax.data.image_finder import ImageFinder, is_informative_directory
from ufc_jax.data.images import IMAGE_SUFFIXES
from ufc_jax.data.layouts import coco
from ufc_jax.data.layouts.captions import (
    CaptionFiles,
    parse_json_captions,
    parse_json_columns,
    parse_text_captions,
)
from ufc_jax.data.layouts.feature_files import find_feature_files, pair_feature_files
from ufc_jax.data.layouts.tables import TableSet
from ufc_jax.data.listing import ExampleListing, ListingPlan, ReaderOptions
from ufc_jax.data.splits import (
    DirectorySplit,
    has_split_keyword,
    infer_directory_splits,
    strip_split_keyword,
)
from ufc_jax.data.unused_files import is_harmless, report_unused_files
from ufc_jax.errors import UserError

IMAGES_PER_TASK = 8192
UNCAPTIONED_LAYOUT = "images without captions"
CELEBA_CAPTION_PATH = re.compile(r"(.*/)?celeba[-_]caption/[^/]+\.txt")
CELEBA_USED_PATH = re.compile(
    r"(.*/)?((images|CelebA-HQ-img|celeba[-_]caption)/[^/]+|filenames\.pickle)"
)
# Names of images that are derived from other images.
DERIVED_WORDS = (
    "mask|masklabel|label|seg|segmentation|annotation|depth|edge|canny|normal|sketch|thumb"
    "|thumbnail|condlabel|conditioning|conditioning_image"
)
DERIVED_STEM = re.compile(rf"(.+)[-_. ](?:{DERIVED_WORDS})s?", re.I)
DERIVED_DIRECTORY = re.compile(rf"(.*/)?(?:\w+_)?(?:{DERIVED_WORDS})s?(?:class|_\w+)?(/.*)?", re.I)


class FileEntry(NamedTuple):
    """One image in a listing task. After JSON serialization each location is a list."""

    name: str
    captions: Any  # from a table or a directory name; None if they are missing
    split: str | None
    location: Any
    caption_file: tuple[str, Any] | None  # its name and location
    json_file: tuple[str, Any] | None
    values: dict[str, Any]  # by feature
    image_locations: dict[str, Any]  # by feature


def _is_used_in_celeba(name: str, options: ReaderOptions) -> bool:
    """Accepts images, captions and split lists, but not masks or attributes."""
    is_split_list = get_suffix(name) not in IMAGE_SUFFIXES and has_split_keyword(
        posixpath.basename(name)
    )
    return bool(CELEBA_USED_PATH.fullmatch(name)) or (is_split_list and not options.is_legacy)


def _find_derived_images(finder: ImageFinder) -> set[str]:
    """Finds masks, depth maps and thumbnails, which are named after another image."""
    directories, derived = {*filter(DERIVED_DIRECTORY.fullmatch, finder.directories)}, set()
    for image in finder.images:
        directory, stem = posixpath.split(strip_suffix(image))
        match = DERIVED_STEM.fullmatch(stem)
        if match and finder.find_exact(posixpath.join(directory, match[1])):
            derived.add(image)
        elif directory in directories:
            originals, _ = finder.find_by_tail(match[1] if match else stem)
            if not directories.issuperset(map(get_directory, originals)):
                derived.add(image)
    return derived


def _infer_class_names(splits: dict[str, DirectorySplit]) -> dict[str, str]:
    """Returns each directory's class, or "".

    The class is the innermost informative name below the split's directory. Failing that it is the
    rest of that directory's name, as in "cats_test", or a name above it.
    """

    def find_innermost(names: list[str]) -> str:
        return next(filter(is_informative_directory, names[::-1]), "")

    below = {x: find_innermost(x.split("/")[depth:]) for x, (_, depth) in splits.items()}
    has_classes_below, classes = any(below.values()), dict(below)
    for directory, (_, depth) in splits.items():
        if depth and not below[directory]:
            *parents, name = directory.split("/")[:depth]
            above = "" if has_classes_below else find_innermost(parents)
            classes[directory] = strip_split_keyword(name) or above
    return classes if has_classes_below or len({*classes.values()}) > 1 else below


class DirectoryLayout:
    """Pairs the images among `names` with captions, splits and features, and reports other files.

    `ignored` are the files that the user excluded. Their captions and table rows are excluded too.
    """

    def __init__(
        self, files: FileSet, names: list[str], ignored: list[str], listing: ExampleListing
    ) -> None:
        self.files, self.listing = files, listing
        report, options = listing.file_report, listing.options
        candidates = {
            feature: find_feature_files(names, column)
            for feature, column in options.columns.features.items()
        }
        self.feature_files = {*chain(*candidates.values())}
        self.is_celeba = any(map(CELEBA_CAPTION_PATH.fullmatch, names))
        if self.is_celeba:
            used = {x for x in names if x in self.feature_files or _is_used_in_celeba(x, options)}
            report.add_files(
                "other parts of CelebA-HQ", (name for name in names if name not in used)
            )
            names = [name for name in names if name in used]

        self.finder = ImageFinder(
            [x for x in names if get_suffix(x) in IMAGE_SUFFIXES and x not in self.feature_files]
        )
        ignored_finder = ImageFinder([x for x in ignored if get_suffix(x) in IMAGE_SUFFIXES])
        non_images = [name for name in names if get_suffix(name) not in IMAGE_SUFFIXES]
        self.caption_files = CaptionFiles(non_images, self.finder, options)
        table_candidates, harmless = list[str](), list[str]()
        for name in self.caption_files.unpaired:
            if ignored_finder.images and ignored_finder.find_by_tail(strip_suffix(name))[0]:
                report.add_files("files of excluded images", [name])
            else:
                (harmless if is_harmless(name) else table_candidates).append(name)
        self.tables = TableSet(
            files,
            table_candidates,
            self.finder,
            ignored_finder,
            ImageFinder(sorted(self.feature_files)),
            listing,
        )
        self.image_features = {
            feature: self._pair_image_feature(feature, paths)
            for feature, paths in candidates.items()
        }
        report.add_files("guides and other image features", sorted(self.feature_files))

        self.caption_source, self.evidence = self._select_caption_source()
        self.splits = infer_directory_splits(self.finder.directories)
        self.classes = _infer_class_names(self.splits)
        listing.notes += [
            f"{name} has no image of the same name."
            for name in self.tables.unread
            if get_suffix(name) == self.caption_source
        ]
        report_unused_files(
            [*self.tables.unread, *harmless],
            files,
            listing,
            self.finder,
            has_captions=self.caption_source != "folder" or bool(options.caption_column),
            has_splits=bool(self.tables.splits) or any(split for split, _ in self.splits.values()),
        )

    def _pair_image_feature(self, feature: str, candidates: dict[str, str]) -> dict[str, str]:
        """Maps images to the files of `feature`. A table takes precedence over file names."""
        column = self.listing.options.columns.features[feature]
        from_tables = self.tables.image_features[feature]
        by_name = pair_feature_files(
            column, candidates, self.finder, self.listing, {*from_tables.values()}
        )
        self.listing.column_names.update([column] if by_name else ())
        self.feature_files.update(from_tables.values())
        return by_name | from_tables

    def _select_caption_source(self) -> tuple[str, str]:
        """Returns a suffix, "table", "folder" or "none", and a file that is evidence for it."""
        report, column = self.listing.file_report, self.listing.options.caption_column
        by_suffix, ambiguities = self.caption_files.by_suffix, self.caption_files.ambiguities
        sources = {
            suffix: "{1} for {0}".format(*next(iter(by_image.items())))
            for suffix, by_image in by_suffix.items()
        }
        if ambiguities and not sources:
            sources = {".txt": next(iter(ambiguities))}
        if self.tables.caption_tables:
            sources = {"table": self.tables.caption_tables[0]} | sources
        if column in ("none", "folder"):
            selected = column
        elif column:
            choices = [f".{column.lower().lstrip('.')}", "table", ".json"]
            if not (selected := next(filter(sources.__contains__, choices), "")):
                report.raise_errors(f"data.caption_column is '{column}'")
                raise UserError(
                    f"data.caption_column is '{column}', but the data has no column, JSON key or"
                    " caption files of that name."
                )
        else:
            selected = min(sources, key=".json".__eq__, default="folder")
        for suffix, by_image in by_suffix.items():
            is_conflict = (
                not column and suffix != selected and (suffix != ".json" or selected == "table")
            )
            advice = "Set data.caption_column to a suffix, a JSON key or a column."
            category = f"{suffix} caption files, {'used' if suffix == selected else 'not used'}"
            report.add_files(category, by_image.values(), advice if is_conflict else "")
        if selected.startswith("."):
            report.add_files(
                "additional caption files of an image", self.caption_files.duplicates, "Keep one."
            )
        return selected, sources.get(selected, "")

    def _describe_layout(self) -> str:
        if self.caption_source == "table":
            is_coco = any(map(coco.CAPTIONS_PATH.fullmatch, self.tables.caption_tables))
            return "COCO" if is_coco else f"images with {posixpath.basename(self.evidence)}"
        if self.caption_source.startswith("."):
            return "Multi-Modal CelebA-HQ" if self.is_celeba else "images with caption files"
        has_classes = self.caption_source == "folder" and any(self.classes.values())
        return "images in class directories" if has_classes else UNCAPTIONED_LAYOUT

    def _exclude_uncaptioned(self, image: str, split: str | None, is_row_skipped: bool) -> bool:
        """Reports `image` and returns True if there is a known reason that it has no caption."""
        listing, is_table = self.listing, self.caption_source == "table"
        if image in self.tables.secondary_images:
            listing.file_report.add_files("images in another column of a table", [image])
        elif image in self.caption_files.ambiguities:
            listing.report_ambiguous_match(self.caption_files.ambiguities[image])
        elif split == "test":
            listing.file_report.add_files("test images with no caption, skipped", [image])
        elif is_table and is_row_skipped:
            listing.skipped.append(f"{image} has no row in {self.evidence}.")
        elif is_table and listing.options.unmatched == "refuse":
            matches, _ = self.finder.find_by_tail(posixpath.basename(strip_suffix(image)))
            if other := next(filter(self.tables.captions.__contains__, matches), None):
                listing.report_ambiguous_match(f"{image} has no row, but {other} has one")
            return bool(other)
        else:
            return False
        return True

    def make_plan(self) -> ListingPlan:
        listing, tables, source = self.listing, self.tables, self.caption_source
        layout, locate = self._describe_layout(), self.files.get_location
        listing.has_text = layout != UNCAPTIONED_LAYOUT
        derived = _find_derived_images(self.finder) if source in ("folder", "none") else set()
        caption_files = self.caption_files.by_suffix.get(source, {})
        json_files = self.caption_files.by_suffix.get(".json", {})
        if (
            caption_files
            and caption_files.keys().isdisjoint(json_files)
            and not listing.options.caption_column
        ):
            caption_files = caption_files | json_files  # Each image has one kind or the other.
        images = self.finder.images
        without_row = [x for x in images if x not in tables.captions] if source == "table" else []
        unexplained_count = sum(image not in tables.secondary_images for image in without_row)
        are_rows_skipped = unexplained_count <= tables.skipped_row_count

        def make_entry(image: str) -> FileEntry | None:
            file, json_file = caption_files.get(image), json_files.get(image)
            split, _ = self.splits[directory := get_directory(image)]
            label = self.classes.get(directory)
            split = split if split == "test" else tables.splits.get(image, split)
            class_captions = (label,) if label and source == "folder" else None
            captions = tables.captions.get(image) if source == "table" else class_captions
            if image in self.feature_files or (
                image in derived
                and not listing.report_unmatched("images that look like masks or maps", image)
            ):
                return None
            if is_uncaptioned := listing.has_text and captions is None and not file:
                if self._exclude_uncaptioned(image, split, are_rows_skipped):
                    return None
            elif tables.has_train_list and not (
                split or listing.report_unmatched("images in no split", image)
            ):
                return None
            return FileEntry(
                image,
                None if is_uncaptioned else captions or (),
                split,
                locate(image),
                (file, locate(file)) if file else None,
                (json_file, locate(json_file)) if json_file else None,
                listing.select_features(
                    {"label": label} if label and listing.options.feature_columns else {}
                )
                | {name: cells[image] for name, cells in tables.values.items() if image in cells},
                {
                    name: locate(paths[image])
                    for name, paths in self.image_features.items()
                    if image in paths
                },
            )

        is_coco = any(map(coco.CAPTIONS_PATH.fullmatch, tables.caption_tables))
        entries = filter(
            None, map(make_entry, [*tables.captions, *without_row] if is_coco else images)
        )
        tasks = (("files", [*chunk]) for chunk in batched(entries, IMAGES_PER_TASK, strict=False))
        return ListingPlan(layout, self.evidence or images[0], tasks)


def list_files(store: FileStore, listing: ExampleListing, *task: list[Any]) -> None:
    """Reads the caption files and JSON sidecars of the serialized `FileEntry`s in `task`."""
    entries, options = [*map(FileEntry._make, task)], listing.options

    def read_file(file: tuple[str, Any]) -> bytes:
        return store.read(RecordLocation(*file[1]), file[0])

    def try_read_captions(entry: FileEntry) -> bytes | UserError:
        try:
            return read_file(entry.caption_file) if entry.caption_file else b""
        except UserError as error:
            return error

    store.prefetch_files(entry.caption_file[0] for entry in entries if entry.caption_file)
    contents = map_in_parallel(try_read_captions, entries, store.is_local)
    for entry, content in zip(entries, contents, strict=True):
        captions, features = entry.captions, entry.values
        file, json_file = entry.caption_file, entry.json_file
        try:
            if isinstance(content, UserError):
                raise content
            if json_file and options.feature_columns:
                row = parse_json_columns(read_file(json_file), json_file[0], options)
                features |= listing.select_features(row)
            if file and get_suffix(file[0]) == ".json":
                captions = parse_json_captions(content, file[0], options)
            elif file:
                read_json = partial(read_file, json_file) if json_file else None
                captions = parse_text_captions(content, file[0], listing, read_json)
        except UserError as error:
            listing.skip_example(error)
        else:
            features |= {name: RecordLocation(*x) for name, x in entry.image_locations.items()}
            location = RecordLocation(*entry.location)
            listing.add_example(entry.name, captions, entry.split, location, features)
