"""Parquet, WebDataset, COCO, CelebA-HQ, TensorFlow Datasets and buckets."""

import io
import json
import os
import pickle
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.layouts import make_tar
from tests.helpers import COLORS, get_captions_by_color, make_solid_png, write_files
from ufc_jax import UserError, read_dataset

EXPECTED = {color: (color,) for color in COLORS}


def make_parquet(colors, metadata=None, **columns):
    images = [{"bytes": make_solid_png(color), "path": None} for color in colors]
    table = pa.table({"image": images, **(columns or {"caption": list(colors)})}, metadata=metadata)
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=3)
    return file.getvalue()


def make_shard(*colors):
    return make_tar(
        member
        for i, color in enumerate(colors)
        for member in [(f"./{i}.png", make_solid_png(color)), (f"./{i}.txt", color.encode())]
    )


def test_single_parquet_file(tmp_path):
    write_files(tmp_path, {"test.parquet": make_parquet(COLORS)})
    assert get_captions_by_color(read_dataset(tmp_path / "test.parquet")) == EXPECTED


def test_parquet_splits_come_from_file_names(tmp_path):
    files = {
        "data/train-00000-of-00001.parquet": make_parquet(
            ["red"], captions=[["a", "b"]], url=["x"]
        ),
        "data/validation-00000-of-00001.parquet": make_parquet(
            ["blue"], captions=[[None]], url=["x"]
        ),
    }
    assert get_captions_by_color(read_dataset(write_files(tmp_path, files), "train")) == {
        "red": ("a", "b")
    }
    assert get_captions_by_color(read_dataset(tmp_path, "val")) == {"blue": ()}
    with pytest.raises(UserError, match="no split 'test'"):
        read_dataset(tmp_path, "test")


def test_parquet_class_indices_become_names(tmp_path):
    info = {"info": {"features": {"label": {"names": ["blue", "red"], "_type": "ClassLabel"}}}}
    content = make_parquet(["red", "blue"], {"huggingface": json.dumps(info)}, label=[1, 0])
    dataset = read_dataset(write_files(tmp_path, {"a.parquet": content}))
    assert get_captions_by_color(dataset) == {"red": ("red",), "blue": ("blue",)}


def test_webdataset_keys_may_repeat_across_shards(tmp_path):
    files = {"train-0.tar": make_shard("red", "green"), "test-0.tar": make_shard("blue", "yellow")}
    assert get_captions_by_color(read_dataset(write_files(tmp_path, files))) == EXPECTED
    assert get_captions_by_color(read_dataset(tmp_path, "test")).keys() == {"blue", "yellow"}


def test_duplicate_key_in_a_shard_is_skipped(tmp_path):
    members = [
        ("0.png", make_solid_png("red")),
        ("0.txt", b"red"),
        ("0.png", make_solid_png("blue")),
    ]
    dataset = read_dataset(write_files(tmp_path, {"a.tar": make_tar(members)}))
    assert (len(dataset), len(dataset.skipped)) == (0, 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", make_parquet(COLORS)[:-9]),
        ("a.tar", make_shard(*COLORS)[:2048]),
        ("a.tar", make_shard("red")[:530]),
    ],
    ids=["parquet", "tar between members", "tar inside a member"],
)
def test_truncated_shard_raises(tmp_path, name, content):
    with pytest.raises(UserError, match=f"{name} is not a complete"):
        read_dataset(write_files(tmp_path, {name: content}))


def test_coco_layout(tmp_path):
    def make_annotations(images, captions):
        return json.dumps(
            {
                "images": [{"id": i, "file_name": name} for i, name in images.items()],
                "annotations": [{"image_id": i, "caption": text} for i, text in captions],
            }
        )

    captions = [(7, "blue\n"), (3, "red"), (9, "lost"), (3, "very red")]
    files = {
        "annotations/captions_train2017.json": make_annotations(
            {3: "a.png", 7: "b.png", 9: "c.png"}, captions
        ),
        "annotations/captions_val2017.json": make_annotations({3: "a.png"}, [(3, "green")]),
        "annotations/captions_train2014.json": make_annotations(
            {1: "z.png"}, [(1, "not unpacked")]
        ),
        "train2017/a.png": make_solid_png("red"),
        "train2017/b.png": make_solid_png("blue"),
        "val2017/a.png": make_solid_png("green"),
    }
    train = read_dataset(write_files(tmp_path, files), "train")
    assert get_captions_by_color(train) == {"red": ("red", "very red"), "blue": ("blue",)}
    assert (len(train.skipped), len(train.notes)) == (1, 1)
    assert get_captions_by_color(read_dataset(tmp_path, "validation")) == {"green": ("green",)}


def write_celeba(directory, image_directory, captions, test_list):
    files = {"train/filenames.pickle": pickle.dumps(["0"]), "test/filenames.pickle": test_list}
    for i, color in enumerate(["red", "blue"]):
        files |= {
            f"{image_directory}/{i}.jpg": make_solid_png(color),
            f"{captions}/{i}.txt": f"{color}\nface\n",
        }
    return write_files(directory, files | {"sketch/0.jpg": make_solid_png("green")})


@pytest.mark.parametrize(
    "directories", [("image/images", "text/celeba-caption"), ("CelebA-HQ-img", "celeba_caption")]
)
def test_celeba_layout(tmp_path, directories):
    write_celeba(tmp_path, *directories, pickle.dumps([1]))
    assert get_captions_by_color(read_dataset(tmp_path)) == {
        "red": ("red", "face"),
        "blue": ("blue", "face"),
    }
    assert get_captions_by_color(read_dataset(tmp_path, "test")).keys() == {"blue"}


