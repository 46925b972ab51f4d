"""Batch order, prefetching and image loading.

A batch is a function of (seed, step), so any host can load any part of any batch.
"""

import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from ufc_jax.data.dataset import SHUFFLE_WINDOW_BYTES, Example, RowBlocks
from ufc_jax.data.images import Size, fit_image, open_image

PROBE_COUNT = 32  # items that `map_in_parallel` times before it decides on threads
MIN_THREADED_SECONDS = 3e-4  # Below this CPU time per item, threads only contend for the GIL.

# Reads are I/O-bound, so many run at once. Decoding releases the GIL, and gets one slot per core.
_read_pool = ThreadPoolExecutor(128)
decode_slots = threading.Semaphore(os.process_cpu_count() or 1)


class EpochShuffle:
    """Visits every example once per epoch, in a new order for each epoch."""

    def __init__(
        self, seed: int, count: int, batch_size: int, blocks: RowBlocks | None = None
    ) -> None:
        self.seed, self.count, self.batch_size, self.blocks = seed, count, batch_size, blocks
        self._get_order, self._lock = lru_cache(maxsize=2)(self._shuffle_epoch), threading.Lock()

    def _shuffle_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self.count)
        if self.blocks is None:
            return order
        # A block can only be read entirely, so visit one random window of blocks at a time.
        block_order = rng.permutation(len(self.blocks.sizes))
        windows = np.empty_like(block_order)
        windows[block_order] = np.cumsum(self.blocks.sizes[block_order]) // SHUFFLE_WINDOW_BYTES
        return order[np.argsort(windows[self.blocks.block_indices[order]], kind="stable")]

    def get_batch_indices(self, step: int) -> np.ndarray:
        positions = step * self.batch_size + np.arange(self.batch_size)
        epochs, offsets = np.divmod(positions, self.count)
        with self._lock:
            return np.concatenate(
                [self._get_order(epoch)[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
            )


def split_into_chunks[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def map_in_parallel[S, T](
    function: Callable[[S], T], items: Sequence[S], is_local: bool = False
) -> list[T]:
    """Maps in threads. With `is_local`, calls that prove short and CPU-bound run serially."""
    if not is_local or len(items) <= PROBE_COUNT:
        return [*_read_pool.map(function, items)]
    wall_start, cpu_start = time.perf_counter(), time.thread_time()
    results = [*map(function, items[:PROBE_COUNT])]
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.thread_time() - cpu_start
    is_serial = cpu_seconds < MIN_THREADED_SECONDS * PROBE_COUNT and wall_seconds < 4 * cpu_seconds
    return [*results, *(map if is_serial else _read_pool.map)(function, items[PROBE_COUNT:])]


def map_with_prefetch[S, T](
    function: Callable[[S], T], items: Sequence[S], depth: int
) -> Generator[T]:
    """Maps lazily, and computes the next `depth` results in background threads."""
    pool = ThreadPoolExecutor(depth)
    try:
        yield from pool.map(function, items, buffersize=depth)
    finally:
        pool.shutdown(cancel_futures=True)


def make_blank_pixels(count: int, size: Size) -> np.ndarray:
    """Returns zeros with the shape and dtype of `load_pixels`, without allocating them."""
    return np.broadcast_to(np.uint8(0), (count, size[1], size[0], 3))


def load_example_pixels(example: Example, size: Size, resize_mode: str) -> np.ndarray:
    content = example.read()
    with decode_slots:
        image = open_image(content, example.name, 2 * max(size), encoding=example.encoding)
        pixels = np.asarray(fit_image(image, size, resize_mode))
    return pixels[:, ::-1] if example.is_mirrored else pixels


def load_pixels(examples: Sequence[Example], size: Size, resize_mode: str) -> np.ndarray:
    """Returns the examples' images as a model receives them: uint8 [n, height, width, 3]."""
    return np.stack(
        map_in_parallel(lambda example: load_example_pixels(example, size, resize_mode), examples)
    )
