"""Caches that runs share, outside any workdir. All of them are safe to delete."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

MAX_COMPILATION_CACHE_BYTES = 2**31


def get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ufc_jax" / name


def remove_partial_programs(directory: Path) -> None:
    """Deletes the compilation cache entries that a full disk or a kill has truncated.

    JAX never overwrites an entry, so they would stay corrupt. It writes an entry's access time
    last, so an entry without one is incomplete.
    """
    for entry in directory.glob("*-cache"):
        access_time = entry.with_name(entry.name.removesuffix("cache") + "atime")
        with contextlib.suppress(OSError):  # another process may evict it first
            if not access_time.exists() or not access_time.stat().st_size:
                entry.unlink()


def keep_compiled_programs() -> None:
    """Enables JAX's persistent compilation cache, in `~/.cache/ufc_jax/compiled`.

    It does nothing if a compilation cache directory is already configured.
    """
    jax = sys.modules.get("jax")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or (jax and jax.config.jax_compilation_cache_dir):
        return
    remove_partial_programs(directory := get_cache_directory("compiled"))
    options: dict[str, Any] = {
        "jax_compilation_cache_dir": str(directory),
        "jax_compilation_cache_max_size": MAX_COMPILATION_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.1,  # the default is 1
    }
    for name, value in options.items():
        text = os.environ.setdefault(name.upper(), str(value))
        if jax:  # JAX reads the environment only on import
            jax.config.update(name, type(value)(text))
    if jax:
        from jax.experimental.compilation_cache.compilation_cache import reset_cache

        reset_cache()  # otherwise JAX remembers that no cache was configured
