"""Every layout gives the same examples, and no stray file changes them silently."""

import json
import os
import pickle
import random

import pytest
from PIL import Image

from tests.data.layouts import (
    CAPTIONS,
    COLOR_NAMES,
    FLAT_IMAGES,
    LAYOUTS,
    SIDECAR_FILES,
    SPLIT_IMAGES,
    SPLITS,
    format_table,
    make_files,
    make_parquet,
    make_sample_files,
    make_tar,
    make_zip,
)
from tests.helpers import COLORS, encode_image, get_captions_by_color, make_solid_png, write_files
from ufc_jax import UserError, read_dataset

TRIAL_COUNT = int(os.environ.get("STRAYS", 8))  # for each layout
EXPECTED = {color: ((CAPTIONS[color],), SPLITS[color]) for color in COLOR_NAMES}
CLASS_FILES = make_files("{split}/{color}/1.png")
GRAY_PNG = encode_image(Image.new("L", (12, 16), 128))
STRAY_FILES = {
    "README.md": "# Mine",
    "LICENSE": "All rights reserved",
    "notes.txt": "ask before use",
    "todo.json": '{"done": false}',
    "prices.csv": "item,price\nmug,3\n",
    "old.csv": "image,caption\nred.png,wrong\n0.png,wrong\n",
    "old.jsonl": '{"file_name": "red.png", "text": "wrong"}\n',
    "picks.txt": "red.png\nblue.png\n",
    "captions.xlsx": b"PK",
    "backup.zip": make_zip({"a.png": GRAY_PNG, "a.txt": "wrong"}),
    "backup.tar": make_tar({"a.png": GRAY_PNG, "a.txt": "wrong"}),
    "backup.tar.gz": b"\x1f\x8b",
    "scores.parquet": make_parquet([{"score": 1.0}]),
    "cover.png": GRAY_PNG,
    "red.bmp": GRAY_PNG,
    "red-masklabel.png": GRAY_PNG,
    "scan": GRAY_PNG,
    "red.psd": b"8BPS",
    "red.npz": b"PK",
    "red.tags": "wrong",
    "red.xmp": "<x/>",
    "red.txt.bak": "wrong",
    "old/red.txt": "wrong",
    "masks/red.png": GRAY_PNG,
    "weights.pickle": pickle.dumps({"w": 1.5}),
    "inspect.png": GRAY_PNG,
    "Thumbs.db": b"\0",
    "empty.txt": "",
}


def get_examples_by_color(dataset):
    names = {value: name for name, value in COLORS.items()}
    actual = {names.get(x.image.getpixel((0, 0))): (x.captions, x.split) for x in dataset}
    assert len(actual) == len(dataset)
    return actual


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_examples(tmp_path, layout):
    dataset = read_dataset(write_files(tmp_path, LAYOUTS[layout]))
    assert get_examples_by_color(dataset) == EXPECTED and not dataset.skipped


@pytest.mark.parametrize("layout", [*LAYOUTS, "class directories"])
def test_stray_files_change_no_example_or_are_named_in_an_error(tmp_path, layout):
    """No stray file is a valid example or shard, since that would be indistinguishable."""
    files, rng = LAYOUTS.get(layout, CLASS_FILES), random.Random(f"{layout} {TRIAL_COUNT}")
    expected = get_examples_by_color(read_dataset(write_files(tmp_path / "clean", files)))
    directories = sorted({"", *(name[: name.rfind("/") + 1] for name in files)})
    suffixes = {name.rpartition(".")[2] for name in files}
    kinds = [
        x for x in STRAY_FILES if not (x.startswith("backup") and x.rpartition(".")[2] in suffixes)
    ]
    if files is CLASS_FILES:  # An image in any directory would be an example.
        kinds = [x for x in kinds if not x.endswith((".png", ".bmp")) or x == "inspect.png"]
    for trial, kind in enumerate(rng.sample(kinds, min(TRIAL_COUNT, len(kinds)))):
        selected = {kind, *rng.sample(kinds, trial % 3)}
        strays = {rng.choice(directories) + name: STRAY_FILES[name] for name in sorted(selected)}
        directory = write_files(tmp_path / str(trial), strays | files)
        try:
            assert get_examples_by_color(read_dataset(directory)) == expected, strays.keys()
        except UserError as error:
            assert any(name in str(error) for name in strays), (strays.keys(), error)
            assert (
                get_examples_by_color(
                    read_dataset(directory, ignore=",".join(f"/{x}" for x in strays))
                )
                == expected
            )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_caption_column_is_used_or_raises(tmp_path, layout):
    with pytest.raises(UserError, match=r"long_caption|caption_column"):
        read_dataset(write_files(tmp_path, LAYOUTS[layout]), caption_column="long_caption")
    dataset = read_dataset(tmp_path, caption_column="none", unmatched="skip")
    assert get_examples_by_color(dataset) == {color: ((), SPLITS[color]) for color in COLOR_NAMES}


@pytest.mark.parametrize(
    ("extra_files", "message", "options"),
    [
        (
            make_files("{split}/{color}.caption", str),
            ".caption caption files|.txt caption files",
            {"caption_column": "txt"},
        ),
        (
            {"metadata.csv": format_table("{color}.png,x", "file,text\n")},
            "metadata.csv",
            {"caption_column": "txt"},
        ),
        (
            make_files("{split}/{color}_mask.png", lambda _: GRAY_PNG),
            "red_mask.png",
            {"ignore": "*_mask.png"},
        ),
        ({"train/new.png": GRAY_PNG}, "new.png", {"unmatched": "skip"}),
        ({"0.tar": make_tar(make_sample_files(COLOR_NAMES))}, "0.tar", {"ignore": "*.{tar,zip}"}),
    ],
)
def test_error_names_the_files_and_the_setting_that_resolves_it(
    tmp_path, extra_files, message, options
):
    with pytest.raises(UserError, match=message) as error:
        read_dataset(write_files(tmp_path, SIDECAR_FILES | extra_files))
    assert f"data.{next(iter(options))}" in str(error.value)
    assert get_examples_by_color(read_dataset(tmp_path, **options)) == EXPECTED


