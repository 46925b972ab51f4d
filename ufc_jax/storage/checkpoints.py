"""Lists, verifies and reads a stage's Orbax checkpoints. saving.py writes and deletes them."""

import contextlib
import json
import logging
import math
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, Int, PyTree

from ufc_jax.errors import UserError, find_root_cause, shorten_error
from ufc_jax.filesystem import copy_bucket_directory, is_bucket_path, list_directory, path_exists
from ufc_jax.storage.checksums import compute_checksum
from ufc_jax.storage.migrations import (
    align_none_entries,
    from_checkpoint_items,
    to_checkpoint_items,
)

log = logging.getLogger(__name__)

CHECKPOINTS_DIRECTORY = "checkpoints"
METADATA_ITEM = "notes"  # JSON with the checksums and the validation score
COMMIT_MARKER = "commit_success.txt"  # Orbax writes it last

# TensorStore's statuses for a missing file, or for bytes that it has read but cannot parse.
CORRUPTION_STATUSES = (
    *("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "NOT_FOUND", "OUT_OF_RANGE"),
)


class CorruptCheckpointError(UserError):
    """A checkpoint's checksum or format is wrong. It is never raised for an I/O error."""


class TrainState(NamedTuple):
    """Everything that a stage needs to resume exactly.

    Attributes:
        step: The number of completed steps.
        params: The weights that the optimizer updates.
        opt_state: The optimizer's state.
        aux: A dict of any other state, such as a discriminator's.
        ema: The exponential moving average of `params`, if the stage's settings enable it.
    """

    step: Int[Array, ""]
    params: PyTree
    opt_state: PyTree
    aux: Any = None
    ema: PyTree = None

    @property
    def inference_params(self) -> PyTree:
        """The weights to generate with: `ema` if there is one, otherwise `params`."""
        return self.params if self.ema is None else self.ema


class CheckpointScore(NamedTuple):
    name: str
    value: float  # lower is better


class BestCheckpoint(NamedTuple):
    score: CheckpointScore
    step: int


def get_checkpoint_path(stage_directory: Path, step: int) -> Path:
    path = stage_directory / CHECKPOINTS_DIRECTORY / str(step)
    return path if is_bucket_path(path) else path.absolute()


def list_checkpoint_steps(stage_directory: Path) -> list[int]:
    """Returns the committed steps in ascending order.

    On a disk, Orbax commits by renaming the directory. In a bucket, it writes a marker file.
    """
    directory = stage_directory / CHECKPOINTS_DIRECTORY
    steps = sorted(map(int, filter(str.isdigit, list_directory(directory))))
    return [
        step
        for step in steps
        if not is_bucket_path(directory) or path_exists(directory / str(step) / COMMIT_MARKER)
    ]


def get_commit_status(stage_directory: Path) -> dict[int, bool]:
    """Returns whether this host sees each step's weights as committed, for hosts to compare."""
    return {
        step: path_exists(get_checkpoint_path(stage_directory, step) / "params" / COMMIT_MARKER)
        for step in list_checkpoint_steps(stage_directory)
    }


def find_latest_step(stage_directory: Path) -> int | None:
    return max(list_checkpoint_steps(stage_directory), default=None)


def find_best_checkpoint(stage_directory: Path) -> BestCheckpoint | None:
    """Returns the checkpoint with the lowest score, among those with the latest score's metric."""
    candidates = []
    for step in list_checkpoint_steps(stage_directory):
        # The checkpoint may be corrupt, or may have just been deleted.
        with contextlib.suppress(ValueError, TypeError, FileNotFoundError):
            fields = _read_checkpoint_metadata(get_checkpoint_path(stage_directory, step)).get(
                "score"
            )
            if fields and math.isfinite((score := CheckpointScore(*fields)).value):
                candidates.append(BestCheckpoint(score, step))
    comparable = (item for item in candidates if item.score.name == candidates[-1].score.name)
    return min(comparable, default=None)


def invalidate_checkpoint(stage_directory: Path, step: int, reason: str) -> Path:
    """Atomically removes `step` from the committed steps. Returns the path of its files."""
    if is_bucket_path(path := get_checkpoint_path(stage_directory, step)):
        (path / COMMIT_MARKER).unlink()
        return path
    return path.rename(_make_backup_path(path, reason))


def _make_backup_path(path: Path, reason: str) -> Path:
    return path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.{reason}")


def _quarantine_checkpoint(stage_directory: Path, step: int) -> None:
    """Invalidates `step`, and preserves its files under a name that no later save deletes."""
    if is_bucket_path(path := get_checkpoint_path(stage_directory, step)):  # it has no rename
        copy_bucket_directory(path, _make_backup_path(path, "damaged"))
    invalidate_checkpoint(stage_directory, step, "damaged")


def _is_corruption(error: BaseException) -> bool:
    error_types = json.JSONDecodeError | UnicodeDecodeError | KeyError | FileNotFoundError
    return isinstance(error, error_types) or str(error).startswith(CORRUPTION_STATUSES)


@contextlib.contextmanager
def _classify_errors(path: Path) -> Iterator[None]:
    """Raises `CorruptCheckpointError` for corruption, and a plain `UserError` for I/O errors."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = shorten_error(cause := find_root_cause(error))
        if _is_corruption(cause):
            raise CorruptCheckpointError(
                f"The checkpoint {path} is damaged, and cannot be read: {reason}"
            ) from error
        raise UserError(
            f"Cannot read the checkpoint {path}: {reason}\nNothing was changed."
        ) from error


def _read_checkpoint_metadata(path: Path) -> dict[str, Any]:
    """Returns the checkpoint's checksums and score, or {} if it has none."""
    directory = path / METADATA_ITEM
    return json.loads((directory / "metadata").read_bytes()) if path_exists(directory) else {}


def _read_array_metadata(path: Path, item: str) -> PyTree:
    return ocp.PyTreeCheckpointHandler().metadata(epath.Path(path / item)).tree


def _read_item(stage_directory: Path, step: int, item: str) -> PyTree:
    """Reads `item` as NumPy arrays, whichever devices saved it, and verifies its checksum."""
    with _classify_errors(path := get_checkpoint_path(stage_directory, step)):
        structure = _read_array_metadata(path, item)
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), structure)
        arguments = ocp.args.PyTreeRestore(restore_args=restore_args)
        tree = ocp.PyTreeCheckpointHandler().restore(epath.Path(path / item), args=arguments)
        metadata = _read_checkpoint_metadata(path)
        if not metadata or metadata["checksums"][item] == compute_checksum(tree):
            return tree
    raise CorruptCheckpointError(f"The checkpoint {path} is damaged: its checksum is wrong.")


