"""Checks the fused kernels, takes steps of `m2c`, runs the benchmark, and prints their tables.

It fails if a kernel is wrong or a part does not run. A goal that is missed is only reported.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
TOLERANCE = 0.03  # bfloat16's rounding gives about 0.01, and a wrong mask about 1
GOALS = [  # on an H100: (workload, metric, goal)
    ("train_step, batch 512", "share_of_peak", 0.42),
    ("train_step, batch 512", "ratio", 1.25),
    ("pnag, batch 1", "milliseconds", 30),
    ("pnag, batch 1", "ratio", 1.1),
    ("balanced, batch 1", "ratio", 2),
    ("balanced, batch 64", "ratio", 2),
    ("vqgan_step, batch 16", "ratio", 1.1),
    ("decode, batch 1", "ratio", 1.1),
    ("decode, batch 64", "ratio", 1.1),
]

# Each stage's largest program from its first step. The last row of stage two's log spans one
# renewal of its negatives.
M2C = {"data.path": "builtin://emoji"}
M2C |= {"vqgan.adversarial_start": 0, "ufc_bert.fidelity_start": 0}
EACH_STAGE = {"steps": 32, "log_every": 16, "review_every": 0}
TINY = {"data.width": 16, "data.height": 16, "vqgan.perceptual_weight": 0, "vqgan.batch_size": 2}
TINY |= {"vqgan.network.widths": (32,), "vqgan.network.patch": 4, "vqgan.network.blocks": 1}
TINY |= {"vqgan.discriminator.layers": 1, "ufc_bert.batch_size": 2, "ufc_bert.network.layers": 1}
TINY |= {"ufc_bert.network.width": 32}
TINY_BENCHMARK_FLAGS = ["--tiny", "--turns=1", "--only", "pnag", "balanced", "autoregressive"]
TINY_BENCHMARK_FLAGS += ["decode", "vqgan_step", "train_step"]
STAGES = ("vqgan", "ufc_bert")


def run_python(*arguments: object) -> list[str]:
    """Returns the output lines of a subprocess, whose exit frees the GPU's memory."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    )
    if result.returncode:
        sys.exit(result.returncode)
    return result.stdout.splitlines()


def print_table(*rows: tuple) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def check_kernels(tiny: bool) -> None:
    """The kernels have the same size with `tiny`."""
    errors = json.loads(run_python(HERE / "fused_kernels.py")[-1])
    print_table(("Kernel", "Worst relative error"), *((k, f"{v:.4f}") for k, v in errors.items()))
    if wrong := [name for name, error in errors.items() if not error < TOLERANCE]:
        sys.exit(f"These differ from plain arithmetic: {'; '.join(wrong)}")


def train_stages(tiny: bool) -> None:
    settings = M2C | {f"{x}.{k}": v for x in STAGES for k, v in EACH_STAGE.items()}
    flags = [f"--config.{k}={v}" for k, v in (settings | (TINY if tiny else {})).items()]
    with tempfile.TemporaryDirectory() as run:
        run_python("-m", "ufc_jax.main", "--config=m2c", f"--workdir={run}", *flags)
        logs = {x: Path(run, x, "metrics.jsonl").read_text().splitlines() for x in STAGES}
    last = {stage: json.loads(lines[-1]) for stage, lines in logs.items()}
    columns = {
        "Examples per second": "{examples_per_second:,.0f}",
        "Of peak FLOP/s": "{share_of_peak:.0%}",
        "Waiting for data": "{data_wait:.0%}",
        "Peak memory, GB": "{peak_memory_gb:.1f}",
    }
    rows = [(f"`{x}`", *(cell.format(**last[x]) for cell in columns.values())) for x in STAGES]
    print_table(("Stage of `m2c`", *columns), *rows)


def compare_with_goals(summary: dict[str, dict[str, float]]) -> list[tuple]:
    """Returns a table row for each of the GOALS that the benchmark's `summary` has measured."""
    rows = []
    for workload, metric, goal in GOALS:
        if workload in summary:
            value = summary[workload][metric]
            is_reached = value <= goal if metric == "milliseconds" else value >= goal
            rows.append((workload, metric, f"{value:.3g}", goal, is_reached))
    return rows


def run_benchmark(tiny: bool) -> None:
    if not importlib.util.find_spec("taming"):
        return print("The benchmark was not run: it needs the `peers` extra.\n")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    *table, summary = run_python(HERE / "against_pytorch.py", *TINY_BENCHMARK_FLAGS * tiny)
    print(*table, "", sep="\n")
    headings = "Workload", "Metric", "Here", "Goal on an H100", "Reached"
    print_table(headings, *compare_with_goals(json.loads(summary)))


def main() -> None:
    parts = {"kernels": check_kernels, "training": train_stages, "benchmark": run_benchmark}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="at a size for a CPU")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args, start = parser.parse_args(), time.perf_counter()
    if not args.tiny and run_python("-c", "import jax; print(jax.default_backend())") != ["gpu"]:
        sys.exit("JAX finds no GPU. With --tiny, this runs on a CPU.")
    for name in args.only:
        parts[name](args.tiny)
    print(f"This took {(time.perf_counter() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
