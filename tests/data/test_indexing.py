"""Building the index: tasks, resuming, worker processes, retries and text encodings."""

import io
import itertools
import tarfile

import numpy as np
import pytest

from tests.data.layouts import (
    CAPTIONS,
    COLOR_NAMES,
    LAYOUTS,
    SIDECAR_FILES,
    make_parquet,
    make_sample_files,
    make_tar,
    make_zip,
)
from tests.helpers import (
    encode_image,
    get_captions_by_color,
    make_noise_image,
    make_solid_png,
    write_files,
)
from ufc_jax import UserError, read_dataset
from ufc_jax.data import file_store, indexing
from ufc_jax.data.dataset import select_evenly_spaced
from ufc_jax.data.jobs import HostGroup
from ufc_jax.data.layouts import directory
from ufc_jax.data.listing import ReaderOptions
from ufc_jax.data.sources import PathSource
from ufc_jax.data.tar import read_members

EXPECTED = {color: (CAPTIONS[color],) for color in COLOR_NAMES}


@pytest.fixture
def multi_task_data(tmp_path, monkeypatch):
    """A data set that needs several listing tasks and several checking tasks."""
    monkeypatch.setattr(directory, "IMAGES_PER_TASK", 7)
    monkeypatch.setattr(indexing, "CHECK_TASK_SIZE", 9)
    images = {f"{i:02}.png": encode_image(make_noise_image(2, 2, i)) for i in range(40)}
    return write_files(
        tmp_path / "data", images | {f"{i:02}.txt": f"{i}\n" * (i % 3) for i in range(40)}
    )


def test_tasks_are_merged_in_order_and_rows_have_random_access(multi_task_data):
    dataset = read_dataset(multi_task_data, held_out=0.3)
    assert [(x.name, x.captions) for x in dataset] == [
        (f"{i:02}.png", (str(i),) * (i % 3)) for i in range(40)
    ]
    train = dataset.get_split("train")
    examples, order = [*train], np.random.default_rng(0).permutation(len(train))
    assert [x.image for x in train.take(order)] == [
        make_noise_image(2, 2, int(examples[i].name[:2])) for i in order
    ]
    assert train.select_captions(11) == select_evenly_spaced(
        [color for x in examples for color in x.captions], 11
    )
    assert train[-1].name == examples[-1].name and train[2:2] == []


