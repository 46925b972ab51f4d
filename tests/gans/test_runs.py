"""End-to-end tests of GAN training and generation."""

import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import ufc_jax
from tests.helpers import (
    COLORS,
    classify_colors,
    make_noise_image,
    make_solid_png,
    make_tiny_gan_flags,
    read_logged_values,
    write_files,
)
from ufc_jax.gans.gan import generate_in_batches
from ufc_jax.main import main
from ufc_jax.parallel.batched_inference import make_example_keys
from ufc_jax.storage.checkpoints import find_latest_step, read_params

pytestmark = pytest.mark.slow  # a GAN takes a minute to compile

PROMPTS = ["a red ball", "two blue balls on a green table", "yellow", "一只猫"]
WITH_VICTR = {"dmgan.victr": True}


@pytest.fixture(scope="module")
def gan(gan_run):
    return ufc_jax.load(gan_run)


def train_gan(name, data, workdir, **settings):
    return main([*make_tiny_gan_flags(name, data, **settings), f"--workdir={workdir}"])


def test_image_depends_only_on_prompt_seed_and_index(gan):
    images = np.int64(gan.generate(PROMPTS))
    assert images.shape == (4, 32, 16, 3)
    np.testing.assert_allclose(gan.generate(PROMPTS[0])[0], images[0], atol=1)
    other_batch = np.int64(gan.generate(["a table", "ball", PROMPTS[2], "a a a a a a"]))
    np.testing.assert_array_equal(other_batch[2], images[2])
    assert (other_batch != images).any((1, 2, 3)).sum() == 3
    assert (np.int64(gan.generate(PROMPTS, seed=1)) != images).any((1, 2, 3)).all()


def test_image_depends_on_scene_graph_but_not_on_padding(gan):
    def generate_images(tokens):
        keys = make_example_keys(0, 4)
        return np.int64(
            next(generate_in_batches(gan.gan, gan.variables, gan.frozen, tokens, keys))[0]
        )

    tokens = gan.tokens(["a red ball"], 4)
    longer_text = np.pad(tokens.text, ((0, 0), (0, 9)), constant_values=-1)
    expected = generate_images(tokens)
    np.testing.assert_allclose(generate_images(tokens._replace(text=longer_text)), expected, atol=1)
    without_scene = tokens._replace(scene=np.full_like(tokens.scene, -1))
    assert (generate_images(without_scene) != expected).any()


def test_trace_has_each_stage_and_its_attention(gan):
    trace = gan.trace("a red ball", seed=2)
    assert [(stage.image.size, stage.chosen) for stage in trace] == [
        ((4, 8), False),
        ((8, 16), False),
        ((16, 32), True),
    ]
    np.testing.assert_allclose(
        np.int64(trace[2].image), gan.generate("a red ball", seed=2)[0], atol=1
    )
    words, maps = zip(*trace[2].attention, strict=True)
    assert words == ("a", "red", "ball") and not trace[0].attention
    np.testing.assert_allclose(sum(maps), np.ones((16, 8)), atol=1e-5)


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        (
            {"references": [make_noise_image(9, 9)]},
            "DM-GAN with VICTR takes no references, only text",
        ),
        (
            {"image": make_noise_image(9, 9), "mask": make_noise_image(9, 9)},
            "takes no image and no mask",
        ),
        ({"sampler": "pnag", "negative": "red"}, "takes no sampler and no negative"),
        ({"text": None}, "needs text"),
    ],
)
def test_unsupported_control_is_rejected_by_name(gan, controls, message):
    with pytest.raises(ufc_jax.UserError, match=message):
        gan.generate(**{"text": "a ball"} | controls)


