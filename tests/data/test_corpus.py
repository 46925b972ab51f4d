import hashlib
import json
import os
import shutil

import pytest
from PIL import Image

import ufc_jax
from tests.helpers import encode_image, make_smoke_config, make_solid_png, write_files
from ufc_jax.data import indexing
from ufc_jax.data.corpus import Corpus
from ufc_jax.errors import UserError
from ufc_jax.storage.files import compute_fingerprint

RED, BLUE = (encode_image(Image.new("RGB", (4, 4), color), "BMP") for color in ("red", "blue"))


@pytest.fixture
def data(tmp_path):
    return write_files(
        tmp_path / "data",
        {f"{i}.{k}": v for i in range(20) for k, v in [("bmp", RED), ("txt", "red")]},
    )


def make_corpus(data, **settings):
    (data.parent / "run").mkdir(exist_ok=True)
    return Corpus(make_smoke_config({"data.path": data} | settings).data, data.parent / "run")


@pytest.mark.parametrize(
    "change",
    [{"3.bmp": BLUE}, {"3.txt": "rot"}, {"new.png": make_solid_png("red"), "new.txt": "red"}],
)
def test_content_change_changes_the_fingerprint(data, change):
    before = make_corpus(data).fingerprint
    write_files(data, change)
    os.utime(data / next(iter(change)), (1, 1))
    assert make_corpus(data).fingerprint != before


def test_copy_with_new_timestamps_has_the_same_fingerprint(data):
    copy = shutil.copytree(data, data.parent / "moved", copy_function=shutil.copy)
    assert make_corpus(copy).fingerprint == make_corpus(data).fingerprint


def test_unchanged_data_is_not_indexed_again(data, monkeypatch):
    before = make_corpus(data).fingerprint
    monkeypatch.delattr(indexing.IndexBuilder, "build_index")
    assert make_corpus(data).fingerprint == before


def test_unreadable_files_are_listed_and_raise_above_the_limit(data):
    corpus = make_corpus(write_files(data, {"3.bmp": b""}))
    assert len(corpus.get_split("train")) + len(corpus.get_split("validation")) == 19
    assert "3.bmp" in (data.parent / "run/data/problems.txt").read_text()
    with pytest.raises(UserError, match=r"3 of 20 examples .* data\.max_unreadable"):
        make_corpus(write_files(data, {"4.bmp": b"", "5.bmp": b""}))


def write_stage_record(data, fingerprint):
    """Simulates a stage that has a checkpoint, trained on data with `fingerprint`."""
    record = json.dumps({"format": 1, "sources": {"data": fingerprint}})
    write_files(data.parent / "run/toy", {"stage.json": record, "checkpoints/1/x": ""})


def test_changes_are_described_and_exclude_outputs(data):
    write_stage_record(data, before := make_corpus(data).fingerprint)
    write_files(data, {"inspect.png": BLUE, "runs/a/.ufc_jax.lock": "", "runs/a/sheet.png": BLUE})
    assert make_corpus(write_files(data, {"README.md": "Mine"})).fingerprint == before
    (data / "7.bmp").unlink()
    changes = make_corpus(
        write_files(data, {"3.txt": "rot", "new.bmp": BLUE, "new.txt": "blue"})
    ).describe_changes()
    assert (
        changes == "changed or in another split: 3.bmp; removed or unreadable: 7.bmp; new: new.bmp"
    )
    assert "README.md" in (data.parent / "run/data/account.txt").read_text()


@pytest.mark.parametrize("directory", ["train", "test_set"])
def test_run_of_format_1_keeps_its_original_splits(tmp_path, directory):
    """0.1.0 did not recognize "test_set", and held out duplicate images by name."""
    names = sorted(f"{x}/{i}.bmp" for x in {"train", directory} for i in range(30))
    data = write_files(
        tmp_path / "data", dict.fromkeys(names, RED) | {x[:-3] + "txt": "red" for x in names}
    )
    splits = [
        "validation" if hashlib.sha256(x.encode()).digest()[0] < 64 else "train" for x in names
    ]
    headers = (
        json.dumps([x, split, ["red"]]).encode() for x, split in zip(names, splits, strict=True)
    )
    digests = "".join(hashlib.sha256(x + RED).hexdigest()[:16] for x in headers)
    write_stage_record(
        data,
        stored_fingerprint := compute_fingerprint(hashlib.sha256(digests.encode()).hexdigest()),
    )
    if directory == "test_set":
        survey = {
            "survey.json": json.dumps({"fingerprint": stored_fingerprint}),
            "000000.json": json.dumps([digests, {}]),
        }
        write_files(tmp_path / "run/data/0123", survey)
    for _ in range(2):
        resumed = make_corpus(data, **{"data.held_out": 0.25})
        assert (
            resumed.fingerprint == stored_fingerprint
            and [x.split for x in resumed.dataset] == splits
        )
    assert (
        make_corpus(write_files(data, {"train/3.bmp": BLUE}), **{"data.held_out": 0.25}).fingerprint
        != stored_fingerprint
    )


@pytest.mark.parametrize("workdir", [".", "..", "shots"])
def test_workdir_that_contains_the_data_raises(data, workdir):
    before = {*write_files(data, {"shots/a.bmp": RED}).parent.rglob("*")}
    with pytest.raises(UserError, match="Use a separate directory"):
        ufc_jax.train(make_smoke_config(), data / workdir, data)
    assert {*data.parent.rglob("*")} == before
