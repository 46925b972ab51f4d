"""The fingerprint of a dataset's content, and recovery of the splits that a run was trained on."""

import binascii
import hashlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ufc_jax.data.batches import map_in_parallel
from ufc_jax.data.dataset import Dataset, Example
from ufc_jax.data.example_checks import compute_digest
from ufc_jax.data.jobs import HostGroup
from ufc_jax.data.splits import SPLITS
from ufc_jax.filesystem import fetch_local_copy, open_atomic, path_exists
from ufc_jax.storage.files import compute_fingerprint
from ufc_jax.storage.migrations import find_legacy_surveys, read_survey_digests


def _hash_digests(digests: np.ndarray) -> str:
    hexadecimal = binascii.hexlify(digests.astype(">u8").tobytes())
    return compute_fingerprint(hashlib.sha256(hexadecimal).hexdigest())


def _hash_usable_examples(checks: np.ndarray) -> str:
    return _hash_digests(checks["digest"][checks["split"] >= 0])


def compute_content_fingerprint(checks: np.ndarray) -> str:
    """Returns a fingerprint of every usable example's name, split, captions and bytes."""
    fingerprint = _hash_usable_examples(checks)
    if not len(reassigned_rows := np.flatnonzero(checks["split"] != checks["own_split"])):
        return fingerprint
    return compute_fingerprint(fingerprint, hashlib.sha256(reassigned_rows.tobytes()).hexdigest())


def _match_splits(dataset: Dataset, stored_digests: set[int]) -> tuple[np.ndarray, np.ndarray]:
    """Finds the split under which each example has one of `stored_digests`.

    Returns the matching digests, and each row's split index, which is -1 if none matches.
    """

    def match_example(example: Example) -> tuple[int, int]:
        content = example.read()
        digests = (compute_digest(example, split, content) for split in SPLITS)
        matches = ((digest, i) for i, digest in enumerate(digests) if digest in stored_digests)
        return next(matches, (0, -1))

    matches = [
        match
        for start in range(0, len(dataset), 8192)  # in chunks, to bound memory
        for match in map_in_parallel(match_example, dataset[start : start + 8192])
    ]
    splits = np.full_like(dataset.splits, -1)
    splits[dataset.rows] = [split for _, split in matches]
    return np.array([digest for digest, split in matches if split >= 0], np.uint64), splits


def recover_stored_splits(
    dataset: Dataset,
    checks: np.ndarray,
    stored_fingerprints: Collection[str],
    index_directory: Path,
    hosts: HostGroup,
) -> tuple[str, np.ndarray] | None:
    """Finds a split assignment under which `dataset` has one of `stored_fingerprints`.

    A run may have started under other rules for assigning splits. Returns the fingerprint and each
    row's split index, or None if the data itself has changed.
    """
    if (fingerprint := _hash_usable_examples(checks)) in stored_fingerprints:
        return fingerprint, np.array(checks["own_split"])
    surveys = find_legacy_surveys(index_directory.parent, stored_fingerprints)
    if not (fingerprint := min(surveys, default="")):
        return None
    path = index_directory / f"splits-{fingerprint}.npy"

    def write_splits() -> None:
        if path_exists(path):
            return
        digests, splits = _match_splits(dataset, read_survey_digests(surveys[fingerprint]))
        if _hash_digests(digests) == fingerprint:
            with open_atomic(path) as file:
                np.save(file, splits)

    hosts.run_on_primary(write_splits)
    hosts.wait_for_files([path])
    return (fingerprint, np.load(fetch_local_copy(path))) if path_exists(path) else None
