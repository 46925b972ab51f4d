"""Decodes and hashes every example once, and keeps duplicate images within one split."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ufc_jax.data.batches import decode_slots, map_in_parallel
from ufc_jax.data.dataset import Dataset, Example
from ufc_jax.data.guide_encoding import GuideStatistics, measure_guide, merge_statistics
from ufc_jax.data.images import Size, open_image
from ufc_jax.data.layouts.columns import GUIDE_FEATURE
from ufc_jax.data.splits import SPLITS, is_held_out
from ufc_jax.errors import UserError

# The field names are stored in checks.npy.
CHECK_DTYPE = np.dtype(
    [
        ("digest", ">u8"),  # hash of the name, `own_split`, captions, image file and features
        ("picture", "u8"),  # hash of the decoded pixels
        ("own_split", "i1"),  # the split before duplicates are grouped
        ("split", "i1"),  # -1 if the example is excluded
    ]
)
TRAIN, VALIDATION, TEST = range(len(SPLITS))
MIN_DECODED_SIZE = 32  # A JPEG may be decoded at a reduced size, down to this many pixels a side.
MAX_ASPECT_ERROR = 0.07  # between a guide and its image, because tools round the side lengths
MAX_REPORTED_LEAKS = 1000
LEAK_MARKER = "are also in the"  # identifies a note about training images in a held-out split


class _CheckResult(NamedTuple):
    row: tuple[int, int, int, int]  # the fields of CHECK_DTYPE
    error: str = ""
    note: str = ""
    guide_statistics: GuideStatistics | None = None


def compute_digest(example: Example, split: str, content: bytes) -> int:
    state = hashlib.sha256(json.dumps([example.name, split, example.captions]).encode())
    state.update(content)
    return int.from_bytes(state.digest()[:8])


def _check_features(example: Example, image_size: Size) -> tuple[bytes, GuideStatistics | None]:
    """Decodes the image features. Returns the bytes to hash, and the guide's statistics."""
    parts, statistics = [], None
    for name, value in sorted(example.features.items()):
        if not isinstance(value, Example):
            parts.append(json.dumps([name, value]).encode())
            continue
        content = value.read()
        with decode_slots:
            width, height = open_image(content, value.name, MIN_DECODED_SIZE).size
            if name != GUIDE_FEATURE:  # Stored fingerprints cover the guide's content alone.
                parts.append(name.encode())
            elif abs(np.log(width * image_size[1] / (height * image_size[0]))) > MAX_ASPECT_ERROR:
                raise UserError(f"{value.name} has a different aspect ratio from its image.")
            else:
                statistics = measure_guide(content)
        parts.append(content)
    return b"".join(parts), statistics


def _check_example(held_out_fraction: float, example: Example) -> _CheckResult:
    try:
        content = example.read()
        with decode_slots:  # A truncated file has a valid header, so decode all of it.
            image = open_image(content, example.name, MIN_DECODED_SIZE)
        feature_bytes, statistics = _check_features(example, image.size)
    except UserError as error:
        return _CheckResult((0, 0, -1, -1), str(error))
    is_validation = example.split == "train" and is_held_out(example.name, held_out_fraction)
    split = VALIDATION if is_validation else SPLITS.index(example.split)
    pixel_hash = hashlib.sha256(image.tobytes() + bytes(image.width % 251)).digest()[:8]
    digest = compute_digest(example, SPLITS[split], content + feature_bytes)
    note = f"{example.name} {image.info['note']}" if image.info else ""
    return _CheckResult((digest, int.from_bytes(pixel_hash), split, split), "", note, statistics)


def check_examples(
    examples: Sequence[Example], held_out_fraction: float, is_local: bool
) -> tuple[np.ndarray, list[str], list[str], GuideStatistics]:
    """Returns a CHECK_DTYPE row per example, the errors, the notes and the guides' statistics."""
    results = map_in_parallel(partial(_check_example, held_out_fraction), examples, is_local)
    return (
        np.array([result.row for result in results], CHECK_DTYPE),
        [result.error for result in results if result.error],
        [result.note for result in results if result.note],
        merge_statistics(filter(None, (result.guide_statistics for result in results))),
    )


def resolve_duplicates(checks: np.ndarray, declared: Dataset, is_legacy: bool) -> list[str]:
    """Updates `checks["split"]` so that no training image is also in the validation split.

    Among examples that the data declares as training data, each duplicate follows the first copy.
    Duplicates in a declared validation split are excluded, unless `is_legacy`. Those in the test
    split stay, and `evaluate` excludes them. Returns notes on both kinds.
    """
    splits, hashes = checks["split"], checks["picture"]
    rows = np.flatnonzero((declared.splits == TRAIN) & (splits >= 0))
    _, first_copies, groups = np.unique(hashes[rows], return_index=True, return_inverse=True)
    splits[rows] = splits[rows[first_copies]][groups]
    notes, train_rows = [], np.flatnonzero(splits == TRAIN)
    for split in (TEST, VALIDATION):
        held_out_rows = np.flatnonzero(splits == split)
        held_out_rows = held_out_rows[np.argsort(hashes[held_out_rows], kind="stable")]
        held_out_hashes = hashes[held_out_rows]
        if not len(leaks := train_rows[np.isin(hashes[train_rows], held_out_hashes)]):
            continue
        reported = leaks[:MAX_REPORTED_LEAKS]
        copies = held_out_rows[np.searchsorted(held_out_hashes, hashes[reported])]
        pairs = zip(declared.read_rows(reported), declared.read_rows(copies), strict=True)
        first, *others = (f"{example.name} = {copy.name}" for example, copy in pairs)
        outcome = ""
        if split == VALIDATION and not is_legacy:
            splits[held_out_rows[np.isin(held_out_hashes, hashes[leaks])]] = -1
            outcome = ", and are removed from it"
        summary = f"{len(leaks):,} training images {LEAK_MARKER} {SPLITS[split]} split{outcome}"
        notes += [f"{summary}: {first}", *(f"Also in both: {pair}" for pair in others)]
    return notes
