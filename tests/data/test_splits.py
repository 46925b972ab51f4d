import pytest

from tests.data.layouts import FLAT_IMAGES, format_table, make_parquet
from tests.helpers import encode_image, make_noise_image, make_solid_png, write_files
from ufc_jax import UserError, read_dataset


@pytest.mark.parametrize(
    "directories",
    [
        {"training_set/cat": "train", "test_set/cat": "test"},
        {"seg_train/x": "train", "seg_test/x": "test"},
        {"trainA": "train", "testA": "test", "Eval": "validation"},
        {"images": "train", "holdout": "test", "held-out": "validation"},
        {"cat/train": "train", "cat/val": "validation", "dog/Test Images": "test"},
        {"cats": "train", "cats_test": "test"},
        {"TrainData": "train", "testset": "test", "valid": "validation"},
        {"valid": "train", "invalid": "train"},
        {"bullet_train": "train", "test_tube": "train", "contest": "train"},
    ],
)
def test_splits_come_from_directory_names(tmp_path, directories):
    write_files(
        tmp_path,
        {f"{x}/1.png": encode_image(make_noise_image(3, 3, i)) for i, x in enumerate(directories)},
    )
    dataset = read_dataset(tmp_path, held_out=0, unmatched="keep")
    assert {x.name[:-6]: x.split for x in dataset} == directories


def test_image_in_several_rows_gets_the_most_held_out_split(tmp_path):
    rows = (
        format_table("{color}.png,x,train", "file,text,split\n")
        + "red.png,y,test\nred.png,z,train\n"
    )
    (red,) = read_dataset(write_files(tmp_path, FLAT_IMAGES | {"a.csv": rows}), "test")
    assert (red.name, red.captions) == ("shots/red.png", ("x", "y", "z"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.csv": format_table("{color}.png,x,{index}", "file,text,split\n")},
            "has '0' as its split",
        ),
        ({"train_test_split.txt": format_table("{index} 1")}, "could contain splits"),
        (
            {"list_eval_partition.txt": format_table("{color}.png {index}")},
            "no captions and no splits",
        ),
        ({"train.txt": "red.png\ngreen.png", "test.txt": "blue.png"}, "in no split: shots/yellow"),
    ],
)
def test_unrecognized_split_information_raises(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_files(tmp_path, FLAT_IMAGES | files))


def test_duplicate_images_have_the_same_split_across_file_formats(tmp_path):
    image_formats = ("PNG", "BMP", "TIFF")
    rows = [
        {"image": encode_image(make_noise_image(3, 3, i // 3), image_formats[i % 3]), "text": "x"}
        for i in range(150)
    ]
    splits = [
        x.split
        for x in read_dataset(
            write_files(tmp_path, {"a.parquet": make_parquet(rows)}), held_out=0.3
        )
    ]
    assert splits[::3] == splits[1::3] == splits[2::3] and 5 < splits[::3].count("validation") < 25


def test_training_images_in_the_test_split_are_reported(tmp_path):
    files = {
        "train/a.png": make_solid_png("red"),
        "train/b.png": make_solid_png("blue"),
        "test/c.png": make_solid_png("blue"),
    }
    (note,) = read_dataset(write_files(tmp_path, files), held_out=0).notes
    assert note == "1 training images are also in the test split: train/b.png = test/c.png"


def test_training_images_are_removed_from_validation(tmp_path):
    files = {
        "train/a.png": make_solid_png("red"),
        "val/b.png": make_solid_png("red"),
        "val/c.png": make_solid_png("blue"),
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert {x.name: x.split for x in dataset} == {"train/a.png": "train", "val/c.png": "validation"}
    assert dataset.notes[0].endswith("removed from it: train/a.png = val/b.png")
    assert len(read_dataset(tmp_path, "validation", reader_version=1)) == 2
