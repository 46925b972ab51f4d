"""Parquet and Arrow files that embed their images, as Hugging Face data sets do."""

import collections
import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ufc_jax.data.dataset import SHUFFLE_WINDOW_BYTES
from ufc_jax.data.file_store import FileStore, RecordLocation, call_with_retry
from ufc_jax.data.layouts.columns import (
    SPLIT_COLUMNS,
    ColumnSelection,
    decode_labels,
    get_declared_split,
    normalize_column_name,
    to_captions,
    to_json_value,
)
from ufc_jax.data.listing import ExampleListing
from ufc_jax.errors import UserError

ARROW_MAGIC = b"ARROW1"
MAX_CONCURRENT_BLOCK_READS = 8
BLOCK_CACHE_BYTES = 3 * SHUFFLE_WINDOW_BYTES  # in addition to the newest block
ID_COLUMNS = ("id", "filename", "key")


class _ShardContent(NamedTuple):
    schema: pa.Schema
    blocks: list[tuple[RecordLocation, int]]  # each with its row count
    cells: dict[str, list]  # by column, without the images
    caption_columns: list[str]


def _seek_arrow_stream(file: BinaryIO) -> None:
    """An IPC file is an IPC stream between a padded magic number and a footer."""
    head = file.read(128)
    has_magic = head.startswith(ARROW_MAGIC)
    file.seek(len(head) - len(head.removeprefix(ARROW_MAGIC).lstrip(b"\0")) if has_magic else 0)


def _read_block(store: FileStore, block: RecordLocation) -> pa.Array | pa.ChunkedArray:
    file_format, _, column = block.reader.partition(":")
    with store.open_file(block.file) as stream:
        if file_format == "parquet":
            return pq.ParquetFile(stream).read_row_group(block.start, [column])[0]
        _seek_arrow_stream(stream)
        schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
    message = pa.ipc.read_message(pa.py_buffer(store.read(block._replace(reader="span"))))
    return pa.ipc.read_record_batch(message, schema)[column]


class BlockCache:
    """An LRU cache of row groups and record batches, which can only be read entirely."""

    def __init__(self, store: FileStore) -> None:
        self.store, self.blocks = store, collections.OrderedDict[RecordLocation, Any]()
        self.cache_lock, self.block_locks = threading.Lock(), dict[RecordLocation, threading.Lock]()
        self.read_slots = threading.Semaphore(MAX_CONCURRENT_BLOCK_READS)

    def _get_block(self, block: RecordLocation) -> Any:
        with self.block_locks.setdefault(block, threading.Lock()):
            if (images := self.blocks.get(block)) is None:
                with self.read_slots:
                    images = call_with_retry(_read_block, self.store, block)
            with self.cache_lock:
                is_new, self.blocks[block] = block not in self.blocks, images
                self.blocks.move_to_end(block)
                max_bytes = images.nbytes + BLOCK_CACHE_BYTES
                while is_new and sum(cached.nbytes for cached in self.blocks.values()) > max_bytes:
                    self.blocks.popitem(last=False)
        return images

    def read_image(self, location: RecordLocation, name: str) -> bytes:
        try:
            cell = self._get_block(location._replace(row=0))[location.row].as_py()
        except (OSError, pa.ArrowException, LookupError) as error:
            raise UserError(f"{name} cannot be read: {error}") from error
        if content := cell.get("bytes") if isinstance(cell, dict) else cell:
            return content
        raise UserError(f"{name} has no image in its row.")


@contextlib.contextmanager
def _convert_read_errors(name: str) -> Iterator[None]:
    """A truncated file is an error rather than skipped, because its row count is unknown."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{name} is not a complete Parquet or Arrow file: {error}") from error


def _is_binary(field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    return pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)


def _read_schema(store: FileStore, name: str) -> pa.Schema:
    with store.open_file(name) as stream:
        return pq.read_schema(stream)


def has_image_column(store: FileStore, name: str) -> bool:
    with _convert_read_errors(name):
        return any(map(_is_binary, call_with_retry(_read_schema, store, name)))


def _get_class_names(schema: pa.Schema, columns: ColumnSelection) -> dict[str, list[str]]:
    """Hugging Face stores a class as an index, and each column's class names in the schema."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    class_names = {}
    for column, feature in info.get("features", {}).items():
        if not columns.is_legacy:  # A list of labels is [FEATURE] or {"feature": FEATURE}.
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and isinstance(feature.get("names"), list):
            class_names[column] = feature["names"]
    return class_names


def _decode_classes(
    cells: dict[str, list], schema: pa.Schema, columns: ColumnSelection
) -> dict[str, list]:
    class_names = _get_class_names(schema, columns)
    return cells | {x: decode_labels(cells[x], class_names[x]) for x in cells if x in class_names}