@pytest.mark.parametrize(
    "captions",
    [
        make_files("{split}/{color}/1.json", lambda color: json.dumps({"blip": color})),
        make_files("{split}/{color}/1.blip", str),
        {"all.txt": "\n".join(COLOR_NAMES)},
        {"all.yaml": "red: a red thing"},
    ],
)
def test_unknown_caption_files_do_not_fall_back_to_directory_names(tmp_path, captions):
    with pytest.raises(UserError, match="caption_column"):
        read_dataset(write_files(tmp_path, CLASS_FILES | captions))
    expected = {color: (color,) for color in COLOR_NAMES}
    assert get_captions_by_color(read_dataset(tmp_path, caption_column="folder")) == expected
    if len(captions) > 1:
        assert get_captions_by_color(read_dataset(tmp_path, caption_column="blip")) == expected


@pytest.mark.parametrize(
    "masks",
    [
        make_files("masks/{color}.png"),
        make_files("shots/{color}_mask.png"),
        make_files("shots/{color}.depth.png"),
    ],
)
def test_masks_are_not_examples_in_uncaptioned_data(tmp_path, masks):
    with pytest.raises(UserError, match="look like masks"):
        read_dataset(write_files(tmp_path, FLAT_IMAGES | masks))
    assert {x.name for x in read_dataset(tmp_path, unmatched="skip")} == {*FLAT_IMAGES}


def test_bounding_boxes_are_not_captions(tmp_path):
    with pytest.raises(UserError, match="of numbers"):
        read_dataset(
            write_files(
                tmp_path,
                FLAT_IMAGES | make_files("labels/{color}.txt", lambda _: "0 0.5 0.5 0.2 0.3\n"),
            )
        )


def test_caption_of_a_missing_image_is_not_paired_across_classes(tmp_path):
    files = {
        "CUB/cat/2.png": make_solid_png("red"),
        "text/cat/2.txt": "red",
        "text/cat/1.txt": "gone",
    }
    with pytest.raises(UserError, match=r"no caption: CUB/dog/1\.png"):
        read_dataset(write_files(tmp_path, files | {"CUB/dog/1.png": make_solid_png("blue")}))


def test_file_report_counts_every_file_once(tmp_path):
    extra_files = {
        "README.md": "x",
        "a.npz": b"",
        "b.xmp": "x",
        ".DS_Store": b"",
        "old/c.png": GRAY_PNG,
    }
    file_report = read_dataset(
        write_files(tmp_path, SIDECAR_FILES | extra_files), ignore="old"
    ).account
    assert sum(category.count for category in file_report.values()) == len(
        SIDECAR_FILES | extra_files
    )
    assert "1 .xmp files that are not read: b.xmp" in file_report.format_lines()


@pytest.mark.parametrize(
    ("files", "pattern", "expected"),
    [
        (
            {
                f"s-{i:02}.tar": make_tar(make_sample_files([color]))
                for i, color in enumerate(COLOR_NAMES, 8)
            },
            "s-{09..10}.tar",
            COLOR_NAMES[1:3],
        ),
        (LAYOUTS["WebDataset"], "{train,test}-*.tar", ["red", "green", "yellow"]),
        (SIDECAR_FILES, "*/[rb]*.png", ["red", "blue"]),
        (LAYOUTS["metadata.csv"], "**/green.png", ["green"]),
        (LAYOUTS["one zip"], "all.zip", COLOR_NAMES),
        (
            SPLIT_IMAGES
            | {"a.tsv": format_table("{color}\t{caption}"), "b.tsv": format_table("{color}\tx")},
            "a.tsv",
            COLOR_NAMES,
        ),
        ({f"[2020]/{name}": x for name, x in SIDECAR_FILES.items()}, "[2020]", COLOR_NAMES),
    ],
)
def test_path_selects_a_subset_of_files(tmp_path, files, pattern, expected):
    dataset = read_dataset(write_files(tmp_path, files) / pattern)
    assert (
        get_captions_by_color(dataset) == {color: (CAPTIONS[color],) for color in expected}
        and not dataset.skipped
    )


def test_missing_shard_in_a_brace_pattern_raises(tmp_path):
    with pytest.raises(UserError, match=r"1\.tar does not exist"):
        read_dataset(
            write_files(tmp_path, {"0.tar": make_tar(make_sample_files(COLOR_NAMES))})
            / "{0..1}.tar"
        )


def test_broken_link_is_reported(tmp_path):
    (write_files(tmp_path, SIDECAR_FILES) / "more").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="broken links: more"):
        read_dataset(tmp_path)
    (tmp_path / "more").replace(tmp_path / "train/red.txt")
    assert "train/red.txt cannot be read" in read_dataset(tmp_path).skipped[0]


def test_image_in_a_caption_directory_raises(tmp_path):
    with pytest.raises(UserError, match=r"text/red\.bmp"):
        read_dataset(write_files(tmp_path, LAYOUTS["COCO's tree"] | {"text/red.bmp": GRAY_PNG}))


def test_zip_file_without_images_raises(tmp_path):
    write_files(tmp_path, {"notes.zip": make_zip({"README.md": "# Mine"}), "red.png": GRAY_PNG})
    with pytest.raises(UserError, match=r"notes\.zip contains no images"):
        read_dataset(tmp_path / "notes.zip")
