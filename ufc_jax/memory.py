"""Tunes glibc's allocator for XLA's CPU backend."""

import ctypes
import platform

from ufc_jax.host import detect_accelerator

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from malloc.h


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory to the kernel, for the whole process.

    XLA's CPU backend frees its buffers after every call, and faulting the pages in again takes as
    long as the arithmetic. Only the commands and `train` call this. It does nothing on a machine
    with an accelerator, where image decoding threads would contend for the single arena.
    """
    if platform.libc_ver()[0] == "glibc" and not detect_accelerator():
        for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
