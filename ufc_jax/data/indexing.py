"""Builds a data set's index: each example's location, captions, features and split.

The primary host plans the tasks. All hosts list examples and then check images, and the primary
host merges the results. Each step writes files, so an interrupted build resumes.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ufc_jax.data.dataset import INDEX_SCHEMA, Dataset, to_record_batch
from ufc_jax.data.decoding import detect_encoding
from ufc_jax.data.example_checks import CHECK_DTYPE, check_examples, resolve_duplicates
from ufc_jax.data.file_report import MAX_LISTED_FILES, FileCategory, FileReport
from ufc_jax.data.guide_encoding import GuideStatistics, infer_encoding, merge_statistics
from ufc_jax.data.images import GuideEncoding
from ufc_jax.data.jobs import HostGroup, run_tasks
from ufc_jax.data.listing import UNCAPTIONED, ExampleListing, ReaderOptions
from ufc_jax.data.sources import DataSource, PathSource
from ufc_jax.errors import UserError
from ufc_jax.filesystem import (
    fetch_local_copy,
    open_atomic,
    path_exists,
    remove_directory,
    write_atomic,
)

VERSION = 3  # Increment it whenever the same files may give a different index.
CHECK_TASK_SIZE = 8192  # examples
MIN_MULTIPROCESS_EXAMPLES, SHARD_SIZE_ESTIMATE = 32_768, 2048
MAX_MULTIPROCESS_BLOCK_BYTES = 2**27  # Each process holds a row group in memory.
REMOTE_LISTING_THREADS = 16
INDEX_FILE, EXAMPLES_FILE, CHECKS_FILE = "index.json", "examples.arrow", "checks.npy"


def _write_json(path: Path, value: object) -> None:
    write_atomic(path, json.dumps(value).encode())


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _map_batches(path: Path) -> list[pa.RecordBatch]:
    with pa.memory_map(str(fetch_local_copy(path))) as file:  # The mapping outlives the descriptor.
        return pa.ipc.open_file(file).read_all().to_batches()


@dataclasses.dataclass(frozen=True)
class IndexBuilder:
    source: DataSource
    options: ReaderOptions
    directory: Path

    @property
    def task_directory(self) -> Path:
        """Holds the intermediate results, and is deleted at the end."""
        return self.directory / "tasks"

    def _get_task_path(self, index: int, suffix: str) -> Path:
        return self.task_directory / f"{index:06d}.{suffix}"

    def _plan_tasks(self) -> dict[str, Any]:
        listing, task_count, example_estimate = ExampleListing(self.options), 0, 0
        plan = self.source.plan_tasks(listing)
        for task_count, (reader, arguments) in enumerate(plan.tasks, 1):
            _write_json(self._get_task_path(task_count - 1, "task"), [reader, arguments])
            example_estimate += len(arguments) if reader == "files" else SHARD_SIZE_ESTIMATE
        return {
            "layout": plan.layout,
            "evidence": plan.evidence,
            "task_count": task_count,
            "example_estimate": example_estimate,
            "listing": listing.to_record(),
        }

    def _list_examples(self, detected_encoding: str, suffix: str, index: int) -> None:
        """Runs a listing task. With `detected_encoding`, reruns it only if it could not decode."""
        options, output_path = self.options, self._get_task_path(index, suffix)
        if detected_encoding:
            if not _read_json(self._get_task_path(index, "listed"))["undecoded"]:
                return _write_json(output_path, None)
            options = dataclasses.replace(options, encoding=detected_encoding)
        listing = ExampleListing(options)
        self.source.run_task(_read_json(self._get_task_path(index, "task")), listing)
        with (
            open_atomic(self._get_task_path(index, f"{suffix}.arrow")) as file,
            pa.ipc.new_file(file, INDEX_SCHEMA) as writer,
        ):
            writer.write_batch(to_record_batch(listing.entries))
        _write_json(output_path, listing.to_record())

    def _detect_caption_encoding(self, task_count: int) -> tuple[str, list[str]]:
        """Returns one encoding for all caption files that are not Unicode, and notes on it."""
        indices = () if self.options.encoding else range(task_count)
        records = (_read_json(self._get_task_path(index, "listed")) for index in indices)
        return detect_encoding(record["undecoded"].encode("latin-1") for record in records)

    def _merge_listings(self, plan: dict[str, Any], encoding: str) -> dict[str, Any]:
        listing, entry_count, caption_count = ExampleListing(self.options), 0, 0
        listing.merge_record(plan["listing"])
        with (
            open_atomic(self.directory / EXAMPLES_FILE) as file,
            pa.ipc.new_file(file, INDEX_SCHEMA) as writer,
        ):
            for index in range(plan["task_count"]):
                is_rerun = encoding and _read_json(self._get_task_path(index, "decoded"))
                suffix = "decoded" if is_rerun else "listed"
                listing.merge_record(_read_json(self._get_task_path(index, suffix)))
                for batch in filter(
                    len, _map_batches(self._get_task_path(index, f"{suffix}.arrow"))
                ):
                    entry_count += len(batch)
                    caption_count += len(batch["captions"].values)
                    writer.write_batch(batch)
        if not (listing.has_text or caption_count or self.options.caption_column):
            listing.file_report.pop(UNCAPTIONED, None)  # The data set has no captions at all.
        evidence = f", such as {plan['evidence']}" if plan["evidence"] else ""
        listing.file_report.raise_errors(
            f"{self.source.name} is read as {plan['layout']}{evidence}"
        )
        self._validate_listing(listing, entry_count, caption_count)
        return listing.to_record()

    def _validate_listing(
        self, listing: ExampleListing, entry_count: int, caption_count: int
    ) -> None:
        columns, name = self.options.columns, self.source.name
        if not (entry_count or listing.skipped):
            raise UserError(
                "\n".join([f"{name} contains no images.", *listing.file_report.format_lines()])
            )
        if missing := columns.features.keys() - columns.find_features(listing.column_names):
            column = columns.features[min(missing)]
            request = "data.guide is" if columns.needs_image(column) else "A requested column is"
            raise UserError(
                f"{request} '{column}', but {name} has no column or directory of that name. Its"
                f" columns are {sorted(listing.column_names)}."
            )
        if columns.caption not in ("", "none") and not (caption_count or listing.skipped):
            raise UserError(
                f"data.caption_column is '{columns.caption}', but no image has a caption there."
            )

    def _open_unchecked(self) -> Dataset:
        """Returns all the listed examples, with the splits that the data declares."""
        batches = _map_batches(self.directory / EXAMPLES_FILE)
        splits = [np.zeros(0, np.int8), *(batch["split"].to_numpy() for batch in batches)]
        return Dataset("", batches, np.concatenate(splits), self.source.read)

    def _check_images(self, held_out_fraction: float, index: int) -> None:
        dataset, start = self._open_unchecked(), index * CHECK_TASK_SIZE
        examples = dataset.read_rows(
            np.arange(start, min(start + CHECK_TASK_SIZE, len(dataset.splits)))
        )
        if isinstance(self.source, PathSource):
            self.source.store.prefetch_files(example.name for example in examples)
        checks, *results = check_examples(examples, held_out_fraction, self.source.is_local)
        write_atomic(self._get_task_path(index, "checks"), checks.tobytes())
        _write_json(self._get_task_path(index, "checked"), results)

    def _write_index(self, record: dict[str, Any], task_count: int) -> None:
        """Completes `record` with the checks' results, and writes it last to commit the index."""
        statistics, dataset = [], self._open_unchecked()
        for index in range(task_count):
            errors, notes, guide_statistics = _read_json(self._get_task_path(index, "checked"))
            record["skipped"] += errors
            record["notes"] += notes
            statistics.append(GuideStatistics(*guide_statistics))
        if not self.options.is_legacy:
            record["guide_encoding"] = infer_encoding(merge_statistics(statistics))
        content = b"".join(self._get_task_path(i, "checks").read_bytes() for i in range(task_count))
        checks = np.frombuffer(content, CHECK_DTYPE).copy()
        record["notes"] += resolve_duplicates(checks, dataset, self.options.is_legacy)
        used_rows = np.flatnonzero(checks["split"] >= 0)
        names = [example.name for example in dataset.read_rows(used_rows[:MAX_LISTED_FILES])]
        record["account"] = {"images, used": vars(FileCategory(len(used_rows), names))} | record[
            "account"
        ]
        with open_atomic(self.directory / CHECKS_FILE) as file:
            np.save(file, checks)
        _write_json(self.directory / INDEX_FILE, record)

    def build_index(self, hosts: HostGroup) -> None:
        def compute_once(name: str, function: Callable[..., object], *args: Any) -> Any:
            path = self.task_directory / f"{name}.json"
            hosts.run_on_primary(
                lambda: None if path_exists(path) else _write_json(path, function(*args))
            )
            hosts.wait_for_files([path])
            return _read_json(path)

        def run_listing_tasks(encoding: str, suffix: str) -> None:
            run_tasks(
                "reading captions",
                partial(self._list_examples, encoding, suffix),
                [self._get_task_path(i, suffix) for i in range(plan["task_count"])],
                hosts,
                use_processes=is_local and plan["example_estimate"] >= MIN_MULTIPROCESS_EXAMPLES,
                thread_count=1 if is_local else REMOTE_LISTING_THREADS,
            )

        plan, is_local = compute_once("plan", self._plan_tasks), self.source.is_local
        run_listing_tasks("", "listed")
        encoding, notes = compute_once(
            "encoding", self._detect_caption_encoding, plan["task_count"]
        )
        if encoding:
            run_listing_tasks(encoding, "decoded")
        merged = compute_once("merged", self._merge_listings, plan, encoding)

        dataset = self._open_unchecked()
        held_out_fraction = 0 if "validation" in dataset.count_by_split() else self.options.held_out
        blocks, task_count = dataset.get_blocks(), -(-len(dataset) // CHECK_TASK_SIZE)
        is_small = not blocks or blocks.sizes.max() <= MAX_MULTIPROCESS_BLOCK_BYTES
        run_tasks(
            "checking images",
            partial(self._check_images, held_out_fraction),
            [self._get_task_path(i, "checked") for i in range(task_count)],
            hosts,
            use_processes=is_local and is_small and len(dataset) >= MIN_MULTIPROCESS_EXAMPLES,
        )
        record = {
            "layout": plan["layout"],
            "skipped": merged["skipped"],
            "notes": notes + merged["notes"],
            "account": merged["file_report"],
        }
        hosts.run_on_primary(partial(self._write_index, record, task_count))
        hosts.run_on_primary(partial(remove_directory, self.task_directory))


def open_index(directory: Path, source: DataSource) -> tuple[Dataset, np.ndarray]:
    """Returns the indexed data set, and a `CHECK_DTYPE` array with an element per index row."""
    try:
        record = _read_json(directory / INDEX_FILE)
        batches = _map_batches(directory / EXAMPLES_FILE)
        checks = np.load(fetch_local_copy(directory / CHECKS_FILE), mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{directory} is damaged. Delete it to have it rebuilt.") from error
    dataset = Dataset(
        record["layout"],
        batches,
        np.array(checks["split"]),
        source.read,
        record["skipped"],
        record["notes"],
        FileReport({name: FileCategory(**fields) for name, fields in record["account"].items()}),
        checks["picture"],
        GuideEncoding(*record.get("guide_encoding", ())),
    )
    return dataset, checks


def _compute_index_key(source: DataSource, options: ReaderOptions) -> str:
    # Existing indexes are named by the hash of this text, so its format must not change.
    fields = (
        f"{name}={value!r}" for name, value in dataclasses.asdict(options).items() if value != ()
    )
    text = f"({VERSION}, Options({', '.join(fields)}), {source.compute_cache_key()!r})"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def ensure_index(
    source: DataSource, options: ReaderOptions, parent_directory: Path, hosts: HostGroup
) -> Path:
    """Returns the index directory for `source`, and builds it unless its files are unchanged."""
    keys = ["0" * 16]  # a placeholder of the right length, for the other hosts
    hosts.run_on_primary(lambda: keys.append(_compute_index_key(source, options)))
    directory = parent_directory / f"index-{hosts.broadcast_text(keys[-1])}"
    if hosts.broadcast_text("y" if path_exists(directory / INDEX_FILE) else "n") == "n":
        try:
            IndexBuilder(source, options, directory).build_index(hosts)
        except UserError:
            # The fix, such as a change of permissions, may not change the key.
            hosts.run_on_primary(partial(remove_directory, directory))
            raise
    hosts.wait_for_files([directory / name for name in (INDEX_FILE, EXAMPLES_FILE, CHECKS_FILE)])
    source.release_file_tree()
    return directory
