"""`read_dataset`: reads a data set with a temporary index."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ufc_jax.data.dataset import Dataset
from ufc_jax.data.indexing import ensure_index, open_index
from ufc_jax.data.jobs import HostGroup
from ufc_jax.data.listing import ReaderOptions
from ufc_jax.data.sources import make_source
from ufc_jax.data.splits import parse_split_name
from ufc_jax.errors import UserError, convert_io_errors, raise_problems
from ufc_jax.settings.common import RUN_SETTINGS
from ufc_jax.settings.rules import find_rule_violations, replace_attributes, select_dataclass_fields

log = logging.getLogger(__name__)


def select_split(dataset: Dataset, split: str, name: str) -> Dataset:
    """Returns the split with the name or alias `split`. `name` identifies the data in errors."""
    available = {*dataset.count_by_split(), "train", "validation"}
    if (canonical := parse_split_name(split) or split) not in available:
        raise UserError(f"{name} has no split '{split}'. It has {sorted(available)}.")
    return dataset.get_split(canonical)


@convert_io_errors()
def read_dataset(
    path: Any, split: str | None = None, *, columns: Sequence[str] = (), **options: Any
) -> Dataset:
    """Reads a data set in any layout that training accepts, and decodes each image once.

    Args:
        path: A directory, file, glob pattern or URL, or data in memory. See docs/data.md.
        split: "train", "validation" or "test", or an alias such as "val". None selects all.
        columns: The columns to return in each example's `features`. An example that has no value
            in one of them is skipped.
        **options: Any of the `data` settings `image_column`, `caption_column`, `guide`,
            `held_out`, `ignore`, `unmatched`, `encoding` and `reader_version`.

    Returns:
        A sequence of the readable examples, each with `image`, `captions` and `features`. Its
        `skipped` lists the other examples, and its `account` classifies every file.

    Raises:
        UserError: If an option is invalid, the data lacks `split` or one of `columns`, or unread
            files could contain images, captions or splits.
    """
    raise_problems([*find_rule_violations(replace_attributes(RUN_SETTINGS["data"]), options)])
    reader_options = ReaderOptions(**options).with_columns(columns)
    source = make_source(path, reader_options)
    with tempfile.TemporaryDirectory() as directory:  # The memory mapping outlives the files.
        index_directory = ensure_index(source, reader_options, Path(directory), HostGroup())
        dataset, _ = open_index(index_directory, source)
    if skipped := dataset.skipped:
        log.warning("Skipped %d in %s. The first: %s", len(skipped), source.name, skipped[0])
    return dataset if split is None else select_split(dataset, split, source.name)


def read_configured_dataset(
    data_config: ConfigDict, source: Any = None, columns: Sequence[str] = ()
) -> Dataset:
    """Calls `read_dataset` with a config's `data` section. `source` replaces its path."""
    options = select_dataclass_fields(ReaderOptions, data_config)
    return read_dataset(data_config.path if source is None else source, columns=columns, **options)
