"""Allows one training process per workdir, also without file locks, as in a bucket or on Lustre.

The holder rewrites a numbered lease file at every heartbeat. Once that file has been unchanged for
`LEASE_TIMEOUT_SECONDS`, the process that creates the next number acquires the workdir. Clocks of
different machines are never compared.
"""

import contextlib
import fcntl
import logging
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ufc_jax.errors import UserError
from ufc_jax.filesystem import (
    WORKDIR_LOCK,
    create_exclusive,
    get_mirror_path,
    is_bucket_path,
    list_directory,
    write_atomic,
)
from ufc_jax.parallel.collectives import run_on_primary_host, wait_until_consistent

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 3.0
LEASE_TIMEOUT_SECONDS = 30.0


class WorkdirLease:
    """One process's claim on a workdir. `lock_workdir` acquires and releases it."""

    def __init__(self, workdir: Path) -> None:
        self.workdir, self.directory = workdir, workdir / ".leases"
        self.owner_id = f"{socket.gethostname()} {uuid.uuid4().hex} ".encode()

    def list_generations(self) -> list[int]:
        return sorted(map(int, filter(str.isdigit, list_directory(self.directory))))

    def _read_latest_lease(self) -> tuple[int, bytes]:
        """Returns the latest lease file's number and content. The number is 0 if there is none."""
        for generation in reversed(self.list_generations()):
            with contextlib.suppress(FileNotFoundError):  # it has just been released
                return generation, (self.directory / str(generation)).read_bytes()
        return 0, b""

    def _is_owner(self) -> bool:
        return self._read_latest_lease()[1].startswith(self.owner_id)

    def _make_busy_error(self) -> UserError:
        return UserError(f"Another process is already training in {self.workdir}.")

    def _try_file_lock(self, exit_stack: contextlib.ExitStack) -> bool:
        """Takes an flock, which the kernel releases on exit. Returns False if it is unsupported."""
        if is_bucket_path(self.workdir):
            write_atomic(self.workdir / WORKDIR_LOCK, b"")
            return False
        self.workdir.mkdir(parents=True, exist_ok=True)
        file = exit_stack.enter_context((self.workdir / WORKDIR_LOCK).open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._make_busy_error() from None
        except OSError:
            return False
        return True

    def _wait_for_expiry(self, observed_lease: tuple[int, bytes]) -> None:
        log.info("Waiting %.0f s for the lease on %s...", LEASE_TIMEOUT_SECONDS, self.workdir)
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        while time.monotonic() < deadline and (latest_lease := self._read_latest_lease())[0]:
            if latest_lease != observed_lease:
                raise self._make_busy_error()
            time.sleep(HEARTBEAT_SECONDS / 2)

    def _send_heartbeats(self, path: Path, released: threading.Event) -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            # A later heartbeat may succeed, and `check_ownership` detects a lost lease.
            with contextlib.suppress(Exception):
                if self._is_owner():
                    write_atomic(path, self.owner_id + uuid.uuid4().hex.encode())

    def acquire(self, exit_stack: contextlib.ExitStack) -> None:
        """Holds the lease until `exit_stack` closes. Raises if another process holds it."""
        has_file_lock = self._try_file_lock(exit_stack)
        generation, content = self._read_latest_lease()
        # Some file systems enforce flock only among the processes of one machine.
        is_same_host = content.split()[:1] == self.owner_id.split()[:1]
        if generation and not (has_file_lock and is_same_host):
            self._wait_for_expiry((generation, content))
        with contextlib.suppress(FileExistsError):  # also if our own request was retried
            create_exclusive(path := self.directory / str(generation + 1), self.owner_id)
        if not self._is_owner():
            raise self._make_busy_error()
        exit_stack.callback(path.unlink, missing_ok=True)
        for name in {*list_directory(self.directory)} - {path.name}:
            (self.directory / name).unlink(missing_ok=True)
        released = threading.Event()
        thread = threading.Thread(target=self._send_heartbeats, args=(path, released), daemon=True)
        thread.start()
        exit_stack.callback(thread.join)
        exit_stack.callback(released.set)

    def check_ownership(self) -> None:
        """Raises on every host if the lease expired during a stall. Call it before each save."""

        def check_on_primary_host() -> None:
            if not self._is_owner():
                raise UserError(f"Another process has taken {self.workdir} over. This one stops.")

        run_on_primary_host(check_on_primary_host)


@contextlib.contextmanager
def lock_workdir(workdir: Path) -> Iterator[WorkdirLease]:
    """Holds the lease on `workdir` for the block. Every host must call this."""
    lease = WorkdirLease(workdir)
    with contextlib.ExitStack() as exit_stack:
        run_on_primary_host(lambda: lease.acquire(exit_stack))
        wait_until_consistent(lease.directory, lambda: bool(lease.list_generations()))
        if is_bucket_path(workdir):
            exit_stack.callback(shutil.rmtree, get_mirror_path(workdir), ignore_errors=True)
        yield lease
