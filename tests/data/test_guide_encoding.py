import numpy as np
import pytest
from PIL import Image

from tests.helpers import encode_image, make_noise_image, write_files
from ufc_jax import read_dataset
from ufc_jax.data.batches import load_pixels
from ufc_jax.data.images import LABEL_COLORS, open_image


def make_map(left, right, dtype):
    return np.array([[left, right]], dtype).repeat(8, 0).repeat(4, 1)


def read_guided(directory, maps, **options):
    for index, values in enumerate(maps):
        guide = encode_image(Image.fromarray(values), "TIFF" if values.dtype.kind == "f" else "PNG")
        write_files(
            directory,
            {
                f"{index}.png": encode_image(make_noise_image(8, 8, index)),
                f"map/{index}.png": guide,
            },
        )
    return read_dataset(directory, guide="map", **options)


def get_corners(dataset, column=0):
    return load_pixels([x.guide for x in dataset], (8, 8), "crop")[:, 0, column].tolist()


@pytest.mark.parametrize(
    ("dtype", "near", "far_values"),
    [(np.uint16, 1000, [1020, 5000, 65535]), (np.float32, 0.5, [0.9, 2.5, np.inf])],
)
def test_depth_maps_have_a_common_scale(tmp_path, dtype, near, far_values):
    maps = [make_map(near, far, dtype) for far in far_values]
    rows = [{"image": make_noise_image(8, 8), "map": Image.fromarray(values)} for values in maps]
    for dataset in (read_guided(tmp_path, maps), read_dataset(rows, guide="map")):
        assert get_corners(dataset) == [[51] * 3] * 3
        assert open_image(maps[0], encoding=dataset.guide_encoding) == dataset[0].guide.image


def test_reader_version_1_scales_each_depth_map_by_itself(tmp_path):
    maps = [make_map(1000, far, np.uint16) for far in (1020, 5000)]
    assert get_corners(read_guided(tmp_path, maps, reader_version=1)) == [[249] * 3, [4] * 3]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_class_indices_become_distinct_colors(tmp_path, dtype):
    dataset = read_guided(tmp_path, [make_map(index, 255, dtype) for index in range(4)])
    colors = np.array(get_corners(dataset))
    distances = np.abs(colors[:, None] - colors).max(-1)
    assert distances[~np.eye(4, dtype=bool)].min() > 128
    colored = dataset[1].guide.image
    assert open_image(colored, encoding=dataset.guide_encoding) == colored


def test_label_colors_are_distinct_and_never_gray():
    assert len(np.unique(LABEL_COLORS, axis=0)) == 256 and np.ptp(LABEL_COLORS, axis=1).all()


def test_edge_maps_and_continuous_tones_are_unchanged(tmp_path):
    assert get_corners(read_guided(tmp_path, [make_map(255, 0, np.uint8)])) == [[255] * 3]
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert (np.asarray(read_guided(tmp_path, [ramp])[0].guide.image)[..., 0] == ramp).all()