def verify_checkpoint(stage_directory: Path, step: int) -> None:
    """Quarantines a newly saved checkpoint, and raises, if its arrays cannot be listed.

    On a disk, Orbax merges per-process array files before it commits. If an I/O error hides those
    files, it commits a checkpoint without arrays.
    """
    try:
        with _classify_errors(path := get_checkpoint_path(stage_directory, step)):
            for item in ("params", "rest"):
                _read_array_metadata(path, item)
    except CorruptCheckpointError:
        _quarantine_checkpoint(stage_directory, step)
        raise


def read_params(stage_directory: Path, step: int | None = None) -> PyTree:
    """Returns the inference weights at `step`, by default the latest, as NumPy arrays."""
    steps = list_checkpoint_steps(stage_directory)
    try:
        return _read_item(stage_directory, step := steps[-1] if step is None else step, "params")
    except CorruptCheckpointError as error:
        if not (other_steps := sorted({*steps} - {step})):
            raise
        advice = f"Set step to one of {other_steps}, or train again to resume from an intact one."
        raise UserError(f"{error}\n{advice}") from error


def quarantine_corrupt_checkpoints(stage_directory: Path, is_resuming: bool) -> None:
    """Quarantines the checkpoints after the latest intact one. Raises if all are corrupt.

    The latest checkpoint's optimizer state is verified only if `is_resuming`.
    """
    errors = dict[int, CorruptCheckpointError]()
    for step in reversed(list_checkpoint_steps(stage_directory)):
        try:
            for item in ("params", "rest") if is_resuming or errors else ("params",):
                _read_item(stage_directory, step, item)
        except CorruptCheckpointError as error:
            errors[step] = error
            continue
        for corrupt_step, cause in errors.items():
            _quarantine_checkpoint(stage_directory, corrupt_step)
            log.warning("%s\nFalling back to step %d.", cause, step)
        return
    if errors:
        raise UserError(
            f"{errors[max(errors)]}\nNo earlier checkpoint is intact. Nothing was changed."
        )


def restore_checkpoint(stage_directory: Path, step: int, abstract_state: TrainState) -> TrainState:
    """Restores the state at `step`, with the structure and shardings of `abstract_state`."""
    path = get_checkpoint_path(stage_directory, step)
    try:
        arguments = {
            item: ocp.args.StandardRestore(
                align_none_entries(tree, _read_array_metadata(path, item))
            )
            for item, tree in to_checkpoint_items(*abstract_state).items()
        }
        checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        items = checkpointer.restore(path, args=ocp.args.Composite(**arguments))
    except Exception as error:
        raise UserError(f"Cannot restore the checkpoint {path}: {shorten_error(error)}") from error
    return from_checkpoint_items(abstract_state, dict(items))
