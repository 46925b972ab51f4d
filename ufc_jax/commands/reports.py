"""The flags and output files that `evaluate` and `score` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ufc_jax.commands.flags import parse_local_path
from ufc_jax.filesystem import open_atomic, write_atomic

if TYPE_CHECKING:
    from ufc_jax.metrics.report import Report


def add_report_flags(parser: argparse.ArgumentParser, default_output: str) -> None:
    parser.add_argument(
        "--inception", help="hf://org/name, a directory, or pytorch-fid's .pth file"
    )
    parser.add_argument("--vgg", help="hf://org/name, or a directory")
    for name in ("dinov2", "siglip"):
        parser.add_argument(f"--{name}", help="hf://org/name, a directory, or none")
    parser.add_argument(
        "--subset",
        type=int,
        help="the maximum image count for text and control metrics (default: 128)",
    )
    parser.add_argument(
        "--out",
        type=parse_local_path,
        help=f"a directory for the results (default: {default_output})",
    )


def collect_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns only the flags that are set, so that the Python API defines the defaults."""
    names += ("inception", "vgg", "dinov2", "siglip", "subset")
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def publish_report(report: Report, output_directory: Path | None) -> None:
    print(report.markdown())
    if output_directory:
        write_atomic(output_directory / "results.json", report.json().encode())
        write_atomic(
            output_directory / "results.md", report.markdown().encode(errors="backslashreplace")
        )
        for name, image_grid in report.sheets.items():
            with open_atomic(output_directory / f"{name}.png") as file:
                image_grid.save(file, "PNG")
        print(f"Saved in {output_directory}")
