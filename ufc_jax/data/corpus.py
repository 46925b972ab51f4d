"""A run's training data: indexed once in the workdir, and fingerprinted by its content."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from ufc_jax.data.dataset import Dataset, get_first_captions, select_evenly_spaced
from ufc_jax.data.decoding import DETECTION_MARKER
from ufc_jax.data.example_checks import LEAK_MARKER
from ufc_jax.data.fingerprints import compute_content_fingerprint, recover_stored_splits
from ufc_jax.data.indexing import INDEX_FILE, ensure_index, open_index
from ufc_jax.data.jobs import HostGroup
from ufc_jax.data.listing import ReaderOptions
from ufc_jax.data.sources import make_source
from ufc_jax.errors import UserError
from ufc_jax.filesystem import list_directory, path_exists, remove_directory, write_atomic
from ufc_jax.parallel import collectives
from ufc_jax.settings.rules import select_dataclass_fields
from ufc_jax.storage.records import read_stage_record

log = logging.getLogger(__name__)

SUGGESTED_PROMPT_COUNT = 6
FINGERPRINT_FILE = "fingerprint"  # in each index directory that a run has used
MAX_COMPARED_EXAMPLES, MAX_LISTED_EXAMPLES = 10_000, 5  # in `describe_changes`


class JaxHostGroup(HostGroup):
    """All the processes of a `jax.distributed` job."""

    run_on_all = staticmethod(collectives.run_on_all_hosts)
    broadcast_text = staticmethod(collectives.broadcast_text)
    wait_for_files = staticmethod(collectives.wait_for_files)

    def __init__(self) -> None:
        self.index, self.count = jax.process_index(), jax.process_count()


class Corpus:
    """The data set of a training run, with its fingerprint.

    Args:
        data_config: The config's `data` section.
        workdir: The run's directory. The index and reports are written to its `data/`.
        data: Data in memory, which replaces `data_config.path`.
        columns: The columns to read into `Example.features`. The fingerprint covers them.

    Raises:
        UserError: If the data has no training example, or too many unusable ones.
    """

    def __init__(
        self, data_config: ConfigDict, workdir: Path, data: Any = None, columns: Sequence[str] = ()
    ) -> None:
        options = ReaderOptions(**select_dataclass_fields(ReaderOptions, data_config)).with_columns(
            columns
        )
        self.directory, self.hosts = workdir / "data", JaxHostGroup()
        self.source = make_source(data_config.path if data is None else data, options)
        self.index_directory = ensure_index(self.source, options, self.directory, self.hosts)
        self.dataset, self.checks = open_index(self.index_directory, self.source)
        self.fingerprint = compute_content_fingerprint(self.checks)

        records = (read_stage_record(workdir / name) for name in list_directory(workdir))
        self.stage_fingerprints = {record["sources"]["data"] for record in records if record}
        if self.stage_fingerprints and self.fingerprint not in self.stage_fingerprints:
            recovered = recover_stored_splits(
                self.dataset, self.checks, self.stage_fingerprints, self.index_directory, self.hosts
            )
            if recovered:
                log.info("data: using the splits that this run was started with")
                self.fingerprint, splits = recovered
                self.dataset = dataclasses.replace(self.dataset, splits=splits)
        self.hosts.run_on_primary(self._update_directory)
        self._report_problems(data_config.max_unreadable)

    def _list_other_indexes(self) -> dict[Path, str]:
        """Returns the fingerprint of each other index directory in the workdir."""
        names = (name for name in list_directory(self.directory) if name.startswith("index-"))
        paths = (
            self.directory / name / FINGERPRINT_FILE
            for name in names
            if name != self.index_directory.name
        )
        return {path.parent: path.read_text() if path_exists(path) else "" for path in paths}

    def _update_directory(self) -> None:
        """Writes the reports, and deletes the indexes that `describe_changes` does not need."""
        write_atomic(self.index_directory / FINGERPRINT_FILE, self.fingerprint.encode())
        for directory, fingerprint in self._list_other_indexes().items():
            if fingerprint == self.fingerprint or fingerprint not in self.stage_fingerprints:
                remove_directory(directory)
        reports = {
            "account.txt": self.dataset.account.format_lines(),
            "problems.txt": self.dataset.skipped + self.dataset.notes,
        }
        for name, lines in reports.items():
            text = "".join(f"{line}\n" for line in lines)
            write_atomic(self.directory / name, text.encode(errors="backslashreplace"))

    def _report_problems(self, max_unreadable: float) -> None:
        dataset, report_path = self.dataset, self.directory / "problems.txt"
        counts, skipped, notes = dataset.count_by_split(), dataset.skipped, dataset.notes
        sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        log.info("data: %s; %s", dataset.layout, sizes)
        if len(skipped) > max_unreadable * (total := len(dataset) + len(skipped)):
            # The fix, such as a change of permissions, may not change the index's key.
            self.hosts.run_on_primary(lambda: remove_directory(self.index_directory))
            raise UserError(
                f"{len(skipped):,} of {total:,} examples cannot be used, which is more than"
                f" data.max_unreadable ({max_unreadable:.0%}). See {report_path}.\n"
                f"The first: {skipped[0]}"
            )
        for note in notes:
            if LEAK_MARKER in note or DETECTION_MARKER in note:
                log.warning("data: %s", note)
        if skipped or notes:
            log.warning(
                "data: %d skipped and %d notes: see %s", len(skipped), len(notes), report_path
            )
        if "train" not in counts:
            raise UserError(f"{self.source.name} has no training examples, only {sizes}.")

    def get_split(self, name: str) -> Dataset:
        return self.dataset.get_split(name)

    @property
    def suggested_prompts(self) -> list[str]:
        """A few training captions."""
        train = self.get_split("train")
        indices = select_evenly_spaced(
            np.flatnonzero(train.count_captions()), SUGGESTED_PROMPT_COUNT
        )
        return get_first_captions(train.take(indices))

    def has_any_caption(self, captions: Sequence[str]) -> bool:
        return bool(captions) and any(
            caption in captions for example in self.dataset for caption in example.captions
        )

    def describe_changes(self) -> str:
        """Names the examples that differ from the data that a stage was trained on, if known."""
        indexes = self._list_other_indexes()
        directory = next(
            (path for path in indexes if indexes[path] in self.stage_fingerprints), None
        )
        if not directory or not path_exists(directory / INDEX_FILE):
            return ""
        stored, stored_checks = open_index(directory, self.source)
        stored_keys, keys = (
            checks["digest"][dataset.rows] + checks["split"][dataset.rows].astype("u8")
            for dataset, checks in ((stored, stored_checks), (self.dataset, self.checks))
        )
        old_names = _get_names(stored, ~np.isin(stored_keys, keys))
        new_names = _get_names(self.dataset, ~np.isin(keys, stored_keys))
        changes = {
            "changed or in another split": sorted(old_names & new_names),
            "removed or unreadable": sorted(old_names - new_names),
            "new": sorted(new_names - old_names),
        }
        return "; ".join(
            f"{change}: {', '.join(names[:MAX_LISTED_EXAMPLES])}"
            + (", ..." if len(names) > MAX_LISTED_EXAMPLES else "")
            for change, names in changes.items()
            if names
        )


def _get_names(dataset: Dataset, mask: np.ndarray) -> set[str]:
    return {example.name for example in dataset.take(np.flatnonzero(mask)[:MAX_COMPARED_EXAMPLES])}
