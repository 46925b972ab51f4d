import json
import shutil

import numpy as np
import pytest
from PIL.PngImagePlugin import PngInfo

import ufc_jax
from tests.helpers import encode_image, make_noise_image, write_files
from ufc_jax.data.dataset import Example
from ufc_jax.evaluation.score import _find_caption, _read_array_file
from ufc_jax.main import main


def write_images(directory, images):
    return write_files(
        directory, {f"{index}.png": encode_image(image) for index, image in enumerate(images)}
    )


def test_images_are_read_from_array_files(tmp_path):
    images = np.stack([make_noise_image(4, 4, seed) for seed in range(3)])
    np.savez(tmp_path / "a.npz", images, np.arange(3))
    np.save(tmp_path / "a.npy", images)
    for name in ("a.npz", "a.npy"):
        np.testing.assert_array_equal(_read_array_file(tmp_path / name), images)
    np.savez(tmp_path / "statistics.npz", mu=np.zeros(8))
    with pytest.raises(ufc_jax.UserError, match=r"one uint8 array .* not float64 \(8,\)"):
        _read_array_file(tmp_path / "statistics.npz")


@pytest.mark.parametrize(("chunk", "expected"), [("a cat", "a cat"), ('{"1": {}}', "a mug")])
def test_node_graph_in_the_prompt_chunk_is_not_a_caption(chunk, expected):
    (chunks := PngInfo()).add_text("prompt", chunk)
    content = encode_image(make_noise_image(4, 4), pnginfo=chunks)
    generated, real = Example("a", (), lambda: content), Example("a", ("a mug",), bytes)
    assert _find_caption(generated, real) == expected


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.usefixtures("hub", "small_metric_networks")
def test_copied_directory_has_zero_distance(tmp_path):
    real = write_images(tmp_path / "real", [make_noise_image(32, 32, seed) for seed in range(3)])
    generated = shutil.copytree(real, tmp_path / "generated")
    (generated / "2.png").rename(generated / "unpaired.png")
    assert main(["score", str(real), str(generated), f"--out={tmp_path}"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tables"]["Realism"]["Made against real"]["copies"]["mean"] == 1
    assert (results["method"]["made_pictures"], results["method"]["pairs"]) == (3, 2)
    (row,) = results["tables"]["Scores"].values()
    actual = [row[key]["mean"] for key in ("fid", "lpips", "ssim")]
    assert actual == pytest.approx([0, 0, 1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.usefixtures("hub", "small_metric_networks")
def test_images_in_memory_score_the_same_as_files(tmp_path):
    real, generated = (
        [make_noise_image(32, 32, x) for x in seeds] for seeds in ((0, 1, 2), (0, 3, 4))
    )
    directories = write_images(tmp_path / "a", real), write_images(tmp_path / "b", generated)
    report = ufc_jax.score(real, np.array(generated))
    assert report.json() == ufc_jax.score(*directories).json()
    assert 15 < report.tables["Scores"]["Made against real"][0]["psnr"] < 30
    assert ufc_jax.score(real, generated[:2], dinov2="none").method["pairs"] == 0
