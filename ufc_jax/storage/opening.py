"""Opens a run from a workdir, an export, or `hf://org/name`."""

import os

from ml_collections import ConfigDict

from ufc_jax.errors import UserError
from ufc_jax.filesystem import PathLike, path_exists, to_path
from ufc_jax.storage.exports import EXPORT_CONFIG_FILE, EXPORT_WEIGHTS_FILE, Export
from ufc_jax.storage.runs import RUN_RECORD_FILE, Run


def is_workdir(path: PathLike) -> bool:
    return path_exists(to_path(path) / RUN_RECORD_FILE)


def open_run(path: PathLike, defaults: ConfigDict | None = None) -> Run:
    """Opens the run at `path`. Its stored settings are applied on top of `defaults`."""
    if is_workdir(directory := to_path(path)):
        return Run(path, defaults)
    export_files = (directory / name for name in (EXPORT_CONFIG_FILE, EXPORT_WEIGHTS_FILE))
    if os.fspath(path).startswith("hf://") or any(map(path_exists, export_files)):
        return Export(path, defaults)
    cause = f"is a directory or file without {RUN_RECORD_FILE} or {EXPORT_CONFIG_FILE}"
    raise UserError(
        f"{path} holds no run: it {cause if path_exists(directory) else 'does not exist'}."
    )
