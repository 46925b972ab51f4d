"""The two sources that the index builder reads: files at a path, and data in memory."""

import os
import uuid
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ufc_jax.data.dataset import BLOCK_READERS
from ufc_jax.data.file_store import RecordLocation
from ufc_jax.data.file_tree import FileTree, resolve_data_path
from ufc_jax.data.layout_detection import detect_layout, is_self_contained
from ufc_jax.data.layouts import directory, memory, parquet, tfds, webdataset
from ufc_jax.data.listing import ExampleListing, ListingPlan, ListingTask, ReaderOptions

EMOJI_URL = "builtin://emoji"
TASK_READERS: dict[str, Callable[..., None]] = {
    "files": directory.list_files,
    ".tar": webdataset.list_tar,
    ".parquet": parquet.list_shard,
    ".arrow": parquet.list_shard,
    "tfds": tfds.list_tfds,
}


class PathSource:
    def __init__(self, path: str) -> None:
        self.name = path
        if path == EMOJI_URL:
            path = str(Path(__file__).parents[1] / "assets/emoji.parquet")
        elif path.startswith("tfds://"):
            path = tfds.find_prepared_directory(path.removeprefix("tfds://"))
        self.path = resolve_data_path(path)
        self.store, self.is_local = self.path.store, self.path.store.is_local

    def __getstate__(self) -> dict[str, Any]:
        """Omits the caches when the source is sent to a worker process."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @cached_property
    def _file_tree(self) -> FileTree:
        return FileTree(self.store, self.path.file if is_self_contained(self.path) else "")

    @cached_property
    def _block_cache(self) -> parquet.BlockCache:
        return parquet.BlockCache(self.store)

    def compute_cache_key(self) -> str:
        """Returns text that changes whenever the data may have changed."""
        return repr((self._file_tree.compute_hash(), self.path.file, self.path.pattern))

    def release_file_tree(self) -> None:
        vars(self).pop("_file_tree", None)

    def plan_tasks(self, listing: ExampleListing) -> ListingPlan:
        excluded = self._file_tree.excluded_paths
        listing.file_report.add_files("hidden or system files, workdirs and exports", excluded)
        return detect_layout(self.path, self._file_tree.to_file_set(), listing)

    def run_task(self, task: ListingTask, listing: ExampleListing) -> None:
        TASK_READERS[task[0]](self.store, listing, *task[1])

    def read(self, location: RecordLocation, name: str) -> bytes:
        if location.reader.startswith(BLOCK_READERS):
            return self._block_cache.read_image(location, name)
        if location.reader.startswith(tfds.FILE_FORMATS):
            return tfds.read_image(self.store, location, name)
        return self.store.read(location, name)


class MemorySource:
    """A sequence of rows, or a mapping from split names to sequences."""

    name, is_local = "the data in memory", False

    def __init__(self, data: Any, options: ReaderOptions) -> None:
        items = data.items() if isinstance(data, Mapping) else [("", data)]
        self.splits = {
            str(key): memory.MemoryRows(str(key), rows, options.columns) for key, rows in items
        }

    def compute_cache_key(self) -> str:
        return uuid.uuid4().hex

    def release_file_tree(self) -> None:
        pass

    def plan_tasks(self, listing: ExampleListing) -> ListingPlan:
        return ListingPlan(memory.IN_MEMORY_LAYOUT, "", (("memory", [key]) for key in self.splits))

    def run_task(self, task: ListingTask, listing: ExampleListing) -> None:
        self.splits[task[1][0]].list_examples(listing)

    def read(self, location: RecordLocation, name: str) -> bytes:
        return self.splits[location.file.removeprefix("/")].read_image(location, name)


DataSource = PathSource | MemorySource


def make_source(data: Any, options: ReaderOptions) -> DataSource:
    if isinstance(data, str | os.PathLike):
        return PathSource(os.fspath(data))
    return MemorySource(data, options)
