"""`Dataset` and `Example`: random access to examples through a memory-mapped Arrow index."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from ufc_jax.data.file_report import FileReport
from ufc_jax.data.file_store import RecordLocation
from ufc_jax.data.images import DEFAULT_GUIDE_ENCODING, GuideEncoding, open_image
from ufc_jax.data.layouts.columns import GUIDE_FEATURE
from ufc_jax.data.listing import IndexEntry
from ufc_jax.data.splits import SPLITS
from ufc_jax.storage.migrations import migrate_index_row

SHUFFLE_WINDOW_BYTES = 2**29  # total size of the row blocks that are shuffled together
BLOCK_READERS = ("parquet:", "arrow:")  # These can only read an entire block of rows.
DIRECTION_WORDS = r"(?i)\b(left|right)|左|右"  # Mirroring would make such a caption false.
ITERATION_CHUNK_SIZE = 4096
INDEX_SCHEMA = pa.schema(
    {
        "name": pa.binary(),  # A file name need not be valid Unicode.
        "captions": pa.list_(pa.string()),
        "split": pa.int8(),  # as the data declares it
        # The next five are the image's `RecordLocation`.
        "file": pa.binary(),  # empty if it equals `name`
        "how": pa.string(),
        **dict.fromkeys(("start", "size", "row"), pa.int64()),
        "features": pa.string(),  # a JSON object of values, or null
        "images": pa.string(),  # a JSON object of the image features' locations, or null
    }
)


class RowBlocks(NamedTuple):
    """The Parquet row groups or Arrow record batches of a data set."""

    block_indices: np.ndarray  # for each example
    sizes: np.ndarray  # in bytes, for each block


@dataclasses.dataclass(slots=True)
class Example:
    """One image with its captions and requested columns. The image is read on demand.

    Attributes:
        name: The path inside the data set, or the shard and row.
        captions: Zero or more captions.
        read: Returns the bytes of the image file.
        split: "train", "validation" or "test".
        features: The value of each requested column. An image is itself an `Example`.
        is_mirrored: Whether training flips the image horizontally. `image` is never flipped.
        encoding: How grayscale values are converted to RGB.
    """

    name: str
    captions: tuple[str, ...]
    read: Callable[[], bytes] = dataclasses.field(repr=False)
    split: str = "train"
    features: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_mirrored: bool = False
    encoding: GuideEncoding = DEFAULT_GUIDE_ENCODING

    @property
    def image(self) -> Image.Image:
        """The decoded image: upright RGB, at its original size."""
        return open_image(self.read(), self.name, encoding=self.encoding)

    @property
    def guide(self) -> Example | None:
        """The image feature that `data.guide` selects, if any."""
        return self.features.get(GUIDE_FEATURE)


def _serialize_features(entry: IndexEntry, are_images: bool) -> str | None:
    selected = {
        name: value
        for name, value in entry.features.items()
        if isinstance(value, RecordLocation) == are_images
    }
    return json.dumps(selected) if selected else None


def to_record_batch(entries: Sequence[IndexEntry]) -> pa.RecordBatch:
    files = ("" if entry.location.file == entry.name else entry.location.file for entry in entries)
    columns = [
        [entry.name.encode(errors="surrogatepass") for entry in entries],
        [[text.encode(errors="replace") for text in entry.captions] for entry in entries],
        [SPLITS.index(entry.split) for entry in entries],
        [file.encode(errors="surrogatepass") for file in files],
        *([entry.location[i] for entry in entries] for i in range(1, len(RecordLocation._fields))),
        [_serialize_features(entry, are_images=False) for entry in entries],
        [_serialize_features(entry, are_images=True) for entry in entries],
    ]
    return pa.record_batch(columns, schema=INDEX_SCHEMA)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Dataset(Sequence[Example]):
    """A sequence of `Example`s, as `read_dataset` returns it.

    Attributes:
        layout: A description of the detected layout, such as "WebDataset".
        batches: The memory-mapped index.
        splits: For each index row, its position in `SPLITS`, or -1 if the row is excluded.
        read_record: Reads the bytes at a location. Its second argument names them in errors.
        skipped: The reason for each example that was skipped.
        notes: Irregularities that caused no example to be skipped.
        account: How every file was classified.
        row_hashes: For each index row, the hash of its pixels.
        guide_encoding: How this data set's grayscale guides are converted to RGB.
    """

    layout: str
    batches: list[pa.RecordBatch]
    splits: np.ndarray
    read_record: Callable[[RecordLocation, str], bytes]
    skipped: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    account: FileReport = dataclasses.field(default_factory=FileReport)
    row_hashes: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    guide_encoding: GuideEncoding = DEFAULT_GUIDE_ENCODING

    @cached_property
    def rows(self) -> np.ndarray:
        """The index row of each example."""
        return np.flatnonzero(self.splits >= 0)

    @property
    def image_hashes(self) -> np.ndarray:
        """The hash of each example's pixels."""
        return self.row_hashes[self.rows]

    @cached_property
    def _batch_offsets(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.batches)])

    def __repr__(self) -> str:
        return f"Dataset({self.layout}: {len(self)} examples, {len(self.skipped)} skipped)"

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        return self.take([index])[0]

    def __iter__(self) -> Iterator[Example]:
        starts = range(0, len(self), ITERATION_CHUNK_SIZE)
        return itertools.chain.from_iterable(self[i : i + ITERATION_CHUNK_SIZE] for i in starts)

    def take(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        """Returns the examples at `indices`, faster than indexing each."""
        return self.read_rows(self.rows[np.asarray(indices, int)])

    def _gather_rows(self, rows: np.ndarray) -> Iterator[pa.RecordBatch]:
        """Yields `rows` in order, with one `take` for each run of rows in the same batch."""
        batch_indices = np.searchsorted(self._batch_offsets, rows, "right") - 1
        runs = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(batch_indices)) + 1)
        for run in filter(len, runs):
            index = batch_indices[run[0]]
            yield self.batches[index].take(rows[run] - self._batch_offsets[index])

    def read_rows(self, rows: np.ndarray) -> list[Example]:
        """Returns the examples in the index rows `rows`."""
        records = (record for batch in self._gather_rows(rows) for record in batch.to_pylist())
        return [*map(self._make_example, records, self.splits[rows].tolist(), strict=True)]

    def _make_example(self, row: dict[str, Any], split: int) -> Example:
        row = migrate_index_row(row)
        name = row["name"].decode(errors="surrogatepass")
        features = json.loads(row["features"]) if row["features"] else {}
        for feature, fields in json.loads(row["images"]).items() if row["images"] else ():
            label = f"The {feature} of {name}"
            encoding = self.guide_encoding if feature == GUIDE_FEATURE else DEFAULT_GUIDE_ENCODING
            read = partial(self.read_record, RecordLocation(*fields), label)
            features[feature] = Example(label, (), read, encoding=encoding)
        file = row["file"].decode(errors="surrogatepass") or name
        location = RecordLocation(file, row["how"], row["start"], row["size"], row["row"])
        read = partial(self.read_record, location, name)
        return Example(name, tuple(row["captions"]), read, SPLITS[split], features)

    def get_split(self, split: str) -> Dataset:
        """Returns the examples of `split`: "train", "validation" or "test"."""
        splits = np.where(self.splits == SPLITS.index(split), self.splits, np.int8(-1))
        return dataclasses.replace(self, splits=splits)

    def with_mirrored_copies(self) -> MirroredDataset:
        """Returns these examples, followed by their mirrored copies."""
        return MirroredDataset(*(getattr(self, field.name) for field in dataclasses.fields(self)))

    def count_by_split(self) -> dict[str, int]:
        """Returns the number of examples in each split that has any."""
        counts = np.bincount(self.splits + 1, minlength=len(SPLITS) + 1)[1:].tolist()
        return {split: count for split, count in zip(SPLITS, counts, strict=True) if count}

    def _read_column(self, name: str, transform: Callable[[Any], Any] = lambda x: x) -> np.ndarray:
        chunks = [transform(batch[name]).to_numpy() for batch in self.batches]
        return np.concatenate(chunks)[self.rows]

    def count_captions(self) -> np.ndarray:
        """Returns the number of captions of each example."""
        return self._read_column("captions", lambda column: column.value_lengths())

    def select_captions(self, max_count: int) -> list[str]:
        """Returns at most `max_count` evenly spaced captions, without loading the others."""
        total, offset, selected = int(self.count_captions().sum()), 0, []
        indices = np.arange(count := min(max_count, total)) * total // max(count, 1)
        for batch in self._gather_rows(self.rows):
            captions = batch["captions"].flatten()
            start, stop = np.searchsorted(indices, [offset, offset + len(captions)])
            selected += captions.take(indices[start:stop] - offset).to_pylist()
            offset += len(captions)
        return selected

    def get_blocks(self) -> RowBlocks | None:
        """Returns the blocks of examples that are read together, or None if each is read alone."""
        if not len(self) or not self.batches[0]["how"][0].as_py().startswith(BLOCK_READERS):
            return None
        starts, sizes = self._read_column("start"), self._read_column("size")
        is_first = np.diff(self.rows - self._read_column("row"), prepend=-1) > 0
        is_first |= (np.diff(starts, prepend=-1) != 0) | (np.diff(sizes, prepend=-1) != 0)
        return RowBlocks(np.cumsum(is_first) - 1, sizes[is_first])


