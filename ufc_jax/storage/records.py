"""A stage's record (stage.json), which says what it was trained with, and its metrics log."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ufc_jax.errors import UserError, convert_io_errors
from ufc_jax.filesystem import (
    PathLike,
    get_mirror_path,
    is_bucket_path,
    list_directory,
    path_exists,
    to_path,
)
from ufc_jax.settings.rules import flatten_config
from ufc_jax.storage.checkpoints import find_latest_step
from ufc_jax.storage.files import Record, read_record
from ufc_jax.storage.migrations import migrate_stage_record

STAGE_RECORD_FILE = "stage.json"
LOG_FILE = "metrics.jsonl"
EVALUATION_DIRECTORY = "evaluation"  # in the workdir

LogRow = dict[str, Any]


class StepTarget(NamedTuple):
    """The value of a stage's `steps` setting from `start_step` on."""

    start_step: int
    steps: int


def get_step_targets(record: Record) -> list[StepTarget]:
    return [StepTarget(*pair) for pair in record.get("targets", ())]


def get_finished_steps(targets: Sequence[StepTarget]) -> list[int]:
    """Returns the steps at which a stage had finished before its `steps` was raised."""
    pairs = itertools.pairwise(targets)
    return [target.steps for target, next_target in pairs if next_target.start_step == target.steps]


def read_stage_record(stage_directory: Path) -> Record | None:
    """Returns None until the stage has a checkpoint, since its settings may change until then."""
    if find_latest_step(stage_directory) is None:
        return None
    return migrate_stage_record(read_record(stage_directory / STAGE_RECORD_FILE))


def describe_pretrained_stage(name: str, settings: Record, network: Record) -> Record:
    """Returns flat `settings` as they apply to a stage that was copied instead of trained.

    Only `pretrained` has an effect in the stage's section, and its `network` is its source's.
    """
    return {
        key: value
        for key, value in settings.items()
        if key == f"{name}.pretrained" or not key.startswith(f"{name}.")
    } | flatten_config(network, f"{name}.network.")


def get_log_directory(stage_directory: Path) -> Path:
    """Returns the local directory where this machine writes the stage's log and profile."""
    return get_mirror_path(stage_directory) / ("log" if is_bucket_path(stage_directory) else "")


def read_log_rows(path: Path) -> list[LogRow]:
    """Parses a log, except for a last line that is still being written or was truncated."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]


@convert_io_errors()
def read_log(workdir: PathLike, stage: str) -> list[LogRow]:
    """Reads the metrics that a stage has logged. The run may still be training.

    Args:
        workdir: The run's directory, local or `gs://`.
        stage: The stage's name, as in the config.

    Returns:
        One dict per row, with `stage`, `step`, and either training or held-out metrics.

    Raises:
        UserError: If `workdir` has no log of `stage`.
    """
    root = to_path(workdir)
    if not path_exists(path := root / stage / LOG_FILE):
        names = [name for name in list_directory(root) if path_exists(root / name / LOG_FILE)]
        raise UserError(f"{workdir} has no log of stage {stage!r}, only those of {names}.")
    return [{"stage": stage} | row for row in read_log_rows(path)]
