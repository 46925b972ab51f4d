"""Measures how data loading scales, as JSON lines. Needs Linux, 12 GB of disk and 15 minutes.

python benchmarks/data.py [EXAMPLES]    # a million by default
"""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec
import numpy as np
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

from ufc_jax.data.batches import load_pixels, map_with_prefetch
from ufc_jax.data.dataset import Example
from ufc_jax.data.indexing import ensure_index, open_index
from ufc_jax.data.jobs import HostGroup
from ufc_jax.data.listing import ExampleListing, ReaderOptions
from ufc_jax.data.reading import read_dataset
from ufc_jax.data.sources import PathSource

CACHE_EXAMPLE_COUNT, SHARD_SIZE, BUCKET_EXAMPLE_COUNT = 10_000_000, 10_000, 20_000
LATENCY_SECONDS = 0.03  # of each request to the bucket


def make_jpeg(size: tuple[int, int], seed: int = 0) -> bytes:
    noise = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def iterate_shards(count: int) -> Iterator[tuple[str, dict[str, bytes]]]:
    """The images are small, so that disk reads and decoding do not dominate the time."""
    images = [make_jpeg((32, 32), seed) for seed in range(1000)]
    for first in range(0, count, SHARD_SIZE):
        numbers = range(first, min(first + SHARD_SIZE, count))
        pairs = (
            {f"{i:09}.jpg": images[i % 1000], f"{i:09}.txt": b"image number %d" % i}
            for i in numbers
        )
        yield f"{first // SHARD_SIZE:05}", {name: x for pair in pairs for name, x in pair.items()}