def test_resumed_run_is_bit_identical(gan_run, ball_data, tmp_path):
    workdir = shutil.copytree(gan_run, tmp_path / "run")
    shutil.rmtree(workdir / "dmgan/checkpoints/4")
    assert train_gan("dmgan", ball_data, workdir, **WITH_VICTR, **{"dmgan.review_every": 0}) == 0
    for item in ("params", "rest"):
        paths = (x / "dmgan/checkpoints/4" / item for x in (workdir, gan_run))
        jax.tree.map(np.testing.assert_array_equal, *map(ocp.PyTreeCheckpointer().restore, paths))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "dmgan.victr=True (now False)"),
        (WITH_VICTR | {"damsm.steps": 9}, "because dmgan was trained on its earlier weights"),
    ],
)
def test_incompatible_config_change_is_rejected(gan_run, ball_data, capsys, settings, message):
    assert train_gan("dmgan", ball_data, gan_run, **settings) == 1
    assert message in capsys.readouterr().err


def test_load_rejects_different_damsm_checkpoint(gan_run, tmp_path):
    workdir = shutil.copytree(gan_run, tmp_path / "run")
    shutil.rmtree(workdir / "damsm/checkpoints/4")
    with pytest.raises(ufc_jax.UserError, match="another 'damsm'"):
        ufc_jax.load(workdir)


def test_data_without_captions_is_rejected(tmp_path, capsys):
    data = write_files(
        tmp_path / "data", {f"{color}.png": make_solid_png(color) for color in COLORS}
    )
    assert train_gan("attngan", data, tmp_path / "run") == 1
    assert "has no captions" in capsys.readouterr().err


def test_fine_tuning_starts_from_an_export(gan_run, ball_data, tmp_path, capsys):
    ufc_jax.export(gan_run, export_directory := tmp_path / "export")
    settings = WITH_VICTR | {"dmgan.init_from": export_directory, "dmgan.review_every": 0}
    for required_key in ("damsm.pretrained", "victr.pretrained"):
        assert train_gan("dmgan", ball_data, tmp_path / "run", **settings) == 1
        assert f"{required_key}={export_directory}" in capsys.readouterr().err
        settings[required_key] = export_directory
    assert train_gan("dmgan", ball_data, tmp_path / "run", **settings) == 0
    weights = (read_params(x / "dmgan")["params"] for x in (gan_run, tmp_path / "run"))
    assert 0 < max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), *weights))) < 0.02


@pytest.mark.optimized
def test_stackgan_learns_colors_and_stage_one_stays_frozen(ball_data, tmp_path):
    step_counts = {"damsm": 100, "stackgan_first": 300, "stackgan": 300}
    settings = {"stackgan.network.width": 16, "stackgan.discriminator.width": 16}
    settings |= {"stackgan.network.condition": 16, "stackgan.discriminator.text_width": 16}
    settings |= {"stackgan.learning_rate": 3e-3, "stackgan.divergence_weight": 0.1}
    settings |= {"damsm.review_every": 0, "stackgan_first.review_every": 0}
    for stage, step_count in step_counts.items():
        settings |= {f"{stage}.{key}": step_count for key in ("steps", "checkpoint_every")}
        settings[f"{stage}.log_every"] = 100
    assert train_gan("stackgan", ball_data, tmp_path, **settings) == 0
    assert (tmp_path / "sheet.png").exists()
    assert [*read_logged_values(tmp_path / "stackgan", "kl")] == [100, 200, 300]

    model = ufc_jax.load(tmp_path)
    images = model.generate([f"a {color} ball on a table" for color in COLORS], num=8)
    accuracy = np.mean(classify_colors(images) == np.repeat([*COLORS], 8))
    assert accuracy > 0.7  # 0.25 for random colors

    stage_one_image = model.trace("a red ball")[0].image
    settings |= {"stackgan.steps": 302, "stackgan.review_every": 0}
    assert train_gan("stackgan", ball_data, tmp_path, **settings) == 0
    assert find_latest_step(tmp_path / "stackgan") == 302
    assert ufc_jax.load(tmp_path).trace("a red ball")[0].image == stage_one_image
