"""File operations that behave the same on a local disk and in a Cloud Storage bucket.

`etils.epath` represents bucket paths. This module adds what it lacks: atomic writes, exclusive
creation, and existence checks that raise on I/O errors.
"""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from ufc_jax.caches import get_cache_directory
from ufc_jax.errors import UserError

BUCKET_PREFIX = "gs://"
WORKDIR_LOCK = ".ufc_jax.lock"  # also marks a directory as a workdir, which is never read as data

PathLike = str | os.PathLike[str]


def _get_gcs_client() -> Any:
    import fsspec

    # Selects gcsfs's stable class, which is the one that the tests cover.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    # Other hosts write to the bucket too. This option also applies to Orbax's client.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return fsspec.filesystem("gcs")


def expand_user(path: PathLike) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it leaves `~name` of an unknown user unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_path(path: PathLike) -> Path:
    """Expands `~` and resolves symlinks. It tolerates a symlink loop."""
    return Path(os.path.realpath(expand_user(path)))


def to_path(path: PathLike) -> Path:
    """Returns a local `Path`, or an `epath.Path` for `gs://`.

    A bucket path can be joined and read. Use this module for other operations on it.
    """
    if not (text := os.fspath(path)):
        raise UserError("A path is empty.")
    if not text.startswith(BUCKET_PREFIX):
        return expand_user(text)
    from etils import epath

    _get_gcs_client()  # configures gcsfs before epath uses it
    return cast(Path, epath.Path(text))


def to_local_path(path: PathLike) -> Path:
    if "://" in os.fspath(path):
        raise UserError(f"{path} must be a path on this machine.")
    return to_path(path)


def is_bucket_path(path: Path) -> bool:
    return str(path).startswith(BUCKET_PREFIX)


def path_exists(path: Path) -> bool:
    """Like `Path.exists`, but raises on an I/O error, so that callers do not overwrite the file."""
    try:
        return path.exists() if is_bucket_path(path) else bool(path.stat())
    except FileNotFoundError, NotADirectoryError:
        return False


def list_directory(directory: Path) -> list[str]:
    """Returns the sorted names in `directory`, or an empty list if it does not exist."""
    try:
        is_remote = is_bucket_path(directory)
        paths = _get_gcs_client().ls(str(directory)) if is_remote else directory.iterdir()
        return sorted(filter(None, (str(path).rpartition("/")[2] for path in paths)))
    except FileNotFoundError, NotADirectoryError:
        return []


@contextlib.contextmanager
def _add_path_to_errors(path: Path) -> Iterator[None]:
    """Sets `filename` on errors from `write`, such as a full disk, which have none."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file for writing, which replaces `path` once the block has succeeded."""
    if is_bucket_path(path):
        with tempfile.NamedTemporaryFile() as temporary_file:
            yield cast(BinaryIO, temporary_file.file)
            temporary_file.flush()
            _get_gcs_client().put_file(temporary_file.name, str(path))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique because several runs may write the same cache entry.
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with _add_path_to_errors(path), temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def create_exclusive(path: Path, content: bytes) -> None:
    """Creates `path`. If several processes race, all but one get a `FileExistsError`."""
    if is_bucket_path(path):
        return _get_gcs_client().pipe_file(str(path), content, mode="create")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    try:
        with _add_path_to_errors(path):
            path.write_bytes(content)
    except BaseException:
        path.unlink()
        raise


def _copy_bucket_file(source: str, destination: Path) -> None:
    with open_atomic(destination) as file, _get_gcs_client().open(source) as source_file:
        shutil.copyfileobj(source_file, file)


def copy_bucket_directory(source: Path, destination: Path) -> None:
    prefix = str(source).removeprefix(BUCKET_PREFIX)
    for name in _get_gcs_client().find(f"{source}/"):
        if not name.endswith("/"):
            _copy_bucket_file(name, destination / name.removeprefix(f"{prefix}/"))


def remove_directory(directory: Path) -> None:
    """Deletes `directory` and its contents, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_bucket_path(directory):
            return _get_gcs_client().rm(str(directory), recursive=True)
        shutil.rmtree(directory)


def get_mirror_path(path: Path) -> Path:
    """Returns where this machine caches a bucket path. A local path is returned unchanged."""
    relative_path = str(path).removeprefix(BUCKET_PREFIX).replace("..", "%2E%2E").lstrip("/")
    return get_cache_directory("buckets") / relative_path if is_bucket_path(path) else path


def fetch_local_copy(path: Path) -> Path:
    """Returns a local path for memory mapping. Downloads each generation of a bucket file once."""
    if not is_bucket_path(path):
        return path
    local_path = get_mirror_path(path) / _get_gcs_client().info(str(path))["generation"]
    if not local_path.exists():
        _copy_bucket_file(str(path), local_path)
    return local_path
