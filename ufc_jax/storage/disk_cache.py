"""An LRU disk cache of data that is slow to derive, shared by all of a user's runs."""

import contextlib
from collections.abc import Callable

from ufc_jax.caches import get_cache_directory
from ufc_jax.filesystem import write_atomic

MAX_DISK_CACHE_BYTES = 2**33  # the codes of 16 million images


def load_or_compute(key: str, compute: Callable[[], bytes]) -> bytes:
    """Returns the cached result of `compute`. An unusable cache is treated as a miss.

    `key` must be a fingerprint of all of `compute`'s inputs.
    """
    path = get_cache_directory("derived") / key
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        path.touch()
        return content
    content = compute()
    with contextlib.suppress(OSError):
        write_atomic(path, content)
    return content


def trim_disk_cache() -> None:
    """Evicts the least recently used entries, down to `MAX_DISK_CACHE_BYTES`."""
    with contextlib.suppress(OSError):  # another run may be trimming too
        stats = {path: path.stat() for path in get_cache_directory("derived").iterdir()}
        total_bytes = 0
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
            if (total_bytes := total_bytes + stats[path].st_size) > MAX_DISK_CACHE_BYTES:
                path.unlink()
