"""Matches the names in tables and caption files to image paths."""

import bisect
import unicodedata
from functools import cached_property, lru_cache

from ufc_jax.data.file_tree import get_directory, get_suffix, strip_suffix
from ufc_jax.data.images import IMAGE_SUFFIXES
from ufc_jax.data.layouts.columns import normalize_column_name

# Directory names that describe a file type rather than a class. Matching ignores them.
GENERIC_DIRECTORIES = {"image", "images", "img", "imgs", "photos", "pictures", "data",
                       "celebahqimg", "text", "texts", "txt", "caption", "captions",
                       "celebacaption"}  # fmt: skip
MAX_MATCHES = 1000


def fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def is_informative_directory(name: str) -> bool:
    return bool(name) and normalize_column_name(name) not in GENERIC_DIRECTORIES


@lru_cache(maxsize=2**12)
def _split_directory_reversed(directory: str) -> tuple[str, ...]:
    return tuple(filter(is_informative_directory, fold_case(directory).split("/")[::-1]))


def _split_path_reversed(name: str) -> tuple[str, ...]:
    """Converts "Cats/images/A.jpg" to ("a", "cats")."""
    directory, _, base = name.rpartition("/")
    base = strip_suffix(base) if get_suffix(base) in IMAGE_SUFFIXES else base
    return fold_case(base), *_split_directory_reversed(directory)


class ImageFinder:
    """Searches the sorted paths `images`. A search returns all matches, and never picks one."""

    def __init__(self, images: list[str]) -> None:
        self.images = images

    @cached_property
    def _reverse_index(self) -> tuple[list[str], list[str]]:
        """Sorted reversed paths, in which a common tail is a common prefix, and their images."""
        keys = ["/".join(_split_path_reversed(image)) + "//" for image in self.images]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return [keys[i] for i in order], [self.images[i] for i in order]

    @cached_property
    def directories(self) -> set[str]:
        return {*map(get_directory, self.images)}

    @cached_property
    def directory_names(self) -> set[str]:
        """The case-folded, informative components of `directories`."""
        return {
            name for directory in self.directories for name in _split_directory_reversed(directory)
        }

    def has_images_under(self, directory: str) -> bool:
        index = bisect.bisect_left(self.images, prefix := f"{directory}/".lstrip("/"))
        return any(image.startswith(prefix) for image in self.images[index : index + 1])

    def find_exact(self, name: str) -> list[str]:
        """Returns the images whose path is `name`, with or without its suffix."""
        index = bisect.bisect_left(self.images, name)
        if self.images[index : index + 1] == [name]:
            return self.images[index : index + 1]
        start = bisect.bisect_left(self.images, f"{name}.", index)
        stop = bisect.bisect_left(self.images, f"{name}/", start)  # "/" follows "." in ASCII.
        return [image for image in self.images[start:stop] if strip_suffix(image) == name]

    def _find_by_key_prefix(self, prefix: str, name: str) -> list[str]:
        keys, images = self._reverse_index
        start, suffix = bisect.bisect_left(keys, prefix), get_suffix(name)
        stop = bisect.bisect_left(keys, prefix[:-1] + "0", start)  # "0" follows "/" in ASCII.
        matches = images[start : min(stop, start + MAX_MATCHES)]
        return [x for x in matches if suffix not in IMAGE_SUFFIXES or get_suffix(x) == suffix]

    def find_by_path(self, name: str) -> list[str]:
        """Returns the images at the path `name`, ignoring case and generic directories."""
        if matches := self.find_exact(name):
            return matches
        matches = self._find_by_key_prefix("/".join(_split_path_reversed(name)) + "//", name)
        directory = fold_case(get_directory(name))
        return [
            image for image in matches if fold_case(get_directory(image)) == directory
        ] or matches

    def find_by_tail(self, name: str) -> tuple[list[str], tuple[str, ...]]:
        """Finds the images whose paths have the longest tail in common with `name`.

        Returns them, and the directories of `name` outside that tail, innermost first.
        """
        parts = _split_path_reversed(name)
        for depth in range(len(parts), 0, -1):
            if matches := self._find_by_key_prefix("/".join(parts[:depth]) + "/", name):
                return matches, parts[depth:]
        return [], parts
