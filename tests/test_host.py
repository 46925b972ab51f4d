import ctypes

import jax
import pytest

from ufc_jax import UserError, host
from ufc_jax.memory import keep_freed_memory
from ufc_jax.parallel.devices import reject_cpu_fallback


@pytest.fixture(autouse=True)
def gpu_host(tmp_path, monkeypatch):
    """Simulates a machine with a GPU that JAX has not found, where the CPU was not requested."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(host, "DEVICE_FILES", tmp_path)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    original_platforms, _ = jax.config.jax_platforms, jax.devices()
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", original_platforms)


def test_cpu_fallback_is_an_error():
    with pytest.raises(UserError, match=r"has a GPU, .*\n.*cuda12.*JAX_PLATFORMS=cpu"):
        reject_cpu_fallback()


@pytest.mark.parametrize(
    ("name", "value"), [("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", "")]
)
def test_allocator_is_tuned_only_if_the_cpu_was_requested(name, value, monkeypatch):
    loaded_paths, load_library = [], ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda path: loaded_paths.append(path) or load_library(path)
    )
    keep_freed_memory()
    assert not loaded_paths
    monkeypatch.setenv(name, value)
    reject_cpu_fallback()
    keep_freed_memory()
    assert loaded_paths
