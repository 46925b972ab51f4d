"""Prepared TensorFlow Datasets, in ArrayRecord or TFRecord files. TensorFlow is not needed."""

import os
import posixpath
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import fsspec
import numpy as np

from ufc_jax.data.decoding import decode_text, decode_unicode
from ufc_jax.data.file_store import FileStore, RecordLocation
from ufc_jax.data.file_tree import FileSet
from ufc_jax.data.listing import ExampleListing, ListingPlan
from ufc_jax.data.splits import find_split_in_path
from ufc_jax.errors import UserError

FILE_FORMATS = ("array_record", "tfrecord")
SHARD_NAME = re.compile(r".+-(?P<split>\w+)\.(?P<format>array_record|tfrecord)-\d+-of-\d+")

FeatureShape = list[int]  # with -1 for a variable length


def find_prepared_directory(name: str) -> str:
    """Finds the newest version of NAME[/CONFIG][:VERSION] in TFDS_DATA_DIR, without downloading."""
    data_directory = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    filesystem, root = fsspec.core.url_to_fs(data_directory)
    base, _, version = name.partition(":")
    for config in ("", "*/"):
        infos = filesystem.glob(f"{root}/{base}/{config}{version or '*.*.*'}/dataset_info.json")
        directories = [*map(posixpath.dirname, infos)]
        if len(configs := {*map(posixpath.dirname, directories)}) > 1:
            choices = sorted(f"tfds://{base}/{posixpath.basename(path)}" for path in configs)
            raise UserError(f"tfds://{name} has several configs. Use one of {choices}.")
        if directories:
            newest = max(
                directories, key=lambda x: [*map(int, re.findall(r"\d+", posixpath.basename(x)))]
            )
            return filesystem.unstrip_protocol(newest)
    raise UserError(
        f"{name} is not in {data_directory}. Run `tfds build {name}`, or set TFDS_DATA_DIR."
    )


@lru_cache(maxsize=64)
def _open_array_record(store: FileStore, file: str, file_size: int) -> Any:
    """`file_size` is only a cache key, so that a rewritten file is opened again."""
    from array_record.python.array_record_module import ArrayRecordReader

    path = store.filesystem.unstrip_protocol(store.get_path(file)).removeprefix("file://")
    return ArrayRecordReader(path, options="readahead_buffer_size:0")


def _locate_records(store: FileStore, shard: RecordLocation) -> Iterator[RecordLocation]:
    if shard.reader.startswith("array_record"):
        count = _open_array_record(store, shard.file, shard.size).num_records()
        yield from (shard._replace(row=row) for row in range(count))
        return
    # A TFRecord is its length (8 bytes), a checksum (4), the data, and another checksum (4).
    with store.open_file(shard.file) as stream:
        while len(header := stream.read(12)) == 12:
            (size,) = struct.unpack("<Q", header[:8])
            yield shard._replace(start=stream.tell(), size=size)
            stream.seek(size + 4, os.SEEK_CUR)


def _read_values(store: FileStore, location: RecordLocation, key: str, name: str) -> list[Any]:
    """Returns the flattened values of the feature `key` in one `tf.train.Example`."""
    from tensorflow_datasets.proto import tf_example_pb2

    if location.reader.startswith("array_record"):
        (record,) = _open_array_record(store, location.file, location.size).read([location.row])
    else:
        record = store.read(location, name)
    feature = tf_example_pb2.Example.FromString(record).features.feature[key]
    return [*feature.bytes_list.value, *feature.int64_list.value, *feature.float_list.value]


def read_image(store: FileStore, location: RecordLocation, name: str) -> bytes:
    return next(iter(_read_values(store, location, location.reader.partition(":")[2], name)), b"")


