import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from tests.helpers import (
    COLORS,
    get_captions_by_color,
    make_noise_image,
    make_solid_png,
    write_files,
)
from ufc_jax import UserError, read_dataset

EXPECTED = {color: (color,) for color in COLORS}


def make_image(color):
    return Image.new("RGB", (12, 16), COLORS[color])


@pytest.mark.parametrize(
    "make_row",
    [
        lambda color, _: (make_image(color), color),
        lambda color, _: [np.asarray(make_image(color)), (color, "")],
        lambda color, _: (jnp.asarray(make_image(color).convert("RGBA")), [color]),
        lambda color, _: (make_solid_png(color), np.str_(color)),
        lambda color, _: (make_solid_png(color), np.array([color])),
        lambda color, directory: (directory / f"{color}.png", color),
        lambda color, directory: (Image.open(directory / f"{color}.png"), color),
        lambda color, _: {"photo": make_image(color), "caption": color, "id": 3},
        lambda color, _: {"image": {"bytes": make_solid_png(color), "path": None}, "text": [color]},
    ],
)
def test_every_row_type_gives_the_same_examples(make_row, tmp_path):
    write_files(tmp_path, {f"{color}.png": make_solid_png(color) for color in COLORS})
    assert (
        get_captions_by_color(read_dataset([make_row(color, tmp_path) for color in COLORS]))
        == EXPECTED
    )


def test_image_array_has_no_captions():
    assert get_captions_by_color(
        read_dataset(np.array([*map(make_image, COLORS)]))
    ) == dict.fromkeys(COLORS, ())


def test_splits_come_from_dict_keys_or_are_held_out_by_index():
    rows = [(make_noise_image(2, 2, i), "noise") for i in range(200)]
    assert 3 < len(read_dataset(rows, "validation")) < 20
    dataset = read_dataset({"train": rows[2:], "val": rows[:2], "test": rows[:3]})
    assert [len(dataset.get_split(x)) for x in ("train", "validation", "test")] == [198, 2, 3]
    assert [example.split for example in read_dataset(dataset)] == [
        example.split for example in dataset
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no images"),
        (iter([make_image("red")]), "a sequence, such as a list"),
        ({"images": [make_image("red")]}, "splits as its keys"),
        ([{"image": make_image("red"), "price": 3}], "which of .* contains the captions"),
        ([(make_image("red"), make_image("red"))], "caption that is not text"),
        ([("a red ball", make_image("red"))], "caption that is not text"),
    ],
)
def test_invalid_data_raises(data, message):
    with pytest.raises(UserError, match=message):
        read_dataset(data)


def test_unreadable_image_is_skipped_and_named_by_index():
    dataset = read_dataset(
        [make_image("red"), np.zeros((4, 4, 3)), np.zeros((3, 9, 9), "u1"), None, "gone.png"]
    )
    assert len(dataset) == 1 and "picture 1 must be uint8" in dataset.skipped[0]
    assert [problem[:9] for problem in dataset.skipped] == [f"picture {i}" for i in (1, 2, 3, 4)]


@pytest.mark.peers
def test_hugging_face_dataset_is_read_in_any_format(monkeypatch):
    import datasets

    columns = {"jpg": [*map(make_image, COLORS)], "label": range(4)}
    types = {"jpg": datasets.Image(), "label": datasets.ClassLabel(names=[*COLORS])}
    data = datasets.Dataset.from_dict(columns, datasets.Features(types))
    undecoded = data.cast_column("jpg", datasets.Image(decode=False))
    for variant in (
        data,
        data.shuffle(seed=0),
        undecoded,
        data.with_format("numpy"),
        data.with_format("torch"),
    ):
        assert get_captions_by_color(read_dataset(variant)) == EXPECTED
    assert get_captions_by_color(
        read_dataset(datasets.DatasetDict(train=data, test=data.select([1])), "test")
    ) == {"green": ("green",)}
    transformed = data.with_transform(
        lambda rows: {"image": rows["jpg"], "text": ["x"] * len(rows["jpg"])}
    )
    assert get_captions_by_color(read_dataset(transformed)) == dict.fromkeys(COLORS, ("x",))
