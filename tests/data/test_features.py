"""Requested columns reach `Example.features` in every layout."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest

from tests.data.layouts import make_parquet, make_tar
from tests.helpers import make_smoke_config, make_solid_png, write_files
from ufc_jax import UserError, read_dataset
from ufc_jax.data.corpus import Corpus

FEATURES = {"red": {"label": 3, "price": 12.5}, "blue": {"label": 0, "price": 8}}
IMAGE_FILES = {f"{color}.png": make_solid_png(color) for color in FEATURES}
CAPTION_FILES = {f"{color}.txt": color for color in FEATURES}
ROWS = [
    {"image": make_solid_png(color), "text": color, **values} for color, values in FEATURES.items()
]
TABLE_ROWS = [row | {"image": f"{row['text']}.png"} for row in ROWS]
JSON_FILES = {f"{color}.json": json.dumps(values) for color, values in FEATURES.items()}


def make_arrow(rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


FEATURE_LAYOUTS = {
    "memory": ROWS,
    "parquet": {"a.parquet": make_parquet(ROWS)},
    "arrow": {"a.arrow": make_arrow(ROWS)},
    "csv": IMAGE_FILES
    | {"a.csv": "image,text,Label,Price\nred.png,red,3,12.50\nblue.png,blue,0,8"},
    "jsonl": IMAGE_FILES | {"a.jsonl": "\n".join(map(json.dumps, TABLE_ROWS))},
    "parquet table": IMAGE_FILES | {"a.parquet": make_parquet(TABLE_ROWS)},
    "json files": IMAGE_FILES | CAPTION_FILES | JSON_FILES,
    "webdataset": {"a.tar": make_tar(IMAGE_FILES | CAPTION_FILES | JSON_FILES)},
}


def read_layout(directory, data, **options):
    return read_dataset(write_files(directory, data) if isinstance(data, dict) else data, **options)


@pytest.mark.parametrize("layout", FEATURE_LAYOUTS)
def test_requested_columns_are_read_and_missing_ones_raise(tmp_path, layout):
    data = FEATURE_LAYOUTS[layout]
    dataset = read_layout(tmp_path, data, columns=("price", "label"))
    assert {example.captions[0]: example.features for example in dataset} == FEATURES
    assert all(type(example.features["label"]) is int for example in dataset)
    assert read_dataset(dataset, columns=("label",))[0].features.keys() == {"label"}
    assert read_layout(tmp_path, data)[0].features == {}
    with pytest.raises(UserError, match=r"'weight'.* columns are .*'label', .*'price'"):
        read_layout(tmp_path, data, columns=("weight",))


@pytest.mark.parametrize(
    ("files", "captions", "label"),
    [
        ({"cat/a.png": make_solid_png("red")}, ("cat",), "cat"),
        ({"cat/a.png": make_solid_png("red"), "cat/a.txt": "a tabby"}, ("a tabby",), "cat"),
        ({"a.tar": make_tar({"a.png": make_solid_png("red"), "a.cls": "7\n"})}, (), 7),
        ({"a.png": make_solid_png("red"), "a.csv": "image,label\na.png,007"}, ("007",), "007"),
    ],
)
def test_label_comes_from_a_directory_or_a_member(tmp_path, files, captions, label):
    (example,) = read_layout(tmp_path, files, columns=("label",))
    assert (example.captions, example.features) == (captions, {"label": label})


def test_class_label_is_an_index_as_a_feature_and_a_name_as_a_caption(tmp_path):
    info = {"info": {"features": {"label": {"names": ["cat", "dog"]}}}}
    columns = {"image": [make_solid_png("red")], "label": [1]}
    table = pa.table(columns, metadata={"huggingface": json.dumps(info)})
    pa.parquet.write_table(table, tmp_path / "a.parquet")
    (example,) = read_dataset(tmp_path, columns=("label",))
    assert (example.captions, example.features) == (("dog",), {"label": 1})


@pytest.mark.parametrize(
    "data",
    [
        [{"image": make_solid_png("red"), "style": make_solid_png("blue")}],
        {
            "a.parquet": make_parquet(
                [{"image": make_solid_png("red"), "style": make_solid_png("blue")}]
            )
        },
        {
            "a.tar": make_tar(
                {"a.png": make_solid_png("red"), "a.style.png": make_solid_png("blue")}
            )
        },
        {"a.png": make_solid_png("red"), "style/a.png": make_solid_png("blue")},
        IMAGE_FILES | {"a.csv": "image,style\nred.png,blue.png"},
    ],
)
def test_image_column_is_an_example(tmp_path, data):
    dataset = read_layout(tmp_path, data, columns=("style",))
    (example,) = dataset
    assert (example.read(), example.features["style"].read()) == (
        make_solid_png("red"),
        make_solid_png("blue"),
    )
    assert dataset.with_mirrored_copies()[1].features["style"].is_mirrored


def test_arrays_become_lists_and_examples_without_a_value_are_skipped():
    rows = [{"image": make_solid_png("red"), "size": x} for x in (np.int8([1, 2]), None, np.nan)]
    dataset = read_dataset(rows, columns=("size",))
    assert [example.features for example in dataset] == [{"size": [1, 2]}]
    assert len(dataset.skipped) == 2 and "no value in the column 'size'" in dataset.skipped[0]


@pytest.mark.parametrize(("cell", "expected"), [("N/A", [2.5]), ("ask", ["ask", "2.5"])])
def test_csv_column_is_numeric_unless_a_cell_is_text(tmp_path, cell, expected):
    files = IMAGE_FILES | {"a.csv": f"image,price\nblue.png,{cell}\nred.png,2.5"}
    dataset = read_layout(tmp_path, files, columns=("price",))
    assert [example.features["price"] for example in dataset] == expected


def test_only_requested_columns_change_the_fingerprint(tmp_path):
    def get_fingerprint(price, columns):
        rows = [row | {"price": price} for row in ROWS]
        return Corpus(make_smoke_config().data, tmp_path, rows, columns=columns).fingerprint

    assert get_fingerprint(1, ()) == get_fingerprint(2, ())
    assert get_fingerprint(1, ()) != get_fingerprint(1, ["price"]) != get_fingerprint(2, ["price"])