def test_pickled_list_runs_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_celeba(tmp_path, "images", "celeba-caption", pickle.dumps(DirectoryCreator()))
    with pytest.raises(UserError, match="not a plain list"):
        read_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def build_tfds(directory, monkeypatch, features, rows_by_split):
    """Prepares tfds://cards in `directory`, without network access."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(directory))

    class Cards(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {split: enumerate(rows) for split, rows in rows_by_split.items()}

        _generate_examples = staticmethod(enumerate)

    directory.mkdir(exist_ok=True)
    Cards.pkg_dir_path = tfds.core.Path(directory)
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder = Cards(data_dir=directory, file_format="array_record")
    builder.download_and_prepare(download_config=download_config)
    return directory / "cards/1.0.0"


@pytest.fixture
def tfds_directory(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    features = {
        "image": tfds.features.Image(),
        "depth": tfds.features.Image(),
        "label": tfds.features.ClassLabel(names=list(COLORS)),
        "captions": tfds.features.Sequence({"text": tfds.features.Text()}),
    }
    rows = [
        {
            "image": Image.new("RGB", (12, 16), rgb),
            "depth": Image.new("RGB", (12, 16), rgb[:1] * 3),
            "label": color,
            "captions": [{"text": f"a {color} card"}],
        }
        for color, rgb in COLORS.items()
    ]
    return build_tfds(tmp_path, monkeypatch, features, {"train": rows[:3], "test": rows[3:]})


def test_tfds_captions_labels_and_features(tfds_directory):
    assert get_captions_by_color(read_dataset("tfds://cards")) == {
        color: (f"a {color} card",) for color in COLORS
    }
    labeled = read_dataset("tfds://cards:1.0.0", "test", caption_column="label")
    assert get_captions_by_color(labeled) == {"yellow": ("yellow",)}
    (guided,) = read_dataset("tfds://cards", "test", guide="depth")
    assert guided.guide.image.getpixel((0, 0)) == COLORS["yellow"][:1] * 3
    (example,) = read_dataset("tfds://cards", "test", columns=("label", "captions/text", "depth"))
    assert example.features.pop("depth").read() == guided.guide.read()
    assert example.features == {"label": 3, "captions/text": ["a yellow card"]}
    with pytest.raises(UserError, match="tfds build mnist"):
        read_dataset("tfds://mnist")


def test_tfds_caltech_birds_layout(tmp_path, monkeypatch):
    """Its `label` has numbers as class names. The species is in `label_name`."""
    import tensorflow_datasets as tfds

    features = {
        "image": tfds.features.Image(),
        "image/filename": tfds.features.Text(),
        "label": tfds.features.ClassLabel(num_classes=200),
        "label_name": tfds.features.Text(),
        "bbox": tfds.features.BBoxFeature(),
        "segmentation_mask": tfds.features.Image(shape=(None, None, 1)),
    }
    row = {
        "image": Image.new("RGB", (12, 16), COLORS["red"]),
        "image/filename": "Cardinal_0001.jpg",
        "label": 16,
        "label_name": "017.Cardinal",
        "bbox": tfds.features.BBox(0.0, 0.25, 0.5, 1.0),
        "segmentation_mask": Image.new("L", (12, 16)),
    }
    build_tfds(tmp_path / "numbered", monkeypatch, features, {"train": [row]})
    (example,) = read_dataset("tfds://cards", columns=("label", "bbox"))
    assert example.captions == ("017.Cardinal",)
    assert example.features == {"label": 16, "bbox": [0.0, 0.25, 0.5, 1.0]}

    features["label"] = tfds.features.ClassLabel(names=[f"species {i}" for i in range(200)])
    del features["label_name"], row["label_name"]
    build_tfds(tmp_path / "named", monkeypatch, features, {"train": [row]})
    assert get_captions_by_color(read_dataset("tfds://cards")) == {"red": ("species 16",)}


def test_tfrecord_files_need_no_tensorflow(tfds_directory):
    from array_record.python.array_record_module import ArrayRecordReader

    for path in list(tfds_directory.glob("*.array_record-*")):
        records = ArrayRecordReader(str(path)).read_all()
        framed = (struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
        path.with_name(path.name.replace("array_record", "tfrecord")).write_bytes(b"".join(framed))
        path.unlink()
    assert get_captions_by_color(read_dataset("tfds://cards", caption_column="label")) == EXPECTED


def test_tfds_features_import_nothing(tfds_directory):
    path = tfds_directory / "features.json"
    path.write_text(
        path.read_text().replace("tensorflow_datasets.core.features.text_feature", "this")
    )
    with pytest.raises(UserError, match="not one of TFDS's"):
        read_dataset("tfds://cards")


@pytest.mark.parametrize(
    "files",
    [
        {"a.parquet": make_parquet(COLORS)},
        {"a.tar": make_shard(*COLORS)},
        {f"{color}/1.png": make_solid_png(color) for color in COLORS},
    ],
)
def test_data_is_read_from_a_bucket(files, bucket):
    bucket().pipe({f"gs://bucket/data/{name}": content for name, content in files.items()})
    assert get_captions_by_color(read_dataset("gs://bucket/data/")) == EXPECTED
