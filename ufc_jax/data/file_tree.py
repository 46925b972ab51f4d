"""Lists a data set's files, including the members of zip files."""

import array
import bisect
import dataclasses
import hashlib
import os
import posixpath
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from functools import cached_property, partial
from itertools import batched, chain, filterfalse
from operator import attrgetter
from typing import NamedTuple

import fsspec
import numpy as np

from ufc_jax.console import make_progress_bar
from ufc_jax.data.file_store import FileStore, RecordLocation, call_with_retry
from ufc_jax.data.jobs import make_executor
from ufc_jax.data.patterns import GLOB_CHARACTERS
from ufc_jax.errors import UserError
from ufc_jax.filesystem import WORKDIR_LOCK

SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db",
                "desktop.ini", "__pycache__", "inspect.png"}  # fmt: skip
OUTPUT_MARKERS = ({WORKDIR_LOCK}, {"config.json", "model.safetensors"})  # a workdir; an export
BROKEN_LINK_SIZE = -1
REMOTE_SCAN_THREADS = 32
# Directory entries of this total size are about 500,000 names, enough to justify processes.
MIN_MULTIPROCESS_BYTES = 2**24


def get_suffix(name: str) -> str:
    """Returns the file extension in lower case. It is five times faster than `splitext`."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") + 1 else ""


def strip_suffix(name: str) -> str:
    return name[: len(name) - len(get_suffix(name))]


def get_directory(name: str) -> str:
    return name.rpartition("/")[0]


def is_system_path(name: str) -> bool:
    return any(part.startswith((".", "~$")) or part in SYSTEM_NAMES for part in name.split("/"))


class DataPath(NamedTuple):
    """A directory, and optionally one file or a glob pattern relative to it."""

    store: FileStore
    file: str = ""
    pattern: str = ""


def resolve_data_path(path: str) -> DataPath:
    if not path:
        raise UserError("The data path is empty.")
    try:
        filesystem = fsspec.core.url_to_fs(GLOB_CHARACTERS.split(path)[0] or ".")[0]
        absolute = filesystem._strip_protocol(path).rstrip("/")
        if (match := GLOB_CHARACTERS.search(absolute)) and not filesystem.exists(absolute):
            root = posixpath.dirname(absolute[: match.start()])
            return DataPath(FileStore(filesystem, root), pattern=absolute[len(root) :].lstrip("/"))
        if call_with_retry(filesystem.info, absolute)["type"] == "directory":
            return DataPath(FileStore(filesystem, absolute))
        return DataPath(
            FileStore(filesystem, posixpath.dirname(absolute)), posixpath.basename(absolute)
        )
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except (OSError, ImportError, ValueError) as error:
        raise UserError(f"Cannot list {path}: {error}") from error


@dataclasses.dataclass
class DirectoryListing:
    """One directory's entries, in flat arrays because there may be millions."""

    path: str  # relative to the data set, with a trailing "/" unless it is the root
    ancestor_inodes: tuple[int, ...] = ()  # to detect cycles of symbolic links
    names: list[str] = dataclasses.field(default_factory=list)
    # The size and modification time of each of `names`, interleaved.
    stats: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    subdirectories: list[DirectoryListing] = dataclasses.field(default_factory=list)
    system_names: list[str] = dataclasses.field(default_factory=list)

    def add_entry(
        self, name: str, is_directory: bool, size: int, time: int, inode: int = 0
    ) -> None:
        if is_system_path(name):
            self.system_names.append(name)
        elif not is_directory:
            self.names.append(name)
            self.stats.extend((size, time))
        elif not inode or inode not in self.ancestor_inodes:
            self.subdirectories.append(
                DirectoryListing(f"{self.path}{name}/", (*self.ancestor_inodes, inode))
            )

    def add_remote_entry(self, name: str, info: dict) -> None:
        time = str(info.get("mtime") or info.get("LastModified") or info.get("created"))
        time_hash = int.from_bytes(hashlib.sha256(time.encode()).digest()[:7])
        self.add_entry(name, info["type"] == "directory", info["size"] or 0, time_hash)

    def add_local_entries(self, entries: tuple[os.DirEntry, ...]) -> None:
        # Regular files take a fast path with no Python function call per file.
        files = [
            entry
            for entry in entries
            if entry.is_file() and entry.name[0] not in ".~" and entry.name not in SYSTEM_NAMES
        ]
        self.names += map(attrgetter("name"), files)
        stats = map(attrgetter("st_size", "st_mtime_ns"), map(os.DirEntry.stat, files))
        self.stats.extend(chain.from_iterable(stats))
        for entry in (
            filterfalse({*files}.__contains__, entries) if len(files) < len(entries) else ()
        ):
            try:
                stat = entry.stat()
            except OSError:
                self.add_entry(entry.name, False, BROKEN_LINK_SIZE, 0)
            else:
                self.add_entry(
                    entry.name, entry.is_dir(), stat.st_size, stat.st_mtime_ns, stat.st_ino
                )

    @property
    def is_output_directory(self) -> bool:
        return any(
            all(name in self.system_names or name in self.names for name in markers)
            for markers in OUTPUT_MARKERS
        )


