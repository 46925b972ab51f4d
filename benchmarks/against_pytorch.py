"""Times ufc_jax and compiled PyTorch alternately, at the paper's size. Needs the `peers` extra.

The last line of the output is one JSON object with each workload's results.
"""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from workloads import Job, Size

from ufc_jax.host import detect_accelerator
from ufc_jax.memory import keep_freed_memory

JAX_SIDE, PEER_SIDE = "jax_side", "pytorch_side"
TINY = Size(batch_size=1, layers=1, width=128, vqgan_widths=(32, 32), vqgan_blocks=1)
# The batch sizes of each workload: on a CPU, and on a GPU.
BATCH_SIZES = {
    "pnag": ([1], [1]),
    "guided": ([1], [1, 64]),
    "balanced": ([1], [1, 64]),
    "fast": ([1], [1]),
    "autoregressive": ([1], [1, 64]),
    "decode": ([1], [1, 64]),
    "vqgan_step": ([1], [16]),
    "train_step": ([2], [512]),
}
PEER_WORKLOADS = {"balanced": "guided"}  # the default sampler matches its quality
COLUMNS = "Workload", "Batch", "JAX, ms", "Peer, ms", "Ratio", "Of peak", "JAX, GB", "Peer, GB"


class Entry(NamedTuple):
    side: str
    workload: str
    size: Size


class Result(NamedTuple):
    seconds: float
    peak_fraction: float | None
    gigabytes: float
    versions: str


_job: Job  # of this process


def _prepare_job(entry: Entry) -> None:
    global _job
    keep_freed_memory()  # both sides gain from it
    _job = importlib.import_module(entry.side).JOB_FACTORIES[entry.workload](entry.size)
    _job()


def _time_job(side: str, min_seconds: float) -> Result:
    durations: list[float] = []
    while not durations or sum(durations) < min_seconds:
        start = time.perf_counter()
        output = _job()
        durations.append(time.perf_counter() - start)
    module, seconds = importlib.import_module(side), statistics.median(durations)
    peak_fraction = output / seconds if isinstance(output, float) else None
    return Result(
        seconds, peak_fraction, module.get_peak_memory() / 1e9, module.describe_versions()
    )


def time_entries(entries: list[Entry], turn_count: int, min_seconds: float) -> dict[Entry, Result]:
    """Compiles all `entries` at once, each in its own process. Returns each one's median turn."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {entry: stack.enter_context(ProcessPoolExecutor(1, spawn)) for entry in entries}
        for future in [pool.submit(_prepare_job, entry) for entry, pool in pools.items()]:
            future.result()
        turns = [
            {x: pool.submit(_time_job, x.side, min_seconds).result() for x, pool in pools.items()}
            for _ in range(turn_count)
        ]
    return {entry: statistics.median_low(turn[entry] for turn in turns) for entry in entries}


def group_entries(pairs: list[tuple[Entry, Entry]], on_gpu: bool) -> list[list[Entry]]:
    """Returns the groups of entries that fit in memory together."""
    shared = [[*pair] for pair in pairs if not pair[0].workload.endswith("_step")]
    alone = [[entry] for pair in pairs if pair[0].workload.endswith("_step") for entry in pair]
    merged = [*dict.fromkeys(entry for pair in shared for entry in pair)]
    return [*([merged] if on_gpu else shared), *alone]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="timings of each side")
    parser.add_argument("--batch-size", type=int, help="(default: by workload and device)")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--only", nargs="+", choices=BATCH_SIZES, default=BATCH_SIZES)
    args, on_gpu = parser.parse_args(), detect_accelerator() == "GPU"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes use one GPU
    if args.tiny:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"

    pairs = []
    for name in args.only:
        for batch_size in [args.batch_size] if args.batch_size else BATCH_SIZES[name][on_gpu]:
            size = dataclasses.replace(TINY if args.tiny else Size(1), batch_size=batch_size)
            peer_entry = Entry(PEER_SIDE, PEER_WORKLOADS.get(name, name), size)
            pairs.append((Entry(JAX_SIDE, name, size), peer_entry))
    results: dict[Entry, Result] = {}
    for group in group_entries(pairs, on_gpu):
        results |= time_entries(group, args.turns, min_seconds=0.25 * on_gpu)

    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    summary = {}
    for entry, peer_entry in pairs:
        result, peer, batch_size = results[entry], results[peer_entry], entry.size.batch_size
        ratio, peak_fraction = peer.seconds / result.seconds, result.peak_fraction
        row = {
            "milliseconds": 1000 * result.seconds,
            "ratio": ratio,
            "share_of_peak": peak_fraction,
        }
        summary[f"{entry.workload}, batch {batch_size}"] = row
        times = (f"{1000 * x.seconds:,.1f}" for x in (result, peer))
        memory = (f"{x.gigabytes:.1f}" for x in (result, peer))
        cells = *times, f"{ratio:.2f}", f"{peak_fraction:.1%}" if peak_fraction else "", *memory
        print_row(f"`{entry.workload}`", batch_size, *cells)
    print(f"\n{result.versions}; {peer.versions}; {os.process_cpu_count()} cores")
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
