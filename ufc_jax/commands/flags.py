"""Flags that several commands share."""

import argparse
import tempfile
from pathlib import Path

from ufc_jax.errors import UserError
from ufc_jax.filesystem import to_local_path


def add_model_flags(parser: argparse.ArgumentParser, action: str = "store") -> None:
    parser.add_argument(
        "--model", action=action, required=True, help="a run, an export or hf://org/name"
    )
    parser.add_argument(
        "--step", action=action, help="a checkpoint's step, or best (default: the latest)"
    )


def parse_local_path(text: str) -> Path:
    try:
        return to_local_path(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def check_writable(directory: Path) -> None:
    """Creates `directory`, so that a command fails before its work rather than after it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        cause = "it is a file" if directory.is_file() else error.strerror
        raise UserError(f"Cannot write to the directory {directory}: {cause}.") from error
