"""Detects a data set's layout from its file names, and plans the tasks that list its examples."""

import collections
import posixpath
import re
from collections.abc import Callable
from functools import partial
from itertools import compress, filterfalse

from ufc_jax.data.batches import map_in_parallel
from ufc_jax.data.file_tree import DataPath, FileSet, get_suffix
from ufc_jax.data.image_finder import ImageFinder
from ufc_jax.data.images import IMAGE_SUFFIXES
from ufc_jax.data.layouts import parquet, tfds
from ufc_jax.data.layouts.directory import DirectoryLayout
from ufc_jax.data.layouts.table_rows import TABLE_CANDIDATE_SUFFIXES
from ufc_jax.data.listing import ExampleListing, ListingPlan
from ufc_jax.data.patterns import GLOB_CHARACTERS, compile_globs, expand_braces
from ufc_jax.data.splits import find_split_in_path
from ufc_jax.data.unused_files import ARCHIVE_SUFFIXES, report_unused_files
from ufc_jax.errors import UserError

SHARD_LAYOUTS = {".tar": "WebDataset", ".parquet": "Parquet", ".arrow": "Arrow"}
CONTAINER_SUFFIXES = {".zip", *SHARD_LAYOUTS}
LOOSE_IMAGES = ""  # the key of all image files, among groups of files by suffix

NameFilter = Callable[[str], bool]


def is_self_contained(path: DataPath) -> bool:
    """Whether `path` is one file with all the data, unlike a table whose images are beside it."""
    suffix = get_suffix(path.file)
    if suffix == ".parquet":
        return parquet.has_image_column(path.store, path.file)
    return bool(path.file) and suffix not in TABLE_CANDIDATE_SUFFIXES


def _make_path_filter(path: DataPath, files: FileSet) -> NameFilter:
    """Selects the files that `path` names, with the captions of images or the images of tables."""
    if not (path.file or path.pattern):
        return lambda _: True
    globs = expand_braces(path.pattern) if path.pattern else [path.file]
    is_match = compile_globs(globs) if path.pattern else path.file.__eq__
    if not (suffixes := {*map(get_suffix, filter(is_match, files.names))}):
        raise UserError(f"Nothing in {path.store.root} matches {path.pattern}.")
    for name in filterfalse(GLOB_CHARACTERS.search, globs):
        if get_suffix(name) in CONTAINER_SUFFIXES and name not in files:
            raise UserError(f"{path.store.get_path(name)} does not exist.")
    if suffixes & IMAGE_SUFFIXES:
        return lambda name: (
            is_match(name) or get_suffix(name) not in IMAGE_SUFFIXES | ARCHIVE_SUFFIXES
        )
    if suffixes & CONTAINER_SUFFIXES and (path.pattern or is_self_contained(path)):
        return is_match
    return lambda name: is_match(name) or get_suffix(name) in IMAGE_SUFFIXES


def _make_ignore_filter(ignore: str) -> NameFilter:
    globs = (glob.strip() for part in expand_braces(ignore) for glob in part.split(","))
    return compile_globs([posixpath.normpath(glob) for glob in globs if glob], at_any_depth=True)


def _group_image_sources(names: list[str], files: FileSet) -> dict[str, list[str]]:
    """Groups the files that contain images by suffix. Every group is non-empty."""
    groups = collections.defaultdict(list)
    for name in names:
        if (suffix := get_suffix(name)) in IMAGE_SUFFIXES:
            groups[LOOSE_IMAGES].append(name)
        elif suffix in CONTAINER_SUFFIXES and not files.zip_members:  # Nesting is not supported.
            groups[suffix].append(name)
    if tables := groups.get(".parquet"):
        has_images = map_in_parallel(partial(parquet.has_image_column, files.store), tables)
        groups[".parquet"] = [*compress(tables, has_images)]
    return {suffix: group for suffix, group in groups.items() if group}


def _remove_byproducts(names: list[str], files: FileSet, listing: ExampleListing) -> list[str]:
    """Drops img2dataset's table of URLs beside each shard, and the cache files of `datasets`."""

    def is_byproduct(name: str) -> bool:
        if match := re.fullmatch(r"((?:.*/)?\d+)\.parquet", name):
            return f"{match[1]}.tar" in files or ImageFinder(files.names).has_images_under(match[1])
        return bool(re.fullmatch(r"(.*/)?cache-\w+\.arrow", name))

    byproducts = {x for x in names if x.endswith((".parquet", ".arrow")) and is_byproduct(x)}
    listing.file_report.add_files("by-products of img2dataset or datasets", sorted(byproducts))
    return [name for name in names if name not in byproducts]


def detect_layout(path: DataPath, files: FileSet, listing: ExampleListing) -> ListingPlan:
    """Plans how to list the examples in `files`, and reports the files that will not be read."""
    is_selected = _make_path_filter(path, files)
    is_ignored = _make_ignore_filter(listing.options.ignore)

    def is_included(name: str) -> bool:
        return (name in files.zip_members or is_selected(name)) and not is_ignored(name)

    while True:  # It repeats once if the data is in zip files.
        names = _remove_byproducts([*filter(is_included, files.names)], files, listing)
        groups = _group_image_sources(names, files)
        archives = groups.pop(".zip", [])
        is_tfds = "features.json" in files and any(map(tfds.SHARD_NAME.fullmatch, names))
        if groups or is_tfds or not archives:
            break
        files = files.expand_zips(archives, as_directories=not path.file)
        listing.file_report.add_files("zip files, read", archives)
        if not files.zip_members:
            raise UserError(f"{archives[0]} contains no images.")
    ignored = [*filterfalse(is_included, files.names)]
    listing.file_report.add_files("files excluded by data.ignore or data.path", ignored)

    if is_tfds:
        plan, used = tfds.plan_tfds(files, names, listing)
    elif not groups:
        packed = [x for x in names if get_suffix(x) in ARCHIVE_SUFFIXES | {".arrow"}]
        advice = f"Unpack {packed[0]} first." if packed else "Pass the directory that has them."
        raise UserError(f"{path.file or files.store.root} contains no images. {advice}")
    # Of several sources of images, the largest is read and the others are reported as unused.
    elif suffix := max(
        groups, key=lambda x: sum(map(files.get_size, groups[x])) if len(groups) > 1 else 0
    ):
        used = groups[suffix]
        tasks = ((suffix, [x, find_split_in_path(x) if len(used) > 1 else None]) for x in used)
        plan = ListingPlan(SHARD_LAYOUTS[suffix], used[0], tasks)
    else:
        return DirectoryLayout(files, names, ignored, listing).make_plan()
    listing.file_report.add_files("shards, used", used)
    unused = filterfalse({*used}.__contains__, names)
    report_unused_files(
        unused, files, listing, ImageFinder([]), has_captions=True, has_splits=False
    )
    return plan
