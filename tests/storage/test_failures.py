"""I/O errors, full disks and failing hosts lose no data, and are reported with their cause."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import find_free_port
from ufc_jax.caches import remove_partial_programs
from ufc_jax.errors import UserError, convert_io_errors, convert_memory_errors
from ufc_jax.filesystem import create_exclusive
from ufc_jax.parallel.distributed import choose_bind_address

FAILING_HOST_PROGRAM = """
import os, resource, sys
import jax, numpy as np
from ufc_jax.parallel import distributed
from ufc_jax.parallel.host_failures import exit_on_any_failure
distributed.initialize_distributed(sys.argv[1], 2, int(sys.argv[2]))
assert "--xla_gpu_shard_autotuning=false" in os.environ["XLA_FLAGS"]
from pathlib import Path
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.storage.saving import CheckpointSaver
from ufc_jax.parallel import sharding
from ufc_jax.parallel.mesh import make_mesh
weights = np.random.default_rng(0).random((200, 200), np.float32)
state, mesh = TrainState(np.int32(1), {"w": weights}, {}), make_mesh(0)
state = sharding.shard_arrays(state, sharding.get_state_shardings(state, mesh))
with exit_on_any_failure(), CheckpointSaver(Path(sys.argv[3])) as saver:
    if jax.process_index() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    saver.save(1, state)
"""


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["disk", "bucket"])
def test_io_errors_during_resume_or_save_lose_no_checkpoint(storage, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.storage.fault_injection",
        *[tmp_path] * (storage == "disk"),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout) > 20  # operations, each of which has failed once


@pytest.mark.slow
def test_save_failure_on_one_host_stops_both_with_its_error(tmp_path):
    command = [sys.executable, "-c", FAILING_HOST_PROGRAM, f"127.0.0.1:{find_free_port()}"]
    hosts = [
        subprocess.Popen([*command, index, tmp_path], stderr=subprocess.PIPE) for index in "01"
    ]
    try:
        for host in hosts:  # Orbax's and JAX's own timeouts are 300 s or more
            assert b"File too large" in host.communicate(timeout=200)[1]
            assert host.returncode
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.parametrize(
    ("coordinator", "resolved", "expected"),
    [
        ("node0:9", "127.0.1.1", None),
        ("node0:9", "10.0.0.1", "node0:9"),
        ("localhost:9", "127.0.0.1", "localhost:9"),
        ("[::1]:9", "::1", "[::1]:9"),
    ],
)
def test_coordinator_binds_a_reachable_address(coordinator, resolved, expected, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved, 0))])
    assert choose_bind_address(coordinator) == expected
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "10.0.0.2:9")
    assert choose_bind_address(coordinator) is None


def test_full_disk_error_names_the_path_and_leaves_no_partial_file(tmp_path, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    with pytest.raises(UserError, match=r"0000\.png: No space left"), convert_io_errors():
        create_exclusive(tmp_path / "0000.png", b"image")
    assert not any(tmp_path.iterdir())


def test_full_disk_is_not_reported_as_out_of_memory():
    with pytest.raises(UserError, match="Cannot save"), convert_memory_errors("Out of memory.", ""):
        raise UserError("Cannot save step 1: RESOURCE_EXHAUSTED")


def test_truncated_compilation_cache_entry_is_removed(tmp_path):
    from jax._src.lru_cache import LRUCache

    cache = LRUCache(str(tmp_path), max_size=1000)
    cache.put("complete", b"program")
    (tmp_path / "partial-cache").write_bytes(b"prog")
    remove_partial_programs(tmp_path)
    cache.put("partial", b"program")
    assert cache.get("complete") == cache.get("partial") == b"program"
