import json
import unicodedata

import pytest

from tests.helpers import (
    encode_image,
    get_captions_by_color,
    make_noise_image,
    make_solid_png,
    write_files,
)
from ufc_jax import UserError, read_dataset

RED, BLUE, GREEN = map(make_solid_png, ("red", "blue", "green"))
EXPECTED = {"red": ("red",), "blue": ("blue",)}


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": RED, "a.txt": "red", "b.png": BLUE, "b.txt": "blue\r\n\r\n"},
        {"A.PNG": RED, "a.TXT": "red", "b.v2.png": BLUE, "b.v2.png.txt": "blue"},
        {"x/1.png": RED, "x/1.txt": "red", "y/1.png": BLUE, "y/1.txt": "blue"},
        {
            "images/1.png": RED,
            "captions/1.txt": "red",
            "images/2.png": BLUE,
            "captions/2.txt": "blue",
        },
        {
            "é.png": RED,
            unicodedata.normalize("NFD", "é.txt"): "red",
            "[b].png": BLUE,
            "[b].txt": "blue",
        },
        {"a.png": RED, "a.json": json.dumps({"caption": "red"}), "b.png": BLUE, "b.txt": "blue"},
        {"red/1.png": RED, "blue/1.png": BLUE, "README.txt": "my photos"},
        {"set/train/red/1.png": RED, "set/val/blue/1.png": BLUE},
        {"red/1.png": RED, "blue/1.png": BLUE, "__MACOSX/red/._1.png": b"", ".cache/c.png": GREEN},
        {"red/1.png": RED, "blue/1.png": BLUE, "run/.ufc_jax.lock": b"", "run/sheet.png": GREEN},
    ],
)
def test_each_image_is_paired_with_its_caption(tmp_path, files):
    dataset = read_dataset(write_files(tmp_path, files))
    assert get_captions_by_color(dataset) == EXPECTED
    assert not dataset.skipped


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("红色连衣裙", "gbk"),
        ("红色连衣裙", "utf-16"),
        ("women’s dress", "cp1252"),
        ("猫", "utf-8-sig"),
    ],
)
def test_caption_file_encodings(tmp_path, text, encoding):
    write_files(tmp_path, {"a.png": RED, "a.txt": text.encode(encoding)})
    assert read_dataset(tmp_path)[0].captions == (text,)


def test_generic_directory_is_not_a_class(tmp_path):
    assert get_captions_by_color(read_dataset(write_files(tmp_path, {"images/a.png": RED}))) == {
        "red": ()
    }


def test_train_is_a_class_beside_car_and_a_split_beside_test(tmp_path):
    classes = read_dataset(write_files(tmp_path / "a", {"train/1.png": RED, "car/1.png": BLUE}))
    assert get_captions_by_color(classes) == {"red": ("train",), "blue": ("car",)}
    splits = write_files(tmp_path / "b", {"train/1.png": RED, "test/1.png": BLUE})
    assert get_captions_by_color(read_dataset(splits, "test")) == {"blue": ()}


def test_ambiguous_caption_file_is_paired_with_no_image(tmp_path):
    files = {"a.png": RED, "a.webp": BLUE, "a.txt": "red", "b.png": GREEN, "b.txt": "green"}
    with pytest.raises(UserError, match=r"a.txt could belong to any of \['a.png', 'a.webp'\]"):
        read_dataset(write_files(tmp_path, files))
    dataset = read_dataset(tmp_path, unmatched="skip")
    assert get_captions_by_color(dataset) == {"green": ("green",)}
    assert len(dataset.skipped) == 2


def test_unreadable_files_are_skipped_without_shifting_captions(tmp_path):
    files = {"a.png": RED[:40], "b.png": RED, "c.png": GREEN, "d.png": BLUE}
    texts = {
        "a.txt": "cut",
        "b.txt": "red",
        "c.txt": "x" * 2_000_000,
        "d.txt": "blue",
        "e.txt": "?",
    }
    dataset = read_dataset(write_files(tmp_path, files | texts))
    assert get_captions_by_color(dataset) == EXPECTED
    assert sorted(problem[:5] for problem in dataset.skipped) == ["a.png", "c.txt"]
    assert dataset.notes == ["e.txt has no image of the same name."]


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_files(tmp_path, {"elsewhere/1.png": RED, "blob": BLUE, "data/blue/.keep": ""})
    (tmp_path / "data/red").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/blue/1.png").symlink_to(tmp_path / "blob")
    (tmp_path / "data/blue/up").symlink_to(tmp_path / "data")
    (tmp_path / "data/blue/gone.png").symlink_to(tmp_path / "nothing")
    dataset = read_dataset(tmp_path / "data")
    assert get_captions_by_color(dataset) == EXPECTED
    assert len(dataset.skipped) == 1


def test_held_out_split_is_stable_when_data_is_added(tmp_path):
    def get_held_out_names():
        return {example.name for example in read_dataset(tmp_path, "validation")}

    first = {f"{i}.png": encode_image(make_noise_image(2, 2, i)) for i in range(400)}
    write_files(tmp_path, first)
    before = get_held_out_names()
    write_files(
        tmp_path, {f"{i}b.png": encode_image(make_noise_image(3, 2, i)) for i in range(100)}
    )
    assert 10 <= len(before) <= 30
    assert get_held_out_names() & first.keys() == before
    assert len(read_dataset(tmp_path, "train")) + len(get_held_out_names()) == 500


@pytest.mark.parametrize(
    ("files", "message"),
    [({"a.7z": b"7z"}, "Unpack a.7z"), ({"a.png": RED, "list.xlsx": b"PK"}, "metadata.csv"),
     ({"notes.txt": "hi"}, "contains no images")],
)  # fmt: skip
def test_unreadable_data_raises_with_advice(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_files(tmp_path, files))