def make_tar(members: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def write_dataset(directory: Path, count: int, packed: bool) -> None:
    directory.mkdir()
    for name, members in iterate_shards(count):
        if packed:
            (directory / f"{name}.tar").write_bytes(make_tar(members))
        else:
            (directory / name).mkdir()
            for member, content in members.items():
                (directory / name / member).write_bytes(content)


def _get_anonymous_bytes(pid: int) -> int:
    """Sums the resident memory of process `pid` and its children, without mapped files."""
    try:
        kilobytes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = " ".join(x.read_text() for x in Path(f"/proc/{pid}/task").glob("*/children"))
    except OSError:  # the process has exited
        return 0
    return 1024 * sum(map(int, kilobytes)) + sum(
        _get_anonymous_bytes(int(x)) for x in children.split()
    )


def measure_subprocess(*arguments: object) -> tuple[float, float]:
    """Runs this script with `arguments`. Returns its wall time and its peak memory in GB."""
    start_time, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, __file__, *map(str, arguments)]) as process:
        while process.poll() is None:
            peak = max(peak, _get_anonymous_bytes(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start_time, peak / 1e9


def load_first_images(data: str, index_directory: str) -> None:
    """Indexes the data set and loads one batch, as stage one does before its first step."""
    dataset, _ = open_index(
        ensure_index(
            source := PathSource(data), ReaderOptions(), Path(index_directory), HostGroup()
        ),
        source,
    )
    train = dataset.get_split("train")
    load_pixels(train.take(np.random.default_rng(0).permutation(len(train))[:64]), (32, 32), "crop")


def load_first_tokens(directory: str) -> None:
    """Opens the token cache and loads one batch, as stage two does before its first step."""
    from ufc_jax.data.token_cache import TokenCache

    cache = TokenCache(Path(directory), text_length=50)
    cache.count_truncated_captions()
    cache.make_batch_function(seed=0, batch_size=512)(0, np.arange(512))


def benchmark_indexing(temporary_directory: Path, count: int, packed: bool) -> dict[str, float]:
    times = []
    for size in (count // 10, count):
        write_dataset(data := temporary_directory / "data", size, packed)
        os.sync()
        times.append(measure_subprocess("start", data, temporary_directory / "run"))
        restart_seconds, _ = measure_subprocess("start", data, temporary_directory / "run")
        for directory in (data, temporary_directory / "run"):
            shutil.rmtree(directory)
    (small_seconds, _), (seconds, peak) = times
    return {
        "seconds": seconds,
        "gb": peak,
        "ratio_to_a_tenth": seconds / small_seconds,
        "restart_seconds": restart_seconds,
    }


def compare_with_tarfile(temporary_directory: Path) -> float:
    """Returns `tarfile`'s time over ours to list shards and read captions, best of three."""
    write_dataset(temporary_directory / "one", 5 * SHARD_SIZE, packed=True)
    source, names = (
        PathSource(str(temporary_directory / "one")),
        sorted(x.name for x in temporary_directory.glob("one/*")),
    )

    def read_with_tarfile() -> None:
        for name in names:
            with tarfile.open(temporary_directory / "one" / name) as archive:
                [archive.extractfile(x).read().decode() for x in archive if x.name.endswith(".txt")]

    def read_with_source() -> None:
        for name in names:
            source.run_task((".tar", [name, None]), ExampleListing(ReaderOptions()))

    readers = read_with_tarfile, read_with_source
    turns = [[timeit.timeit(read, number=1) for read in readers] for _ in range(3)]
    peer_seconds, seconds = np.min(turns, axis=0)
    return peer_seconds / seconds


class SlowFileSystem(MemoryFileSystem):
    """A fake bucket with latency for each page of 1,000 names, file, or 5 MB of a stream."""

    protocol, cachable, store, pseudo_dirs = "slow", False, {}, [""]

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(path.replace("slow://", "/"))

    def ls(self, *args: object, **options: object) -> list:
        entries = super().ls(*args, **options)
        time.sleep(LATENCY_SECONDS * (1 + len(entries) // 1000))
        return entries

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        time.sleep(LATENCY_SECONDS)
        return bytes(self.store[self._strip_protocol(path)].getbuffer()[start:end])

    def open(
        self, path: str, mode: str = "rb", **options: object
    ) -> fsspec.spec.AbstractBufferedFile:
        if mode != "rb":
            return super().open(path, mode, **options)
        size = self.store[self._strip_protocol(path)].size
        return fsspec.spec.AbstractBufferedFile(self, path, size=size)


def benchmark_bucket(packed: bool) -> dict[str, float]:
    """Returns images per second, for indexing and for training batches."""
    fsspec.register_implementation("slow", SlowFileSystem, clobber=True)
    SlowFileSystem.store.clear()
    for name, members in iterate_shards(BUCKET_EXAMPLE_COUNT):
        files = (
            {f"{name}.tar": make_tar(members)}
            if packed
            else {f"{name}/{k}": v for k, v in members.items()}
        )
        SlowFileSystem().pipe({f"slow://data/{name}": content for name, content in files.items()})
    start_time = time.perf_counter()
    dataset = read_dataset("slow://data")
    indexed = len(dataset) / (time.perf_counter() - start_time)
    order = np.random.default_rng(0).permutation(len(dataset))[: 64 * 100].reshape(-1, 64)
    batches = map_with_prefetch(
        lambda rows: load_pixels(dataset.take(rows), (32, 32), "crop"), [*order], depth=8
    )
    return {
        "indexed": indexed,
        "trained_on": order.size / timeit.timeit(lambda: [*batches], number=1),
    }


def benchmark_token_cache(directory: Path) -> dict[str, float]:
    from ufc_jax.data.token_cache import SHARD_SIZE, EncodedExamples, write_cache

    rng = np.random.default_rng(0)
    codes = rng.integers(1024, size=(SHARD_SIZE, 16, 16), dtype=np.uint16)
    captions = rng.integers(32_000, size=(SHARD_SIZE, 1, 16)).tolist()
    write_cache(
        directory,
        CACHE_EXAMPLE_COUNT,
        lambda r: EncodedExamples(codes[: r.stop - r.start], captions[: r.stop - r.start]),
    )
    for path in directory.iterdir():  # out of the page cache, as on a host that has just started
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return dict(zip(("seconds", "gb"), measure_subprocess("first_batch", directory), strict=True))


def measure_images_per_second() -> float:
    """Loads 384x512 JPEGs at 256x256, as stage one does."""
    batch = [Example("image", (), make_jpeg((384, 512)).__bytes__)] * 64
    batches = map_with_prefetch(lambda x: load_pixels(x, (256, 256), "pad"), [batch] * 30, depth=8)
    return 64 * 30 / timeit.timeit(lambda: [*batches], number=1)


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        temporary_directory = Path(name)
        benchmarks: dict[str, Callable[[], object]] = {
            "listing_against_tarfile": lambda: compare_with_tarfile(temporary_directory),
            "bucket_shards": lambda: benchmark_bucket(packed=True),
            "bucket_files": lambda: benchmark_bucket(packed=False),
            "images_per_second": measure_images_per_second,
            "token_cache": lambda: benchmark_token_cache(temporary_directory / "cache"),
            "shards": lambda: benchmark_indexing(temporary_directory, count, packed=True),
            "files": lambda: benchmark_indexing(temporary_directory, count, packed=False),
        }
        for name, benchmark in benchmarks.items():
            results = json.loads(json.dumps(benchmark()), parse_float=lambda x: round(float(x), 2))
            print(json.dumps({name: results}), flush=True)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or ["1000000"]
    if command.isdigit():
        main(int(command))
    else:
        {"start": load_first_images, "first_batch": load_first_tokens}[command](*arguments)
