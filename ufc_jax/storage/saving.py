"""Asynchronous checkpoint saving, and checkpoint retention."""

import concurrent.futures
import errno
import os
from collections.abc import Collection
from pathlib import Path
from typing import Self

import orbax.checkpoint as ocp

from ufc_jax.errors import UserError, find_root_cause, make_divergence_error, shorten_error
from ufc_jax.filesystem import is_bucket_path, list_directory, remove_directory
from ufc_jax.parallel.collectives import is_primary_host, run_on_primary_host, wait_until_consistent
from ufc_jax.storage import checkpoints
from ufc_jax.storage.checkpoints import METADATA_ITEM, CheckpointScore, TrainState
from ufc_jax.storage.checksums import compute_checksum_if_finite
from ufc_jax.storage.migrations import to_checkpoint_items

LATEST_CHECKPOINT_COUNT = 2


def apply_retention_policy(stage_directory: Path, protected_steps: Collection[int]) -> None:
    """Deletes every checkpoint except the latest two, the best, and those at `protected_steps`.

    A checkpoint is invalidated before its files are deleted, so an interrupted deletion never
    leaves a partial checkpoint that looks committed.
    """
    best = checkpoints.find_best_checkpoint(stage_directory)
    for step in checkpoints.list_checkpoint_steps(stage_directory)[:-LATEST_CHECKPOINT_COUNT]:
        if step not in (*protected_steps, best and best.step):
            remove_directory(checkpoints.invalidate_checkpoint(stage_directory, step, "old"))


def _make_checkpointer(stage_directory: Path) -> ocp.AsyncCheckpointer:
    # OCDBT, Orbax's default array format, commits with a conditional write. If a bucket's reply is
    # lost, the retry conflicts with the first write and the save fails. So buckets do not use it.
    array_handler = ocp.StandardCheckpointHandler(use_ocdbt=not is_bucket_path(stage_directory))
    handlers = ocp.handlers.create_default_handler_registry(
        params=array_handler, rest=array_handler, **{METADATA_ITEM: ocp.JsonCheckpointHandler()}
    )
    return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers))


class CheckpointSaver:
    """A context manager that saves checkpoints, and applies the retention policy after each.

    Args:
        stage_directory: The stage's directory in the workdir.
        protected_steps: Steps whose checkpoints are never deleted, such as a finished model's.
    """

    def __init__(self, stage_directory: Path, protected_steps: Collection[int] = ()) -> None:
        self.stage_directory, self.protected_steps = stage_directory, protected_steps
        self.directory = stage_directory / checkpoints.CHECKPOINTS_DIRECTORY
        self.checkpointer = _make_checkpointer(stage_directory)
        self.executor = concurrent.futures.ThreadPoolExecutor(1)
        self.pending_save = self.executor.submit(lambda: None)

    def __enter__(self) -> Self:
        run_on_primary_host(self._remove_uncommitted_checkpoints)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.executor.shutdown()
        self.pending_save.result()
        self.checkpointer.close()
        if not error_type:
            wait_until_consistent(
                self.directory, lambda: checkpoints.get_commit_status(self.stage_directory)
            )

    def _remove_uncommitted_checkpoints(self) -> None:
        committed_names = {*map(str, checkpoints.list_checkpoint_steps(self.stage_directory))}
        for name in {*list_directory(self.directory)} - committed_names:
            if name.isdigit() or name.endswith(".old") or ocp.utils.TMP_DIR_SUFFIX in name:
                remove_directory(self.directory / name)

    def _make_save_error(self, step: int, error: Exception) -> UserError:
        cause = find_root_cause(error)
        # TensorStore's messages are long, and quote the operating system's near their end.
        reasons = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        reason = next((text for text in reasons if text in str(cause)), shorten_error(cause))
        return UserError(
            f"Cannot save step {step} in {self.directory}: {reason}\n"
            "Earlier checkpoints are intact."
        )

    def _finalize_save(self, step: int) -> None:
        try:
            self.checkpointer.wait_until_finished()
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            raise self._make_save_error(step, error) from error
        if is_primary_host():
            # A bucket's checkpoint has one file per array, so it has no merge step to verify.
            if not is_bucket_path(self.stage_directory):
                checkpoints.verify_checkpoint(self.stage_directory, step)
            apply_retention_policy(self.stage_directory, self.protected_steps)

    def raise_background_error(self) -> None:
        """Raises the error of the previous save, if it has failed. It does not block."""
        if self.pending_save.done():
            self.pending_save.result()

    def save(self, step: int, state: TrainState, score: CheckpointScore | None = None) -> None:
        """Starts saving `state`, and returns once it has been copied from the devices."""
        self.pending_save.result()
        items = to_checkpoint_items(*state)
        checksums = {name: compute_checksum_if_finite(tree) for name, tree in items.items()}
        if names := [name for name, checksum in checksums.items() if not checksum]:
            cause = f"a value in the checkpoint item {names[0]!r} is not finite"
            raise make_divergence_error(self.stage_directory.name, cause, step)
        arguments = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        metadata = {METADATA_ITEM: ocp.args.JsonSave({"checksums": checksums, "score": score})}
        try:
            path = checkpoints.get_checkpoint_path(self.stage_directory, step)
            self.checkpointer.save(path, args=ocp.args.Composite(**arguments, **metadata))
        except Exception as error:
            raise self._make_save_error(step, error) from error
        self.pending_save = self.executor.submit(self._finalize_save, step)