def read_metadata_rows(
    name: str, content: bytes, columns: ColumnSelection
) -> Iterator[dict[str, Any]]:
    """Reads a Parquet file that refers to its images by path."""
    with _convert_read_errors(name):
        table = pq.read_table(pa.BufferReader(content))
    cells = _decode_classes(table.to_pydict(), table.schema, columns)
    return (dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True))


def _select_columns(
    name: str, schema: pa.Schema, columns: ColumnSelection
) -> tuple[str, list[str], list[str]]:
    """Returns the image column, the caption columns, and all the non-image columns to read."""
    images = [
        field.name for field in schema if _is_binary(field) and not columns.is_feature(field.name)
    ]
    image = (
        images[0] if len(images) == 1 and not columns.image else columns.find_image_column(images)
    )
    if not image:
        raise columns.make_image_column_error(name, schema.names)
    class_columns = [] if columns.is_legacy else [*_get_class_names(schema, columns)]
    caption_names = {name for tier in columns.caption_tiers for name in tier}
    caption_names.update(map(normalize_column_name, [columns.caption, *class_columns]))
    types = {field.name: str(field.type) for field in schema if not _is_binary(field)}
    candidates = [
        x for x in types if "string" in types[x] or normalize_column_name(x) in caption_names
    ]
    captions = columns.find_caption_columns(name, candidates, class_columns)
    metadata = [
        x for x in types if normalize_column_name(x) in (*ID_COLUMNS, *SPLIT_COLUMNS, "status")
    ]
    return (
        image,
        captions,
        [*dict.fromkeys([*captions, *metadata, *columns.find_features(types).values()])],
    )


def _list_rows(listing: ExampleListing, shard: _ShardContent, shard_split: str | None) -> None:
    cells = _decode_classes(shard.cells, shard.schema, listing.options.columns)
    row_count = sum(count for _, count in shard.blocks)
    # A name from a unique id, unlike one from the row index, keeps its split when rows are added.
    id_columns = (cells[x] for x in cells if normalize_column_name(x) in ID_COLUMNS)
    ids = next((x for x in id_columns if len({*map(str, x)}) == row_count > 1), range(row_count))
    split_cells = {
        key: cells[x] for x in cells if (key := normalize_column_name(x)) in SPLIT_COLUMNS
    }
    feature_columns = listing.find_features(shard.schema.names)
    locations = (block._replace(row=row) for block, count in shard.blocks for row in range(count))
    for i, location in enumerate(locations):
        name = f"{location.file}:{ids[i]}"
        if "status" in cells and str(cells["status"][i]).startswith("failed_to"):
            listing.file_report.add_files("rows that img2dataset failed to fetch", [name])
            continue
        captions = (text for x in shard.caption_columns for text in to_captions(cells[x][i], name))
        split = split_cells and get_declared_split(
            {x: split_cells[x][i] for x in split_cells}, name
        )
        features = {
            feature: to_json_value(shard.cells[column][i])
            if column in cells
            else location.with_column(column)
            for feature, column in feature_columns.items()
        }
        listing.add_example(name, captions, split or shard_split, location, features)


def _read_parquet(store: FileStore, name: str, columns: ColumnSelection) -> _ShardContent:
    with store.open_file(name) as stream:
        reader = pq.ParquetFile(stream)
        image, caption_columns, selected = _select_columns(name, reader.schema_arrow, columns)
        cells = reader.read(selected).to_pydict()
    blocks = [
        (RecordLocation(name, f"parquet:{image}", index, group.total_byte_size), group.num_rows)
        for index, group in enumerate(map(reader.metadata.row_group, range(reader.num_row_groups)))
    ]
    return _ShardContent(reader.schema_arrow, blocks, cells, caption_columns)


def _read_arrow(store: FileStore, name: str, columns: ColumnSelection) -> _ShardContent:
    """Reads an IPC stream, as `datasets` saves it, or an IPC file."""
    blocks, cells = [], collections.defaultdict[str, list](list)
    with store.open_file(name) as stream:
        _seek_arrow_stream(stream)
        messages = pa.ipc.MessageReader.open_stream(stream)
        schema = pa.ipc.read_schema(messages.read_next_message())
        image, caption_columns, selected = _select_columns(name, schema, columns)
        start = stream.tell()
        for message in messages:
            batch, end = pa.ipc.read_record_batch(message, schema), stream.tell()
            blocks.append((RecordLocation(name, f"arrow:{image}", start, end - start), len(batch)))
            for column, values in batch.select(selected).to_pydict().items():
                cells[column] += values
            start = end
    return _ShardContent(schema, blocks, dict(cells), caption_columns)


def list_shard(store: FileStore, listing: ExampleListing, name: str, split: str | None) -> None:
    read_shard = _read_arrow if name.lower().endswith(".arrow") else _read_parquet
    with _convert_read_errors(name):
        _list_rows(
            listing, call_with_retry(read_shard, store, name, listing.options.columns), split
        )