@call_with_retry.wraps
def _scan_directory(store: FileStore, directory: DirectoryListing) -> DirectoryListing:
    """Returns a filled copy of the empty `directory`, so that a retry starts from nothing."""
    listing = DirectoryListing(directory.path, directory.ancestor_inodes)
    path = store.get_path(directory.path)
    if not store.is_local:
        for info in store.filesystem.ls(path.rstrip("/"), detail=True, refresh=True):
            if (name := info["name"].rstrip("/")) != path.rstrip("/"):
                listing.add_remote_entry(posixpath.basename(name), info)
        return listing
    descriptor = os.open(path, os.O_RDONLY)  # `stat` is twice as fast relative to a descriptor.
    try:
        with os.scandir(descriptor) as entries:
            for chunk in batched(entries, 4096, strict=False):
                listing.add_local_entries(chunk)
    finally:
        os.close(descriptor)
    return listing


def _make_scan_executor(store: FileStore, directories: list[DirectoryListing]) -> Executor:
    """Only remote scans use threads, because local ones hold the GIL."""
    if not store.is_local:
        return make_executor(use_processes=False, thread_count=REMOTE_SCAN_THREADS)
    size = sum(os.path.getsize(store.get_path(directory.path)) for directory in directories)  # noqa: PTH202
    is_large = size > MIN_MULTIPROCESS_BYTES * max(1, len(directories) / 1000)
    return make_executor(use_processes=len(directories) > 1 and is_large, thread_count=1)


class FileTree:
    """A recursive listing of `store` without workdirs and exports, or a listing of one `file`."""

    def __init__(self, store: FileStore, file: str = "") -> None:
        self.store, self.directories = store, list[DirectoryListing]()
        self.output_directories: list[str] = []
        try:
            if file:
                self.directories.append(root := DirectoryListing(""))
                root.add_remote_entry(file, store.filesystem.info(store.get_path(file)))
            else:
                self._scan_breadth_first()
        except FileNotFoundError as error:
            raise UserError(f"{error.filename or store.root} does not exist.") from None
        except OSError as error:
            raise UserError(f"Cannot list {store.root}: {error}") from error

    def _scan_breadth_first(self) -> None:
        store = self.store
        inodes = (os.stat(store.get_path("")).st_ino,) if store.is_local else ()  # noqa: PTH116
        level = [DirectoryListing("", inodes)]
        with make_progress_bar(None, "listing", unit=" files", delay=2, leave=False) as bar:
            while level:
                with _make_scan_executor(store, level) as executor:
                    listings, level = executor.map(partial(_scan_directory, store), level), []
                    for listing in listings:
                        bar.update(len(listing.names))
                        if listing.path and listing.is_output_directory:
                            self.output_directories.append(listing.path)
                        else:
                            self.directories.append(listing)
                            level += listing.subdirectories

    def compute_hash(self) -> str:
        """Hashes every file's name, size and modification time."""
        digest = hashlib.sha256()
        for directory in filter(attrgetter("names"), self.directories):
            names = "/".join([directory.path, *directory.names]).encode(errors="surrogatepass")
            digest.update(names + directory.stats.tobytes())
        return digest.hexdigest()

    @property
    def excluded_paths(self) -> list[str]:
        return self.output_directories + [
            directory.path + name
            for directory in self.directories
            for name in directory.system_names
        ]

    def to_file_set(self) -> FileSet:
        """Moves the names into a `FileSet`, and empties this tree to release its memory."""
        names = [listing.path + name for listing in self.directories for name in listing.names]
        sizes = np.concatenate([np.array(x.stats[::2], np.int64) for x in self.directories])
        self.directories = []
        return FileSet(self.store, names, sizes)


