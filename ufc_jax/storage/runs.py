"""Read access to a workdir's config and trained stages."""

import logging
import os
from pathlib import Path

import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ufc_jax.errors import UserError, shorten_error
from ufc_jax.filesystem import PathLike, to_path
from ufc_jax.nets.weights import locate_file
from ufc_jax.settings import registry
from ufc_jax.storage import checkpoints, records
from ufc_jax.storage.files import Record, read_record
from ufc_jax.storage.migrations import migrate_run_record

log = logging.getLogger(__name__)

RUN_RECORD_FILE = "run.json"
TRAINING_HASHES_FILE = "trained_on.npy"

StepSelector = int | str | None  # a checkpoint's step, "best", or None for the latest


class Run:
    """A workdir, opened for reading. Methods take a stage's name as `stage`.

    Args:
        path: The workdir.
        defaults: A config that supplies the settings that are newer than the run. It is modified.

    Attributes:
        config: The run's settings.
        run_record: The content of run.json.
        examples: Example prompts that suit the model.
        imports: The module or file that defines each user component, by name.
    """

    def __init__(self, path: PathLike, defaults: ConfigDict | None = None) -> None:
        self.path, self.directory = os.fspath(path), to_path(path)
        record_path = self.directory / RUN_RECORD_FILE
        self._load_run_record(record_path, read_record(record_path), defaults)

    def _load_run_record(self, path: Path, record: Record, defaults: ConfigDict | None) -> None:
        self.config = ConfigDict() if defaults is None else defaults
        # A stage's step is pinned on first use, since training may add checkpoints meanwhile.
        self.selected_steps = dict[str, int]()
        try:
            self.run_record = migrate_run_record(record)
            self.examples: tuple[str, ...] = self.run_record["examples"]
            self.imports = dict(self.run_record["imports"])
            with self.config.unlocked():  # for user-defined settings
                self.config.update(self.run_record["config"])
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise UserError(f"{path} is damaged: {shorten_error(error)}") from None
        registry.stored_origins |= self.imports

    def _read_stage_record(self, stage: str) -> Record | None:
        if not (record := records.read_stage_record(self.directory / stage)):
            return None
        latest_step = checkpoints.find_latest_step(self.directory / stage) or 0
        return record | {"step": self.selected_steps.setdefault(stage, latest_step)}

    def list_steps(self, stage: str) -> list[int]:
        """Returns the steps of the checkpoints of `stage`."""
        return checkpoints.list_checkpoint_steps(self.directory / stage)

    def find_best_step(self, stage: str) -> int | None:
        """Returns the step of `stage` with the best held-out score, if any has a score."""
        best_checkpoint = checkpoints.find_best_checkpoint(self.directory / stage)
        return best_checkpoint.step if best_checkpoint else None

    def params(self, stage: str) -> PyTree:
        """Reads a stage's inference weights at its selected step, by default the latest.

        Args:
            stage: The stage's name.

        Returns:
            A tree of NumPy arrays.

        Raises:
            UserError: If the stage has no checkpoint, or the checkpoint is damaged.
        """
        return checkpoints.read_params(self.directory / stage, self.get_record(stage)["step"])

    def get_file_path(self, stage: str, name: str) -> Path:
        """Returns the path of the file `name` that `stage` stored beside its checkpoints."""
        return self.directory / stage / name

    def find_record(self, stage: str) -> Record | None:
        """Returns the record of `stage` with its selected "step", or None if it is untrained."""
        if not (record := self._read_stage_record(stage)) or record["step"]:
            return record
        settings, network = record["settings"], record.get("network", {})
        return record | {"settings": records.describe_pretrained_stage(stage, settings, network)}

    def get_record(self, stage: str) -> Record:
        """Like `find_record`, but raises `UserError` if `stage` is untrained."""
        if record := self.find_record(stage):
            return record
        raise UserError(f"{self.path} has no {stage} checkpoint.")

    def read_training_hashes(self) -> np.ndarray | None:
        """Returns the hashes of the training images of this run and its ancestors, if stored."""
        try:
            return np.load(locate_file(self.path, TRAINING_HASHES_FILE))
        except UserError:
            return None
        except (ValueError, EOFError) as error:
            raise UserError(f"{self.path}/{TRAINING_HASHES_FILE} is damaged. Delete it.") from error

    def select_step(self, stage: str, step: StepSelector) -> None:
        """Makes later reads of `stage` use the checkpoint at `step`."""
        if step is None:
            return
        self.get_record(stage)  # raises if the stage is untrained
        if step == "best" and (step := self.find_best_step(stage)) is None:
            raise UserError(f"{self.path} has no held-out score of {stage}, so no step is best.")
        if str(step) not in map(str, steps := self.list_steps(stage)):
            raise UserError(f"{self.path} has {stage} at steps {steps}, and not at {step!r}.")
        self.selected_steps[stage] = int(step)

    def describe_unfinished_stage(self, stage: str) -> str:
        """Returns the progress of `stage`, or "" if its selected step ended a training run."""
        record, total_steps = self.get_record(stage), self.config[stage].steps
        finished_steps = records.get_finished_steps(records.get_step_targets(record))
        if record["step"] in (0, total_steps, *finished_steps):
            return ""
        return f"{stage} is at step {record['step']:,} of {total_steps:,}."

    def warn_if_unfinished(self, stage: str) -> None:
        """Logs a warning if `stage` is read at a step where it had not finished training."""
        if self.find_record(stage) and (progress := self.describe_unfinished_stage(stage)):
            log.warning("%s: %s", self.path, progress)

    def check_sources(self, stage: str, fingerprints: dict[str, str]) -> None:
        """Raises `UserError` unless `stage` was trained on the models with these `fingerprints`."""
        for source, fingerprint in fingerprints.items():
            if self.get_record(stage)["sources"].get(source) != fingerprint:
                raise UserError(f"{self.path}/{stage} was trained on another '{source}' model.")
