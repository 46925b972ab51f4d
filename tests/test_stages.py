"""Which stages `train` skips, resumes, rejects or copies, given an existing run."""

import json
import shutil

import jax
import numpy as np
import pytest

import ufc_jax
from tests.helpers import (
    COLORS,
    NO_EVALS,
    make_noise_image,
    make_smoke_config,
    make_solid_png,
    read_logged_values,
    write_files,
)
from ufc_jax import UserError
from ufc_jax.storage.checkpoints import find_latest_step, read_params


def train_smoke(workdir, settings=None, data=None):
    return ufc_jax.train(make_smoke_config(NO_EVALS | (settings or {})), workdir, data)


def get_modification_times(workdir):
    paths = [workdir / "run.json", *workdir.glob("[avu]*/**/*")]
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


def compute_max_weight_difference(*stage_directories):
    weights = map(read_params, stage_directories)
    return max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), *weights)))


def test_finished_stages_are_skipped(smoke_copy):
    before = get_modification_times(smoke_copy)
    train_smoke(smoke_copy, {"vqgan.checkpoint_every": 7, "sampler.candidates": 2})
    after = get_modification_times(smoke_copy)
    assert {path.name for path in after if before[path] != after[path]} == {"run.json"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vqgan.network.codes": 32}, r"vqgan.network.codes=64 \(now 32\)"),
        ({"ufc_bert.learning_rate": 0.1}, "ufc_bert.learning_rate"),
        ({"text.length": 7}, "text.length"),
        ({"data.fit": "pad"}, "data.fit"),
        ({"seed": 1}, "seed"),
        ({"data.held_out": 0.2}, "different data"),
        ({"vqgan.steps": 50}, r"vqgan.steps=50, because ufc_bert .*\n.* vqgan.init_from=/"),
        ({"ufc_bert.steps": 30}, "has had 40 steps"),
    ],
)
def test_incompatible_change_is_rejected_by_name(smoke_copy, settings, message):
    before = get_modification_times(smoke_copy)
    with pytest.raises(UserError, match=message) as error:
        train_smoke(smoke_copy, settings)
    assert "--config" not in str(error.value)
    assert get_modification_times(smoke_copy) == before


def test_out_of_memory_error_names_the_settings_to_change(smoke_copy, monkeypatch):
    monkeypatch.setattr(
        "ufc_jax.training.loop.train_and_evaluate", lambda *_, **__: jax.numpy.zeros((2**25, 2**25))
    )
    with pytest.raises(UserError, match=r"^ufc_bert ran out of .*\nRaise ufc_bert.accumulate .*$"):
        train_smoke(smoke_copy, {"ufc_bert.steps": 41, "autoregressive.steps": 40})


def test_newer_format_is_rejected(smoke_copy):
    record = json.loads((smoke_copy / "run.json").read_text())
    (smoke_copy / "run.json").write_text(json.dumps(record | {"format": 99}))
    for open_workdir in (ufc_jax.load, train_smoke):
        with pytest.raises(UserError, match="has format 99"):
            open_workdir(smoke_copy)


def test_replaced_text_model_is_rejected(smoke_copy):
    (smoke_copy / "ufc_bert/text.model").write_bytes(b"")
    with pytest.raises(UserError, match="not the text model"):
        ufc_jax.load(smoke_copy)


def test_corrupt_checkpoint_is_rejected(smoke_copy):
    shutil.rmtree(smoke_copy / "vqgan/checkpoints/40/params")
    with pytest.raises(UserError, match=r"checkpoint .* cannot be read"):
        ufc_jax.load(smoke_copy)


def test_generator_rejects_a_different_vqgan(smoke_copy):
    shutil.rmtree(smoke_copy / "vqgan/checkpoints/40")
    with pytest.raises(UserError, match="another 'vqgan'"):
        ufc_jax.load(smoke_copy)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "vqgan.pretrained"),
        ({"vqgan.init_from": "RUN", "vqgan.network.codes": 8}, "has vqgan.network.codes=64"),
        ({"ufc_bert.network.layers": 2}, "has ufc_bert.network.layers=1"),
    ],
)
def test_incompatible_init_from_is_rejected(smoke, tmp_path, settings, message):
    settings = {key: smoke if value == "RUN" else value for key, value in settings.items()}
    with pytest.raises(UserError, match=message):
        train_smoke(tmp_path, {"ufc_bert.init_from": smoke} | settings)


@pytest.mark.slow
def test_raising_steps_resumes_without_encoding_again(smoke_copy, monkeypatch):
    before = read_logged_values(smoke_copy / "ufc_bert", "loss")
    monkeypatch.delattr("ufc_jax.vqgan.codec.Vqgan.encode")
    train_smoke(smoke_copy, {"ufc_bert.steps": 50, "autoregressive.steps": 40})
    after = read_logged_values(smoke_copy / "ufc_bert", "loss")
    assert after.keys() - before.keys() == {50} and before.items() < after.items()


@pytest.mark.slow
def test_fine_tuning_starts_both_stages_from_another_run_and_resets_no_code(smoke, tmp_path):
    """The three images leave most codes unused, and 40 Adam steps move a weight by under 1e-4."""
    data = [(make_noise_image(1, 1, seed).resize((16, 16)), "red") for seed in range(3)]
    settings = {"vqgan.init_from": smoke, "vqgan.learning_rate": 5e-7}
    settings |= {"ufc_bert.init_from": smoke, "ufc_bert.learning_rate": 1e-5, "ufc_bert.steps": 1}
    settings |= {"ufc_bert.fidelity_start": 1.0, "autoregressive.enabled": False}
    train_smoke(tmp_path, settings, data)
    for stage in ("vqgan", "ufc_bert"):
        assert 0 < compute_max_weight_difference(tmp_path / stage, smoke / stage) < 1e-4


@pytest.mark.slow
def test_pretrained_vqgan_is_copied_and_captions_are_optional(smoke_copy, tmp_path):
    files = {f"{color}.png": make_solid_png(color) for color in COLORS}
    settings = {"data.path": write_files(tmp_path / "data", files), "autoregressive.enabled": False}
    settings |= {"vqgan.pretrained": smoke_copy, "vqgan.network.codes": 8}
    train_smoke(workdir := tmp_path / "new", settings)
    assert find_latest_step(workdir / "vqgan") == 0
    assert compute_max_weight_difference(workdir / "vqgan", smoke_copy / "vqgan") == 0
    shutil.rmtree(smoke_copy)
    train_smoke(workdir, settings)
    stored_config = ufc_jax.load_config(workdir)
    assert stored_config.vqgan.network.codes == 64
    model = ufc_jax.train(stored_config, workdir)
    assert model.generate(num=4)[0].size == (16, 16)
    with pytest.raises(UserError, match="without captions"):
        model.generate("a cat")
