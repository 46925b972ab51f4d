"""Fingerprints, versioned JSON records, and shard files that hosts write cooperatively."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ufc_jax.console import make_progress_bar
from ufc_jax.errors import UserError
from ufc_jax.filesystem import list_directory, path_exists, write_atomic
from ufc_jax.parallel.collectives import (
    is_primary_host,
    run_on_all_hosts,
    run_on_primary_host,
    wait_for_files,
    wait_until_consistent,
)
from ufc_jax.storage.migrations import FORMAT_VERSION

Record = dict[str, Any]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(*parts: object) -> str:
    """Returns a 64-bit hexadecimal hash of JSON-serializable `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def compute_weights_fingerprint(weights: PyTree, salt: bytes = b"") -> str:
    digest = hashlib.sha256(salt)
    for array in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def serialize_record(record: Record) -> bytes:
    return json.dumps({"format": FORMAT_VERSION} | record, indent=1).encode()


def write_record(path: Path, record: Record) -> None:
    """Writes `record` on the primary host. Every host must call this, and can then read it."""
    run_on_primary_host(lambda: write_atomic(path, serialize_record(record)))
    wait_until_consistent(path.parent, lambda: path_exists(path) and path.read_bytes())


def _convert_lists_to_tuples(record: Record) -> Record:
    return {key: tuple(value) if type(value) is list else value for key, value in record.items()}


def read_record(path: Path) -> Record:
    """Reads a record, and rejects a newer format. Lists become tuples, as in a config."""
    try:
        record = json.loads(path.read_bytes(), object_hook=_convert_lists_to_tuples)
        version = record.pop("format")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format {version}, and this ufc_jax reads 1 to {FORMAT_VERSION}."
        )
    return record


def build_shards(paths: list[Path], build_shard: Callable[[int], bytes], label: str) -> None:
    """Writes `build_shard(i)` to each missing `paths[i]`, with the shards divided among hosts."""

    def build_host_shards() -> None:
        existing_names = {*list_directory(paths[0].parent)}
        host_indices = range(jax.process_index(), len(paths), jax.process_count())
        missing = [index for index in host_indices if paths[index].name not in existing_names]
        for index in make_progress_bar(
            missing, label, is_primary_host(), unit="shard", leave=False
        ):
            write_atomic(paths[index], build_shard(index))

    if paths:
        run_on_all_hosts(build_host_shards)
        wait_for_files(paths)
