"""Image features, such as guides, that are loose files named after their images."""

import collections
import re
from collections.abc import Collection
from functools import partial

from ufc_jax.data.file_tree import get_directory, get_suffix, strip_suffix
from ufc_jax.data.image_finder import ImageFinder
from ufc_jax.data.images import IMAGE_SUFFIXES
from ufc_jax.data.layouts.columns import is_same_column
from ufc_jax.data.listing import ExampleListing
from ufc_jax.data.splits import find_split_in_path, strip_split_keyword


def _strip_column_name(path: str, column: str) -> str:
    """For the column "depth", converts "a_depth" to "a"."""
    separators = (match.start() for match in re.finditer(r"[-_. ](?=[^/]*$)", path))
    return next((path[:i] for i in separators if is_same_column(path[i:], column)), path)


def find_feature_files(names: list[str], column: str) -> dict[str, str]:
    """Maps each file of `column` to its path without the suffix and the column's directory.

    The files of the column "depth" are in `depth/`, or else in `train_depth/`, or else named
    `a_depth.png` beside `a.jpg`.
    """
    stems = {name: strip_suffix(name) for name in names if get_suffix(name) in IMAGE_SUFFIXES}

    def is_split_directory(name: str) -> bool:
        return bool(find_split_in_path(name)) and is_same_column(strip_split_keyword(name), column)

    components = {name for path in {*map(get_directory, stems)} for name in path.split("/")}
    for is_column_directory in (partial(is_same_column, column), is_split_directory):
        if matches := {*filter(is_column_directory, components)}:
            parts = {name: path.split("/") for name, path in stems.items()}
            return {
                name: "/".join([*(x for x in directories if x not in matches), base])
                for name, (*directories, base) in parts.items()
                if matches.intersection(directories)
            }
    paths = {*stems.values()}
    return {
        name: path
        for name, path in stems.items()
        if (image_path := _strip_column_name(path, column)) != path and image_path in paths
    }


def _find_images(file: str, path: str, finder: ImageFinder) -> list[str]:
    # An unmatched directory that is a split or a class elsewhere indicates a different image.
    matches, unmatched = finder.find_by_tail(path)
    images = finder.find_by_path(path) or ([] if {*unmatched} & finder.directory_names else matches)
    split = find_split_in_path(get_directory(file))
    if split != find_split_in_path(get_directory(path)):  # as for train_depth/
        return [image for image in images if find_split_in_path(get_directory(image)) == split]
    return images


def pair_feature_files(
    column: str,
    files: dict[str, str],
    finder: ImageFinder,
    listing: ExampleListing,
    excluded: Collection[str],
) -> dict[str, str]:
    """Maps images to `files` from `find_feature_files`. Ambiguous pairs are reported instead."""
    candidates = collections.defaultdict(list)
    for file, path in files.items():
        if file in excluded:
            continue
        images = _find_images(file, path, finder)
        if not images and not listing.options.is_legacy:
            images = _find_images(file, _strip_column_name(path, column), finder)
        if len(images) > 1:
            listing.report_ambiguous_match(f"{file} could belong to any of {images[:5]}")
        elif images:
            candidates[images[0]].append(file)
    for image, matches in candidates.items():
        if len(matches) > 1:
            listing.report_ambiguous_match(f"The {column} of {image} could be any of {matches[:5]}")
    return {image: matches[0] for image, matches in candidates.items() if len(matches) == 1}