def plan_tfds(
    files: FileSet, names: list[str], listing: ExampleListing
) -> tuple[ListingPlan, list[str]]:
    """Returns the plan, and the files that it uses."""
    import tensorflow_datasets as tfds  # The import takes seconds.
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # Otherwise TFDS queries Google's bucket for every data set.
    description = decode_text(files.read("features.json"), "features.json")
    for class_name in re.findall(r'"(?:pythonClassName|type)":\s*"(\w+\.[^"]*)"', description):
        if not class_name.startswith("tensorflow_datasets.core.features."):  # TFDS would import it.
            raise UserError(
                f"features.json names the class {class_name}, which is not one of TFDS's."
            )
    directory = files.store.filesystem.unstrip_protocol(files.store.root).removeprefix("file://")
    types, shapes = dict[str, Any](), dict[str, FeatureShape]()

    def visit_feature(feature: Any, key: str, shape: FeatureShape) -> None:
        if isinstance(feature, tfds.features.Sequence):
            visit_feature(feature.feature, key, [*shape, -1])
        elif isinstance(feature, tfds.features.FeaturesDict):
            for name, child in feature.items():
                visit_feature(child, f"{key}/{name}".lstrip("/"), shape)
        else:
            types[key], shapes[key] = feature, [*shape, *(size or -1 for size in feature.shape)]

    visit_feature(tfds.features.FeatureConnector.from_config(directory), "", [])
    columns = listing.options.columns
    images = [key for key, kind in types.items() if isinstance(kind, tfds.features.Image)]
    if not (image := columns.find_image_column(images)):
        raise columns.make_image_column_error("The data set", [*types])
    labels = {
        key: kind for key, kind in types.items() if isinstance(kind, tfds.features.ClassLabel)
    }
    strings = [key for key, kind in types.items() if kind.np_dtype in (np.object_, np.str_)]
    # The column name of "captions/text" is "text", unless the user has given the full key.
    keys = {
        key if columns.caption == key else key.split("/")[-1]: key for key in [*strings, *labels]
    }
    class_columns = [name for name, key in keys.items() if key in labels]
    caption_keys = map(
        keys.__getitem__, columns.find_caption_columns("The data set", [*keys], class_columns)
    )
    caption_classes = {key: labels[key].names if key in labels else None for key in caption_keys}
    feature_specs = {
        feature: (key, None if key in images else shapes[key])
        for feature, key in listing.find_features(types).items()
    }
    splits = {
        RecordLocation(
            match[0], f"{match['format']}:{image}", size=files.get_size(match[0])
        ): find_split_in_path(match["split"])
        for match in filter(None, map(SHARD_NAME.fullmatch, names))
    }
    tasks = (
        ("tfds", [shard, split, caption_classes, feature_specs]) for shard, split in splits.items()
    )
    shards = [shard.file for shard in splits]
    metadata = [x for x in names if x.endswith((".labels.txt", "features.json", "metadata.json"))]
    return ListingPlan("TensorFlow Datasets", shards[0], tasks), shards + metadata


def list_tfds(
    store: FileStore,
    listing: ExampleListing,
    shard: list,
    split: str | None,
    caption_classes: dict[str, list[str] | None],
    feature_specs: dict[str, tuple[str, FeatureShape | None]],
) -> None:
    """Lists the examples in one shard.

    `caption_classes` maps each caption key to its class names, or to None if it is text.
    `feature_specs` maps each requested feature to its key and shape, which is None for an image.
    """
    encoding = listing.options.encoding

    def read_captions(location: RecordLocation, name: str) -> Iterator[str]:
        for key, class_names in caption_classes.items():
            for value in _read_values(store, location, key, name):
                if class_names is None:
                    yield decode_unicode(value, name, encoding)
                elif value >= 0:
                    yield class_names[value]

    def read_feature(location: RecordLocation, key: str, shape: FeatureShape | None) -> Any:
        if shape is None:
            return location.with_column(key)
        values = [
            value.decode(encoding or "utf-8", "replace") if isinstance(value, bytes) else value
            for value in _read_values(store, location, key, location.file)
        ]
        try:
            return np.array(values, object).reshape(shape).tolist()
        except ValueError:  # The feature is ragged or absent.
            return values or None

    for index, location in enumerate(_locate_records(store, RecordLocation(*shard))):
        name = f"{location.file}:{index}"
        features = {
            feature: read_feature(location, *spec) for feature, spec in feature_specs.items()
        }
        listing.add_example(name, read_captions(location, name), split, location, features)
