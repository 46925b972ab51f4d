"""The export format: a model's weights, config and text model in one flat directory."""

import contextlib
import os
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ufc_jax.errors import UserError
from ufc_jax.filesystem import PathLike, path_exists, resolve_path, to_path, write_atomic
from ufc_jax.nets.weights import locate_file, read_weights
from ufc_jax.storage.files import (
    Record,
    compute_file_digest,
    compute_fingerprint,
    read_record,
    serialize_record,
)
from ufc_jax.storage.migrations import migrate_stage_record
from ufc_jax.storage.runs import TRAINING_HASHES_FILE, Run

EXPORT_CONFIG_FILE, EXPORT_WEIGHTS_FILE = "config.json", "model.safetensors"


def _compute_record_checksum(record: Record) -> str:
    """Excludes the sampler and the example prompts, which users may edit."""
    config = {key: value for key, value in record["config"].items() if key != "sampler"}
    return compute_fingerprint(config, record["stages"], record["files"])


class Export(Run):
    """A `Run` that reads an export, from a directory or from `hf://org/name`."""

    def __init__(self, path: PathLike, defaults: ConfigDict | None = None) -> None:
        self.path, self.directory = os.fspath(path), to_path(path)
        record = read_record(record_path := locate_file(self.path, EXPORT_CONFIG_FILE))
        with contextlib.suppress(KeyError, AttributeError):
            if _compute_record_checksum(record) == record["checksum"]:
                self._load_run_record(record_path, record, defaults)
                return
        raise UserError(f"{record_path} is damaged. Only its sampler and examples may be edited.")

    def _read_stage_record(self, stage: str) -> Record | None:
        record = self.run_record["stages"].get(stage)
        return record and migrate_stage_record(record)

    def list_steps(self, stage: str) -> list[int]:
        return [self.get_record(stage)["step"]]

    def params(self, stage: str) -> PyTree:
        self.get_record(stage)  # raises if the export lacks the stage
        return self._weights[stage]

    def get_file_path(self, stage: str, name: str) -> Path:
        if (
            compute_file_digest(path := locate_file(self.path, name))
            != self.run_record["files"][name]
        ):
            raise UserError(f"{self.path}/{name} is damaged, or belongs to another model.")
        return path

    @cached_property
    def _weights(self) -> PyTree:
        return unflatten_dict(read_weights(self.get_file_path("", EXPORT_WEIGHTS_FILE)), sep="/")


def check_directory_empty(directory: Path) -> None:
    if path_exists(directory) and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not an empty directory. Nothing was changed.")


def write_export(
    output_directory: Path,
    record: Record,
    weights: dict[str, PyTree],
    files: dict[str, bytes],
    model_card: str,
    training_hashes: np.ndarray | None,
) -> None:
    """Writes an export to a temporary directory, and renames that to `output_directory`."""
    arrays = {
        name: np.asarray(array, order="C") for name, array in flatten_dict(weights, sep="/").items()
    }
    files = files | {EXPORT_WEIGHTS_FILE: safetensors.numpy.save(arrays)}
    (destination := resolve_path(output_directory)).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=destination.parent, prefix=f".{destination.name}."
    ) as root:
        staging = Path(root, destination.name)
        for name, content in files.items():
            write_atomic(staging / name, content)
        record["files"] = {name: compute_file_digest(staging / name) for name in sorted(files)}
        content = serialize_record(record | {"checksum": _compute_record_checksum(record)})
        write_atomic(staging / EXPORT_CONFIG_FILE, content)
        write_atomic(staging / "README.md", model_card.encode())
        if training_hashes is not None:  # has no checksum, so that users may delete it
            np.save(staging / TRAINING_HASHES_FILE, training_hashes)
        staging.replace(destination)