class FileSet:
    """A data set's files, sorted by their relative paths."""

    def __init__(
        self,
        store: FileStore,
        names: list[str],
        sizes: np.ndarray,
        zip_members: dict[str, RecordLocation] | None = None,
    ) -> None:
        order = np.argsort(np.array(names, object))
        self.store, self.zip_members = store, zip_members or {}
        self.names, self.sizes = [names[i] for i in order], sizes[order]

    def __contains__(self, name: str) -> bool:
        index = bisect.bisect_left(self.names, name)
        return self.names[index : index + 1] == [name]

    def get_size(self, name: str) -> int:
        return int(self.sizes[bisect.bisect_left(self.names, name)])

    def get_location(self, name: str) -> RecordLocation:
        return self.zip_members.get(name) or RecordLocation(name)

    def read(self, name: str) -> bytes:
        return self.store.read(self.get_location(name), name)

    def read_head(self, name: str, size: int = 2**16) -> bytes:
        if name in self.zip_members:
            return self.read(name)[:size]
        return self.store.read(RecordLocation(name, "span", 0, min(size, self.get_size(name))))

    @cached_property
    def broken_links(self) -> set[str]:
        return {self.names[i] for i in np.flatnonzero(self.sizes == BROKEN_LINK_SIZE)}

    def expand_zips(self, archives: Iterable[str], as_directories: bool = True) -> FileSet:
        """Replaces `archives` by their members, each optionally under its archive's stem."""
        members = dict(chain(*(self._list_zip(archive, as_directories) for archive in archives)))
        replaced = {location.file for location in members.values()} | members.keys()
        indices = [i for i, name in enumerate(self.names) if name not in replaced]
        sizes = [*self.sizes[indices], *(location.size for location in members.values())]
        names = [*(self.names[i] for i in indices), *members]
        return FileSet(self.store, names, np.array(sizes, np.int64), members)

    def _list_zip(self, name: str, as_directory: bool) -> Iterator[tuple[str, RecordLocation]]:
        def read_infos() -> list[zipfile.ZipInfo]:
            with self.store.open_file(name) as file, zipfile.ZipFile(file) as archive:
                return archive.infolist()

        try:
            infos = call_with_retry(read_infos)
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(f"{name} is not a complete zip file: {error}.") from error
        stem = strip_suffix(name)
        for info in infos:
            path = posixpath.normpath(info.filename.replace("\\", "/")).lstrip("/")
            is_supported = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if info.flag_bits & 1 or not is_supported:
                raise UserError(
                    f"{name} is encrypted or not compressed by Deflate. Unpack it first."
                )
            if not (info.filename.endswith(("/", "\\")) or is_system_path(path)):
                has_stem = path.startswith(f"{posixpath.basename(stem)}/")
                parent = stem if as_directory and not has_stem else posixpath.dirname(name)
                fields = info.header_offset, info.compress_size, info.CRC
                yield posixpath.join(parent, path), RecordLocation(name, "zip", *fields)
