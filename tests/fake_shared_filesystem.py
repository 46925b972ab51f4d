"""For --import: simulates a shared filesystem's worst behavior under $SHARED_DISK.

`flock` is unsupported, as on some Lustre mounts. Failed lookups are cached, as on NFS, so a file
that another host has created stays invisible for a while.
"""

import builtins
import errno
import fcntl
import io
import os
import time

NEGATIVE_CACHE_SECONDS = 1.5
SHARED_DIRECTORY = os.environ["SHARED_DISK"]
miss_times = {}


def _is_cached_as_missing(path):
    return any(
        f"{path}/".startswith(f"{name}/") and time.monotonic() < miss_time + NEGATIVE_CACHE_SECONDS
        for name, miss_time in [*miss_times.items()]
    )


def wrap_lookup(function):
    def look_up_path(path, *args, **kwargs):
        if not str(path).startswith(SHARED_DIRECTORY):
            return function(path, *args, **kwargs)
        if args and set(str(args[0])) & set("wax"):
            return wrap_creation(function)(path, *args, **kwargs)
        if _is_cached_as_missing(path):
            raise FileNotFoundError(errno.ENOENT, "Cached as missing", str(path))
        try:
            return function(path, *args, **kwargs)
        except FileNotFoundError:
            miss_times[str(path)] = time.monotonic()
            raise

    return look_up_path


def wrap_creation(function, path_index=0):
    """Invalidates the cached lookups, since a host immediately sees the files that it creates."""

    def create_path(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        finally:
            created = f"{args[path_index]}/"
            for name in [*miss_times]:
                if created.startswith(f"{name}/") or name.startswith(created):
                    miss_times.pop(name, None)

    return create_path


def reject_flock(file, operation, flock=fcntl.flock):
    if getattr(file, "name", "").startswith(SHARED_DIRECTORY):
        raise OSError(errno.ENOSYS, "Function not implemented")
    flock(file, operation)


os.stat, os.listdir, io.open = map(wrap_lookup, (os.stat, os.listdir, io.open))
builtins.open, fcntl.flock = io.open, reject_flock
os.mkdir, os.rename, os.replace = (
    wrap_creation(os.mkdir),
    wrap_creation(os.rename, 1),
    wrap_creation(os.replace, 1),
)
