"""Collectives between hosts. Every host must call them in the same order."""

import contextlib
import os
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from ufc_jax.errors import UserError, convert_io_errors
from ufc_jax.filesystem import is_bucket_path, path_exists

MAX_MESSAGE_BYTES = 4096
SYNC_TIMEOUT_SECONDS = 150  # NFS can take 60 s to show another host's writes
SYNC_POLL_SECONDS = 0.2


def is_primary_host() -> bool:
    return jax.process_index() == 0


def wait_for_all_hosts() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("ufc_jax")


def all_reduce_max(value: int) -> int:
    """Returns the maximum of an int32 `value` over all hosts."""
    return int(np.max(multihost_utils.process_allgather(np.int32(value))))


def broadcast_text(text: str) -> str:
    """Returns the primary host's `text`. Its encoded length must be equal on every host."""
    if jax.process_count() == 1:
        return text
    encoded = multihost_utils.broadcast_one_to_all(np.frombuffer(text.encode(), np.uint8))
    return np.asarray(encoded, np.uint8).tobytes().decode()


def run_on_all_hosts(task_fn: Callable[[], object]) -> None:
    """Calls `task_fn` and waits for all hosts. A `UserError` on one host is raised on all."""
    if jax.process_count() == 1:
        task_fn()
        return
    # A process's first collective opens the connections, and times out if a host is late. It must
    # therefore run before `task_fn`, whose duration differs between hosts.
    wait_for_all_hosts()
    try:
        with convert_io_errors():
            task_fn()
        message = b""
    except UserError as error:
        message = str(error).encode(errors="backslashreplace")[:MAX_MESSAGE_BYTES]
    padded = np.frombuffer(message.ljust(MAX_MESSAGE_BYTES, b"\0"), np.uint8)
    for host_message in multihost_utils.process_allgather(padded):
        if host_message.any():
            raise UserError(bytes(host_message).rstrip(b"\0").decode(errors="ignore"))


def run_on_primary_host(task_fn: Callable[[], object]) -> None:
    """Like `run_on_all_hosts`, but the other hosts only wait."""
    run_on_all_hosts(lambda: is_primary_host() and task_fn())


def wait_until_consistent(directory: Path, get_status: Callable[[], object]) -> None:
    """Polls until `get_status`, which inspects `directory`, has the same `repr` on every host."""
    if jax.process_count() == 1 or is_bucket_path(directory):
        return wait_for_all_hosts()
    deadline = time.monotonic() + SYNC_TIMEOUT_SECONDS
    while True:
        # Opening a directory makes NFS revalidate its cached attributes.
        for path in reversed([directory, *directory.parents]):
            with contextlib.suppress(OSError):
                os.close(os.open(path, os.O_RDONLY))
        local_view = zlib.crc32(repr(get_status()).encode()), time.monotonic() > deadline
        views = multihost_utils.process_allgather(np.array(local_view, np.uint32))
        checksums, has_timed_out = views.T
        if len({*checksums}) == 1:
            return
        if has_timed_out.any():
            raise UserError(
                f"Timed out after {SYNC_TIMEOUT_SECONDS} s waiting for all hosts to see the same"
                f" files in {directory}. The workdir must be a directory that all hosts mount, or a"
                " gs:// URL."
            )
        time.sleep(SYNC_POLL_SECONDS)


def wait_for_files(paths: Sequence[Path]) -> None:
    """Waits until every host sees `paths`, which any of them has written in one directory."""
    if paths:
        wait_until_consistent(paths[0].parent, lambda: [path_exists(path) for path in paths])