def test_interrupted_index_resumes(multi_task_data, tmp_path, monkeypatch):
    checked, check_examples = [], indexing.check_examples

    def check_and_interrupt(examples, *rest):
        checked.append(examples[0].name[:2])
        if checked == ["00", "09", "18"]:
            raise KeyboardInterrupt
        return check_examples(examples, *rest)

    monkeypatch.setattr(indexing, "check_examples", check_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        indexing.ensure_index(
            PathSource(str(multi_task_data)), ReaderOptions(), tmp_path, HostGroup()
        )
    monkeypatch.delattr(PathSource, "run_task")
    index_directory = indexing.ensure_index(
        source := PathSource(str(multi_task_data)), ReaderOptions(), tmp_path, HostGroup()
    )
    assert sorted(checked) == ["00", "09", "18", "18", "27", "36"]
    assert len(indexing.open_index(index_directory, source)[0]) == 40


@pytest.mark.parametrize("layout", ["caption files", "WebDataset", "Parquet", "one zip"])
def test_worker_processes_build_the_same_index(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(indexing, "MIN_MULTIPROCESS_EXAMPLES", 0)
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    assert get_captions_by_color(read_dataset(write_files(tmp_path, LAYOUTS[layout]))) == EXPECTED


def test_blocks_are_the_row_groups(tmp_path):
    rows = [
        {"image": encode_image(make_noise_image(2, 2, i)) if i != 3 else b"?"} for i in range(7)
    ]
    blocks = read_dataset(
        write_files(tmp_path, {f"{x}.parquet": make_parquet(rows) for x in "ab"})
    ).get_blocks()
    assert blocks.block_indices.tolist() == [0, 0, 0, 1, 1, 2, 3, 3, 3, 4, 4, 5]


@pytest.mark.parametrize("layout", ["metadata.csv", "WebDataset", "Parquet", "one zip"])
def test_transient_read_error_is_retried(bucket, monkeypatch, layout):
    monkeypatch.setattr(file_store.call_with_retry, "sleep", lambda _: None)
    bucket().pipe({f"gs://b/{name}": x for name, x in LAYOUTS[layout].items()})
    failed_calls = set()

    def make_flaky(method):
        def call_method(self, path, *args, **options):
            if (key := (method, path, *args)) not in failed_calls:
                failed_calls.add(key)
                raise ConnectionResetError
            return method(self, path, *args, **options)

        return call_method

    for name in ("ls", "cat_file", "_open"):
        monkeypatch.setattr(bucket, name, make_flaky(getattr(bucket, name)))
    dataset = read_dataset("gs://b")
    assert get_captions_by_color(dataset) == EXPECTED and len(failed_calls) > 1


@pytest.mark.parametrize(
    "tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]
)
def test_tar_member_offsets_equal_those_of_tarfile(tar_format):
    names = ["a.txt", "猫/" * 30 + "b.txt", "c" * 99 + "/" + "d" * 90 + ".png", "ÿ" * 45 + ".txt"]
    content = make_tar(
        {name: b"\xff" * size for name, size in zip(names, (0, 512, 513, 7), strict=True)},
        tar_format,
    )
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        expected = [(x.name, x.offset_data, x.size) for x in archive]
    assert [x[:3] for x in read_members(io.BytesIO(content))] == expected
    with pytest.raises(ValueError, match="damaged"):
        list(read_members(io.BytesIO(b"b" + content[1:])))


def test_webdataset_fields_can_be_selected_and_dotted_names_are_samples(tmp_path):
    fields = {
        "left.png": make_solid_png("red"),
        "right.png": make_solid_png("blue"),
        "txt": "x",
        "cls": "7",
    }
    write_files(tmp_path, {"a.tar": make_tar({f"1.{name}": x for name, x in fields.items()})})
    with pytest.raises(UserError, match="image_column"):
        read_dataset(tmp_path)
    assert get_captions_by_color(
        read_dataset(tmp_path, image_column="right", caption_column="cls")
    ) == {"blue": ("7",)}
    write_files(
        tmp_path,
        {
            "a.tar": make_tar(
                {f"v1.{name}": x for name, x in make_sample_files(COLOR_NAMES).items()}
            )
        },
    )
    assert get_captions_by_color(read_dataset(tmp_path)) == EXPECTED


def test_damaged_zip_member_is_skipped(tmp_path):
    content = make_zip(SIDECAR_FILES, 0).replace(
        CAPTIONS["red"].encode(), CAPTIONS["red"].encode().upper()
    )
    assert (
        "train/red.txt cannot be read"
        in read_dataset(write_files(tmp_path, {"a.zip": content})).skipped[0]
    )


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("gbk", ["红色的杯子", "蓝色花瓶", "绿帽", "狗"]),
        ("shift_jis", ["赤い猫", "青い花瓶", "犬", "黒いブーツ"]),
        ("cp1251", ["кот", "синяя ваза", "шляпа", "я"]),
    ],
)
def test_short_caption_files_have_a_common_encoding(tmp_path, encoding, texts):
    files = [
        ((f"{i}.png", make_solid_png("red")), (f"{i}.txt", x.encode(encoding)))
        for i, x in enumerate(texts)
    ]
    write_files(tmp_path, dict(itertools.chain(*files)))
    assert [x.captions[0] for x in read_dataset(tmp_path)] == texts


def test_detected_encoding_is_reported_and_can_be_overridden(tmp_path):
    write_files(tmp_path, {"a.png": make_solid_png("red"), "a.txt": "a £5 note".encode("cp1252")})
    dataset = read_dataset(tmp_path)
    assert dataset[0].captions[0] in dataset.notes[0] and "data.encoding" in dataset.notes[0]
    assert read_dataset(tmp_path, encoding="cp1252")[0].captions == ("a £5 note",)


def test_tables_have_a_common_encoding(tmp_path):
    texts = {"train": "синяя ваза и красная шляпа", "test": "я"}
    for split, text in texts.items():
        table = f"image,text\n{split}.png,{text}".encode("cp1251")
        write_files(
            tmp_path,
            {
                f"{split}.png": encode_image(make_noise_image(2, 2, len(text))),
                f"{split}.csv": table,
            },
        )
    assert {x.name[:-4]: x.captions[0] for x in read_dataset(tmp_path)} == texts


@pytest.mark.peers
def test_output_of_datasets_save_to_disk(tmp_path):
    import datasets

    types = {"image": datasets.Image(), "label": datasets.ClassLabel(names=COLOR_NAMES)}
    columns = {
        "image": [{"bytes": make_solid_png(color), "path": None} for color in COLOR_NAMES],
        "label": range(4),
    }
    data = datasets.Dataset.from_dict(columns, datasets.Features(types))
    train = datasets.concatenate_datasets([data.select([0]), data.select([1, 2])])
    datasets.DatasetDict(train=train, test=data.select([3])).save_to_disk(tmp_path)
    # `map` writes a cache file beside the shards.
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"x": 1})
    assert get_captions_by_color(read_dataset(tmp_path)) == {
        color: (color,) for color in COLOR_NAMES
    }
    assert get_captions_by_color(read_dataset(tmp_path, "test")) == {"yellow": ("yellow",)}