class MirroredDataset(Dataset):
    """All examples, then a mirrored copy of each one whose captions mention no direction."""

    @cached_property
    def _original(self) -> Dataset:
        return Dataset(self.layout, self.batches, self.splits, self.read_record)

    @cached_property
    def rows(self) -> np.ndarray:
        direction_counts = self._original._read_column(
            "captions",
            lambda captions: pc.count_substring_regex(
                pc.binary_join(captions, " "), DIRECTION_WORDS
            ),
        )
        return np.concatenate([self._original.rows, self._original.rows[direction_counts == 0]])

    def take(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        examples = super().take(indices)
        for index, example in zip(indices, examples, strict=True):
            for value in (example, *example.features.values()):
                if isinstance(value, Example):
                    value.is_mirrored = index % len(self) >= len(self._original)
        return examples


def select_evenly_spaced(items: Sequence[Any] | np.ndarray, max_count: int) -> list[Any]:
    """Returns at most `max_count` items. A prefix would be biased if they are sorted by class."""
    count = min(max_count, len(items))
    indices = [i * len(items) // count for i in range(count)]
    return items.take(indices) if isinstance(items, Dataset) else [items[i] for i in indices]


def get_first_captions(examples: Iterable[Example]) -> list[str]:
    return [next(iter(example.captions), "") for example in examples]


def select_demo_examples(
    examples: Sequence[Example], captions: Sequence[str], count: int
) -> list[tuple[str, Example]]:
    """Returns `count` (caption, example) pairs for a sample grid, with repeats if necessary.

    They are the examples that have `captions`, or evenly spaced ones if no example does.
    """
    by_caption = {
        caption: example
        for example in (examples if captions else ())
        for caption in example.captions
        if caption in captions
    }
    pairs = [(caption, by_caption[caption]) for caption in captions if caption in by_caption]
    if not pairs:
        selected = select_evenly_spaced(examples, count)
        pairs = [*zip(get_first_captions(selected), selected, strict=True)]
    return [pairs[i % len(pairs)] for i in range(count)]
