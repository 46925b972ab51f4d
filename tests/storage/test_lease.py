import contextlib
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bucket import serve_fake_bucket
from ufc_jax.errors import UserError
from ufc_jax.storage import lease
from ufc_jax.storage.lease import lock_workdir

BUCKET_PROGRAM = """
from tests.storage.test_lease import check_lock_is_exclusive, lease
from ufc_jax.filesystem import to_path
lease.HEARTBEAT_SECONDS = 0.2
check_lock_is_exclusive(to_path("gs://lab/run"))
"""


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 1.0)


@pytest.fixture
def unsupported_flock(monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", fail_flock)


def check_lock_is_exclusive(workdir):
    is_rejected = pytest.raises(UserError, match="already training")
    with lock_workdir(workdir), is_rejected, lock_workdir(workdir):
        pass
    with lock_workdir(workdir) as workdir_lease:
        workdir_lease.check_ownership()


def test_lock_rejects_second_process(tmp_path):
    check_lock_is_exclusive(tmp_path)


def test_lock_rejects_second_process_without_flock(tmp_path, unsupported_flock):
    check_lock_is_exclusive(tmp_path)


def test_lock_rejects_second_machine_if_flock_is_local(tmp_path, monkeypatch):
    hostnames = iter("abc")
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    monkeypatch.setattr("socket.gethostname", lambda: next(hostnames))
    check_lock_is_exclusive(tmp_path)


def test_lock_rejects_second_process_in_a_bucket():
    with serve_fake_bucket(failure_rate=0) as (bucket, environment):
        command = [sys.executable, "-c", BUCKET_PROGRAM]
        subprocess.run(command, env=os.environ | environment, check=True)
        assert bucket.list_names() == ["run/.ufc_jax.lock"]


def test_exactly_one_waiter_acquires_an_expired_lease(tmp_path, unsupported_flock):
    (tmp_path / ".leases").mkdir()
    (tmp_path / ".leases/7").write_text("other-host 1 1")
    with contextlib.ExitStack() as exit_stack, ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(lease.WorkdirLease(tmp_path).acquire, exit_stack) for _ in range(4)]
        outcomes = sorted(type(future.exception()).__name__ for future in futures)
        assert outcomes == ["NoneType", "UserError", "UserError", "UserError"]


def test_holder_of_an_expired_lease_stops_before_saving(tmp_path, unsupported_flock, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 1.0)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.0)
    with lock_workdir(tmp_path) as first, lock_workdir(tmp_path) as second:
        second.check_ownership()
        with pytest.raises(UserError, match=r"has taken .* over"):
            first.check_ownership()
