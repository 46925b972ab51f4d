"""Times each command and each Python call, cold and warm, on a small input and on ten times that.

Cold is a new process with empty caches. Warm is, for a command, another process with those caches
filled; and for a call, the same call again. The model is the quickstart's, barely trained.
"""

import argparse
import contextlib
import importlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from stopwatch import Stopwatch, Timing

STEPS = "--config.vqgan.steps={size} --config.ufc_bert.steps={size}"
TRAIN = f"--config=quickstart --config.data.path=images480 {STEPS}"
SENTENCE = "two men are riding brown horses. "

# name: (the small input's size, or None if it has only one; the arguments or the call)
COMMANDS = {
    "help": (None, "generate --help"),
    "train": (10, f"{TRAIN} --workdir={{output}}"),
    "plan": (1, "plan --config=quickstart --config.ufc_bert.network.layers={size}"),
    "inspect": (48, "inspect --data=images{size} --out={output}.png"),
    "generate": (4, "generate --model=run --out={output} --text='red apple' --num={size}"),
    "evaluate": (2, "evaluate --model=run --split=train --seeds=1 --limit={size} --out={output}"),
    "score": (8, "score images{size} mirrored{size}"),
    "parse": (1, "parse '{text}'"),
    "export": (None, "export --model=run --out={output}"),
    "serve": (None, "serve --model=run --out={output} --port=0"),
}
CALLS = {
    "load": (None, lambda ufc, size, output: ufc.load("run")),
    "generate": (4, lambda model, size, output: model.generate("red apple", num=size)),
    "trace": (None, lambda model, size, output: model.trace("red apple", sampler="pnag")),
    "encode": (48, lambda model, size, output: model.vqgan.encode(_make_images(size))),
    "decode": (
        48,
        lambda model, size, output: model.vqgan.decode(_make_images(size)[:, :6, :6, 0]),
    ),
    "read_dataset": (48, lambda ufc, size, output: ufc.read_dataset(f"images{size}")),
    "evaluate": (
        2,
        lambda ufc, size, output: ufc.evaluate("run", split="train", seeds=1, limit=size),
    ),
    "score": (8, lambda ufc, size, output: ufc.score(f"images{size}", f"mirrored{size}")),
    "parse_scene": (1, lambda ufc, size, output: ufc.parse_scene(size * SENTENCE)),
    "export": (None, lambda ufc, size, output: ufc.export("run", output)),
}
MODEL_METHODS = ("generate", "trace", "encode", "decode")


def _make_images(size: int) -> object:
    return importlib.import_module("numpy").full((size, 48, 48, 3), 7, "uint8")


def _make_output_path() -> str:
    return f"{tempfile.mkdtemp(dir='.')}/out"


def _run_command(name: str, size: int) -> None:
    from ufc_jax.main import main

    if name == "serve":  # until the page is ready
        from ufc_jax.caches import keep_compiled_programs

        keep_compiled_programs()
        from ufc_jax.studio.server import run_server

        with run_server("run", Path(_make_output_path()), "127.0.0.1", 0):
            return
    arguments = shlex.split(
        COMMANDS[name][1].format(size=size, output=_make_output_path(), text=size * SENTENCE)
    )
    status = 0
    with contextlib.suppress(SystemExit):  # which argparse raises after --help
        status = main(arguments)
    if status:
        sys.exit(status)


def measure_interface(kind: str, name: str, size: int) -> list[Timing]:
    """Times a command once, or a Python call twice, in this process."""
    stopwatch = Stopwatch()
    if kind == "command":
        return [stopwatch.measure_job(partial(_run_command, name, size))]
    import ufc_jax

    target = ufc_jax.load("run") if name in MODEL_METHODS else ufc_jax
    return [
        stopwatch.measure_job(partial(CALLS[name][1], target, size, _make_output_path()))
        for _ in range(2)
    ]


def _run_python(*arguments: object, cache: str) -> str:
    home = os.environ.get("HF_HOME", Path("~/.cache/huggingface").expanduser())
    environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": str(home)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def _prepare_inputs() -> None:
    from PIL import ImageOps

    import ufc_jax
    from ufc_jax.nets.weights import locate_file
    from ufc_jax.settings.common import DINOV2, INCEPTION, SIGLIP, VGG

    for source in (INCEPTION, VGG, DINOV2, SIGLIP):  # so that no download is timed
        locate_file(source, "model.safetensors")
    for i, example in enumerate(ufc_jax.read_dataset("builtin://emoji")):
        for size in (x for x in (8, 80, 48, 480) if i < x):
            images = {"images": example.image, "mirrored": ImageOps.mirror(example.image)}
            for name, image in images.items():
                Path(f"{name}{size}").mkdir(exist_ok=True)
                image.save(f"{name}{size}/{i}.png")
            Path(f"images{size}/{i}.txt").write_text("\n".join(example.captions), "utf-8")
    quiet = [f"--config.{stage}.review_every=0" for stage in ("vqgan", "ufc_bert")]
    flags = *TRAIN.format(size=10).split(), *quiet, "--workdir=run"
    _run_python("-m", "ufc_jax.main", *flags, cache=tempfile.mkdtemp(dir="."))


def _format_cells(cold: list[float], warm: list[float]) -> str:
    return " | ".join(f"{seconds:.1f}" for seconds in (sum(cold), *cold[:2], sum(warm)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMMANDS | CALLS, default=COMMANDS | CALLS)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args, script = parser.parse_args(), Path(__file__).absolute()
    if args.measure:
        return print(json.dumps(measure_interface(*args.measure[:2], int(args.measure[2]))))

    print("| Interface | Size | Cold, s | Of which imports | Of which compilation | Warm, s |")
    print(f"{'|---' * 6}|")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        _prepare_inputs()
        cases = [("command", *x) for x in COMMANDS.items()] + [("call", *x) for x in CALLS.items()]
        for kind, name, (small, _) in (case for case in cases if case[1] in args.only):
            for size in (small, 10 * small) if small else (1,):
                run = partial(_run_python, script, "--measure", kind, name, size)
                cache, timings = tempfile.mkdtemp(dir=temporary_directory), []
                while len(timings) < 2:
                    timings += json.loads(run(cache=cache).splitlines()[-1])
                title = COMMANDS[name][1] if name == "help" else name
                label = f"`{title}`" if kind == "command" else f"`{name}()`"
                print(f"| {label} | {size} | {_format_cells(*timings)} |", flush=True)


if __name__ == "__main__":
    main()
