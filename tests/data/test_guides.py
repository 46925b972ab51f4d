import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.helpers import COLORS, encode_image, make_solid_png, make_tiny_gan_flags, write_files
from ufc_jax import UserError, read_dataset
from ufc_jax.main import main

COLOR_NAMES = [*COLORS]
# Each image's guide has the next color.
GUIDES = dict(zip(COLOR_NAMES, COLOR_NAMES[1:] + COLOR_NAMES[:1], strict=True))


def write_guide_directory(directory):
    files = {f"images/{x}.png": make_solid_png(x) for x in COLOR_NAMES} | {
        f"images/{x}.txt": x for x in COLOR_NAMES
    }
    return write_files(
        directory,
        files
        | {f"depth/{x}.PNG": make_solid_png(guide_color) for x, guide_color in GUIDES.items()},
    )


def write_split_directories(directory):
    """Every split has a 0.png."""
    for i, (x, guide_color) in enumerate(GUIDES.items()):
        split, name = ("train", "validation")[i % 2], i // 2
        files = {f"{split}/{name}.png": make_solid_png(x), f"{split}/{name}.txt": x}
        write_files(directory, files | {f"Depths/{split}/{name}.png": make_solid_png(guide_color)})
    return directory


def write_table(directory):
    """The table's pairs differ from those that the file names imply."""
    rows = [
        {"image": f"images/{x}.png", "depth": f"depth/{guide_color}.png", "text": x}
        for x, guide_color in GUIDES.items()
    ]
    files = {
        f"{directory}/{x}.png": make_solid_png(x)
        for x in COLOR_NAMES
        for directory in ("images", "depth")
    }
    return write_files(directory, files | {"train.jsonl": "\n".join(map(json.dumps, rows))})


def make_memory_rows(directory):
    return [
        {"image": make_solid_png(x), "depth": make_solid_png(guide_color), "text": x}
        for x, guide_color in GUIDES.items()
    ]


def write_parquet(directory):
    rows = [
        {"photo": x["image"], "depth": {"bytes": x["depth"]}, "text": x["text"]}
        for x in make_memory_rows(directory)
    ]
    pq.write_table(pa.Table.from_pylist(rows), directory / "data.parquet", row_group_size=3)
    return directory


def write_tar(directory):
    with tarfile.open(directory / "0.tar", "w") as archive:
        for x, guide_color in GUIDES.items():
            for suffix, content in {
                "png": make_solid_png(x),
                "depth.png": make_solid_png(guide_color),
                "txt": x.encode(),
            }.items():
                (member := tarfile.TarInfo(f"{x}.{suffix}")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return directory


def read_as_dataset(directory):
    return read_dataset(write_guide_directory(directory), guide="depth")


def get_color(example):
    return next(name for name, x in COLORS.items() if x == example.image.getpixel((0, 0)))


@pytest.mark.parametrize(
    "layout",
    [
        write_guide_directory,
        write_split_directories,
        write_table,
        make_memory_rows,
        write_parquet,
        write_tar,
        read_as_dataset,
    ],
)
def test_each_image_is_paired_with_its_guide(layout, tmp_path):
    dataset = read_dataset(layout(tmp_path), guide="depth")
    actual = sorted((get_color(x), x.captions, get_color(x.guide)) for x in dataset)
    assert (
        actual == sorted((x, (x,), guide_color) for x, guide_color in GUIDES.items())
        and not dataset.skipped
    )


def test_missing_unreadable_or_misshapen_guide_is_reported(tmp_path):
    (write_guide_directory(tmp_path) / "depth/red.PNG").unlink()
    write_files(
        tmp_path,
        {"depth/green.PNG": b"?", "depth/blue.PNG": encode_image(Image.new("L", (16, 12)))},
    )
    dataset = read_dataset(tmp_path, guide="depth")
    assert [get_color(x) for x in dataset] == ["yellow"]
    for name, message in {
        "red": "has no guide",
        "green": "not an image",
        "blue": "different aspect ratio",
    }.items():
        assert any(f"{name}.png" in x and message in x for x in dataset.skipped)


@pytest.mark.parametrize("layout", [write_table, make_memory_rows, write_parquet])
def test_absent_guide_column_raises(layout, tmp_path):
    with pytest.raises(UserError, match=r"data\.guide is 'pose'"):
        read_dataset(layout(tmp_path), guide="pose", caption_column="text")


def test_two_guides_for_one_image_raise(tmp_path):
    write_files(write_guide_directory(tmp_path), {"depth/red.jpg": make_solid_png("red")})
    with pytest.raises(UserError, match=r"depth of images/red\.png could be any"):
        read_dataset(tmp_path, guide="depth")


def test_generator_without_guide_support_fails_before_training(tmp_path, capsys):
    flags = make_tiny_gan_flags(
        "dmgan", write_guide_directory(tmp_path / "data"), **{"data.guide": "depth"}
    )
    assert main([*flags, f"--workdir={tmp_path}/run"]) == 1
    assert "DM-GAN takes only text" in capsys.readouterr().err
