"""Reads files, byte ranges and zip members from a local directory or a bucket."""

import contextlib
import dataclasses
import errno
import os
import struct
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import BinaryIO, NamedTuple

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from ufc_jax.errors import UserError

RETRY_DELAY_SECONDS = (0.05, 0.25, 1, 4)
PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
PREFETCH_BYTES = 2**16  # of each file
MAX_INFLATED_BYTES = 2**31  # of a zip member
ZIP_HEADER = struct.Struct("<8xH16xHH")  # compression method, name length, extra field length


class RecordLocation(NamedTuple):
    """The location of an image's or a caption's bytes."""

    file: str
    # "" for an entire file, "span", "zip", or a container format and column, as in "parquet:image".
    reader: str = ""
    start: int = 0  # a byte offset, or the index of a Parquet row group
    size: int = 0
    row: int = 0  # within the container's block. For a zip member it is the CRC-32.

    def with_column(self, column: str) -> RecordLocation:
        """Returns the location of another column in the same row of a container."""
        return self._replace(reader=f"{self.reader.partition(':')[0]}:{column}")


def _is_transient(error: BaseException) -> bool:
    return (
        isinstance(error, OSError)
        and not isinstance(error, PERMANENT_ERRORS)
        and error.errno not in (errno.ENAMETOOLONG, errno.ELOOP)
    )


# `call_with_retry(function, *args)` retries after the transient errors of a network file system.
call_with_retry = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(len(RETRY_DELAY_SECONDS) + 1),
    wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAY_SECONDS)),
    reraise=True,
)


@dataclasses.dataclass(frozen=True)
class FileStore:
    """The files under `root`. Local reads bypass fsspec, whose overhead exceeds a cached read."""

    filesystem: fsspec.AbstractFileSystem
    root: str

    @cached_property
    def is_local(self) -> bool:
        return type(self.filesystem) is LocalFileSystem

    def get_path(self, file: str) -> str:
        return f"{self.root}/{file}"

    def open_file(self, file: str) -> BinaryIO:
        return (open if self.is_local else self.filesystem.open)(self.get_path(file), "rb")

    def prefetch_files(self, files: Iterable[str]) -> None:
        """Asks the kernel to read many small files concurrently into the page cache."""
        with contextlib.suppress(OSError, ValueError):  # The names may be those of archive members.
            for file in files if self.is_local and hasattr(os, "posix_fadvise") else ():
                descriptor = os.open(self.get_path(file), os.O_RDONLY | os.O_NONBLOCK)
                os.posix_fadvise(descriptor, 0, PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)
                os.close(descriptor)

    def _read_range(self, file: str, start: int = 0, size: int | None = None) -> bytes:
        """Reads the entire file by default."""
        path = self.get_path(file)
        if not self.is_local:
            byte_range = () if size is None else (start, start + size)
            return b"" if size == 0 else self.filesystem.cat_file(path, *byte_range)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(
                descriptor, os.fstat(descriptor).st_size if size is None else size, start
            )
        finally:
            os.close(descriptor)

    def _read_zip_member(self, location: RecordLocation) -> bytes:
        """Avoids `zipfile`, with which every process would first list the entire archive."""
        file, _, start, size, expected_crc = location
        record = self._read_range(file, start, 512 + size)
        is_compressed, name_length, extra_length = ZIP_HEADER.unpack_from(record)
        offset = ZIP_HEADER.size + name_length + extra_length
        if len(content := record[offset : offset + size]) < size:  # The header exceeds 512 bytes.
            content = self._read_range(file, start + offset, size)
        if is_compressed:
            content = zlib.decompressobj(-15).decompress(content, MAX_INFLATED_BYTES)
        if zlib.crc32(content) != expected_crc:
            raise zlib.error("checksum mismatch")
        return content

    def _read_once(self, location: RecordLocation) -> bytes:
        if location.reader == "zip":
            return self._read_zip_member(location)
        size = location.size if location.reader else None
        return self._read_range(location.file, location.start, size)

    def read(self, location: RecordLocation, name: str = "") -> bytes:
        """Reads `location`, with retries. `name` identifies it in a `UserError`."""
        try:
            with contextlib.suppress(OSError):  # tenacity's overhead exceeds a cached read too.
                return self._read_once(location)
            return call_with_retry(self._read_once, location)
        except (OSError, zlib.error, struct.error) as error:
            cause = getattr(error, "strerror", None) or repr(error)
            raise UserError(f"{name or location.file} cannot be read: {cause}.") from error
