"""Recognizes split names in cells, file names and directory names."""

import collections
import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

SPLITS = ("train", "validation", "test")  # from least to most held out
SPLIT_KEYWORDS = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), "train"),
    **dict.fromkeys(("validation", "valid", "validate", "val", "dev"), "validation"),
    **dict.fromkeys(("eval", "evaluation", "heldout"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
STOP_WORDS = ("set", "sets", "data", "dataset", "split", "images", "image", "imgs", "img", "photos",
              "pictures", "pics", "samples", "files", "a", "b")  # fmt: skip
# These are also class names: "train" beside "car", or "valid" beside "invalid".
AMBIGUOUS_KEYWORDS = ("train", "training", "valid", "dev")
COMPOUND_KEYWORD = re.compile(rf"({'|'.join(SPLIT_KEYWORDS)})(?:{'|'.join(STOP_WORDS)})")


class DirectorySplit(NamedTuple):
    split: str | None
    depth: int  # of the innermost path component that names a split, from 1; or 0


def _split_words(name: str) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub(
        r"(h[eo]ld)[\W_](out)|(train)[\W_]?(val)\b", lambda match: "".join(match.groups("")), text
    )
    words = re.findall(r"[^\W\d_]+", text)
    return [match[1] if (match := COMPOUND_KEYWORD.fullmatch(word)) else word for word in words]


def _extract_keyword(name: str) -> tuple[str, tuple[str, ...]]:
    """Returns the only split keyword in `name`, or "", and the other words."""
    words = [word for word in _split_words(name) if word not in STOP_WORDS]
    keywords = [word for word in words if word in SPLIT_KEYWORDS]
    other_words = tuple(word for word in words if word not in SPLIT_KEYWORDS)
    return keywords[0] if len(keywords) == 1 else "", other_words


@lru_cache(maxsize=2**12)
def parse_split_name(name: str) -> str | None:
    """Returns the split that a name such as "Val", "train2017" or "test_set" denotes."""
    keyword, other_words = _extract_keyword(name)
    return None if other_words else SPLIT_KEYWORDS.get(keyword)


def strip_split_keyword(name: str) -> str:
    """Converts "cats_test" to "cats"."""
    return " ".join(_extract_keyword(name)[1])


def find_split_in_path(path: str) -> str | None:
    """Returns the innermost split in a path such as "data/train-00000-of-00002.parquet"."""
    keywords = (_extract_keyword(part)[0] for part in path.split("/")[::-1])
    return next((SPLIT_KEYWORDS[keyword] for keyword in keywords if keyword), None)


def has_split_keyword(path: str) -> bool:
    return any(
        word in SPLIT_KEYWORDS or word.startswith(("split", "partition", "fold"))
        for word in _split_words(path)
    )


def select_most_held_out(*splits: str | None) -> str | None:
    return max(filter(None, splits), key=SPLITS.index, default=None)


def _find_sibling_splits(siblings: set[str]) -> dict[str, str]:
    """Accepts "cars_test" beside "cars" or "cars_train", but not "test_tube" beside "beaker"."""
    parsed = {name: _extract_keyword(name) for name in siblings}
    splits_by_words = collections.defaultdict(set)
    for keyword, other_words in parsed.values():
        splits_by_words[other_words].add(SPLIT_KEYWORDS.get(keyword))
    splits = {}
    for name, (keyword, other_words) in parsed.items():
        is_unambiguous = keyword not in AMBIGUOUS_KEYWORDS or len(splits_by_words) == 1
        has_counterpart = len(splits_by_words[other_words]) > 1
        if keyword and ((is_unambiguous and not other_words) or has_counterpart):
            splits[name] = SPLIT_KEYWORDS[keyword]
    return splits


def infer_directory_splits(directories: Iterable[str]) -> dict[str, DirectorySplit]:
    paths = {directory: tuple(directory.split("/")) for directory in directories}
    children = collections.defaultdict(set)
    for parts in paths.values():
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    child_splits = {
        parent: _find_sibling_splits(names - {""}) for parent, names in children.items()
    }

    def infer_split(parts: tuple[str, ...]) -> DirectorySplit:
        splits = [child_splits[parts[:i]].get(name) for i, name in enumerate(parts)]
        depth = max((i for i, split in enumerate(splits, 1) if split), default=0)
        return DirectorySplit(select_most_held_out(*splits), depth)

    return {directory: infer_split(parts) for directory, parts in paths.items()}


def is_held_out(name: str, fraction: float) -> bool:
    """Decides by a hash of `name` alone, so that adding data moves no example between splits."""
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    return int.from_bytes(digest[:4]) < fraction * 2**32
