"""Class labels, caption files and directory layouts as public data sets have them."""

import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import get_captions_by_color, make_solid_png, write_files
from ufc_jax import UserError, read_dataset

LABEL = {"names": ["cat", "dog"], "_type": "ClassLabel"}
IMAGES = [make_solid_png("red"), make_solid_png("blue")]


@pytest.mark.parametrize(
    ("columns", "features", "expected"),
    [
        ({"labels": [0, 1]}, {"labels": LABEL}, ("dog",)),
        ({"breed": [0, 1]}, {"breed": LABEL}, ("dog",)),
        (
            {"coarse_label": [0, 0], "fine_label": [0, 1]},
            dict.fromkeys(("coarse_label", "fine_label"), LABEL),
            ("dog",),
        ),
        ({"labels": [[0], [0, 1]]}, {"labels": {"feature": LABEL}}, ("cat", "dog")),
        ({"label": [[0], [0, 1]]}, {"label": [LABEL]}, ("cat", "dog")),
        ({"label": [16, 17], "label_name": ["cat", "dog"]}, {}, ("dog",)),
    ],
)
def test_class_labels_give_their_names(tmp_path, columns, features, expected):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"image": IMAGES} | columns, metadata=metadata), tmp_path / "a.parquet")
    assert get_captions_by_color(read_dataset(tmp_path)) == {"red": ("cat",), "blue": expected}


def test_arrow_ipc_file_is_read(tmp_path):
    table = pa.table({"image": IMAGES, "text": ["cat", "dog"]})
    with pa.ipc.new_file(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    dataset = read_dataset(write_files(tmp_path, {"a.arrow": file.getvalue()}))
    assert get_captions_by_color(dataset) == {"red": ("cat",), "blue": ("dog",)}


@pytest.mark.parametrize(
    ("text", "caption_count"),
    [
        ("A red mug.\n\nFeatures:\n- soft\n- round", 1),
        ("A red mug\n• soft", 1),
        ("A red mug. It is round.\n\nThe table is bare.", 1),
        ("A red mug with a round handle stands on a bare table beside a\nwindow.", 1),
        ("a red mug\n\na round cup", 2),
        ("She is young. She smiles.\nShe has bangs. She wears lipstick.", 2),
    ],
)
def test_paragraphs_and_lists_are_one_caption(tmp_path, text, caption_count):
    (example,) = read_dataset(write_files(tmp_path, {"a.png": IMAGES[0], "a.txt": text}))
    assert len(example.captions) == caption_count
    assert " ".join(example.captions).split() == text.split()


def test_celeba_split_lists_are_read(tmp_path):
    files = {f"CelebA-HQ-img/{i}.jpg": image for i, image in enumerate(IMAGES)}
    files |= {f"celeba-caption/{i}.txt": "a face" for i in range(2)}
    dataset = read_dataset(write_files(tmp_path, files | {"test_split.txt": "1.jpg\n"}), held_out=0)
    assert [example.split for example in dataset] == ["train", "test"]


def test_cub_index_file_is_not_taken_for_captions(tmp_path):
    files = {"CUB/images/tern/a.jpg": IMAGES[0], "text/tern/a.txt": "a tern"}
    files |= {"CUB/images.txt": "1 tern/a.jpg\n", "train/filenames.pickle": pickle.dumps(["a"])}
    assert get_captions_by_color(read_dataset(write_files(tmp_path, files))) == {"red": ("a tern",)}


CONTROLNET_ROW = json.dumps({"source": "s/a.png", "target": "t/a.png", "prompt": "a mug"})
CONTROLNET = {"prompt.json": f"{CONTROLNET_ROW}\n{CONTROLNET_ROW}"}


@pytest.mark.parametrize(
    ("guide", "image_name", "guide_name", "other_files"),
    [
        ("mask", "images/0.jpg", "mask/0.png", {"celeba-caption/0.txt": "a face"}),
        ("segm", "images/a_1.jpg", "segm/a_1_segm.png", {}),
        ("depth", "a.jpg", "a-depth.png", {}),
        (
            "label",
            "train_img/a.png",
            "train_label/a.png",
            {"test_img/a.png": make_solid_png("green")},
        ),
        ("source", "t/a.png", "s/a.png", CONTROLNET),
    ],
)
def test_guides_are_paired(tmp_path, guide, image_name, guide_name, other_files):
    write_files(tmp_path, {image_name: IMAGES[0], guide_name: IMAGES[1]} | other_files)
    (example,) = read_dataset(tmp_path, guide=guide)
    assert (example.name, example.guide.read()) == (image_name, IMAGES[1])


def test_two_unknown_image_columns_ask_for_image_column(tmp_path):
    with pytest.raises(UserError, match=r"data\.image_column"):
        read_dataset(
            write_files(tmp_path, {"t/a.png": IMAGES[0], "s/a.png": IMAGES[1]} | CONTROLNET)
        )
