"""Reopening, extending or fine-tuning a run loses nothing, and changes no earlier result."""

import errno
import logging
import os
import shutil
import weakref

import numpy as np
import pytest

import ufc_jax
from tests.helpers import (
    NO_EVALS,
    flip_random_bit,
    make_noise_image,
    make_smoke_config,
    make_untrained_stage,
    read_logged_values,
)
from ufc_jax import UserError
from ufc_jax.main import main
from ufc_jax.ufc_bert.inpainting import InpaintingCanvas

BASE_SETTINGS = NO_EVALS | {"autoregressive.enabled": False}


def train_smoke(workdir, settings=None, **options):
    return ufc_jax.train(make_smoke_config(BASE_SETTINGS | (settings or {})), workdir, **options)


def generate_apple(path, **options):
    return ufc_jax.load(path, **options).generate("red apple")


@pytest.mark.slow
def test_raising_steps_preserves_the_finished_checkpoint_and_enabled_losses(tmp_path):
    settings = {"generator": "vqgan", "vqgan.adversarial_start": 0.5, "vqgan.log_every": 1}
    fingerprint = train_smoke(tmp_path, settings | {"vqgan.steps": 20}).fingerprint
    train_smoke(tmp_path, settings | {"vqgan.steps": 80})
    assert sorted(read_logged_values(tmp_path / "vqgan", "adversarial")) == [*range(11, 81)]
    rates = np.array([*read_logged_values(tmp_path / "vqgan", "learning_rate").values()])
    assert np.abs(np.diff(rates)).max() < 0.3 * rates.max()
    ufc_jax.export(tmp_path, tmp_path / "first", step=20)
    assert ufc_jax.load_vqgan(tmp_path / "first").fingerprint == fingerprint


def test_unreachable_run_record_is_not_treated_as_missing(smoke_copy, monkeypatch):
    record_path, original_stat = smoke_copy / "run.json", os.stat
    original_content = record_path.read_bytes()

    def fail_stat(path, **options):
        if str(path) == str(record_path):
            raise OSError(errno.ESTALE, "Stale file handle", str(path))
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", fail_stat)
    for open_workdir in (ufc_jax.load, train_smoke):
        with pytest.raises(UserError, match="Stale file handle"):
            open_workdir(smoke_copy)
    assert record_path.read_bytes() == original_content


def test_unfinished_pretrained_vqgan_logs_a_warning(smoke_copy, caplog):
    shutil.rmtree(smoke_copy / "vqgan/checkpoints/40")
    config = make_smoke_config({"vqgan.pretrained": smoke_copy})
    assert make_untrained_stage("vqgan", config).origin_vqgan
    assert caplog.messages == [f"{smoke_copy}: vqgan is at step 30 of 40."]


def test_any_checkpoint_loads_and_an_unfinished_one_logs_a_warning(smoke, model, caplog):
    expected = model.generate("red apple")
    with caplog.at_level(logging.WARNING):
        assert generate_apple(smoke, step="best") == generate_apple(smoke, step=40) == expected
        assert not caplog.messages
        assert generate_apple(smoke, step=30) != expected
    assert caplog.messages == [f"{smoke}: ufc_bert is at step 30 of 40."]
    with pytest.raises(UserError, match=r"at steps \[30, 40\], and not at 35"):
        ufc_jax.load(smoke, step=35)


def test_each_command_warns_once_about_an_unfinished_run(smoke_copy, tmp_path, capsys):
    shutil.rmtree(smoke_copy / "ufc_bert/checkpoints/40")
    for command in (
        ["export", f"--model={smoke_copy}", f"--out={tmp_path}/export"],
        ["generate", f"--model={tmp_path}/export", f"--out={tmp_path}/images"],
        ["evaluate", f"--model={smoke_copy}", "--split=none"],
    ):
        main(command)
        assert capsys.readouterr().err.count("ufc_bert is at step 30 of 40") == 1


@pytest.mark.slow
def test_corrupt_dependency_is_retrained_to_the_same_weights(smoke_copy, model, capsys):
    flip_random_bit(smoke_copy / "vqgan/checkpoints/40/params")
    with pytest.raises(UserError, match="damaged"):
        ufc_jax.load(smoke_copy)
    assert train_smoke(smoke_copy).generate("cat") == model.generate("cat")
    assert "Falling back to step 30" in capsys.readouterr().err


@pytest.mark.slow
def test_new_generator_becomes_the_default_only_once_finished(smoke_copy, model):
    def fail_at_step_20(row):
        assert row["step"] < 20

    shutil.rmtree(smoke_copy / "autoregressive")
    settings = {"generator": "autoregressive", "sampler.temperature": 9, "ufc_bert.steps": 50}
    with pytest.raises(AssertionError):
        train_smoke(smoke_copy, settings | {"autoregressive.steps": 40}, on_log=fail_at_step_20)
    assert generate_apple(smoke_copy) == model.generate("red apple")
    assert ufc_jax.load(smoke_copy).config.ufc_bert.steps == 40
    trained = train_smoke(smoke_copy, settings | {"autoregressive.steps": 20})
    assert trained.stage == ufc_jax.load(smoke_copy).stage == "autoregressive"
    assert generate_apple(smoke_copy / "ufc_bert") == model.generate("red apple")


def test_training_only_an_earlier_stage_preserves_the_generator(smoke_copy, model):
    assert train_smoke(smoke_copy, {"generator": "vqgan"}).fingerprint == model.vqgan.fingerprint
    assert ufc_jax.load(smoke_copy).examples == model.examples


def test_missing_pretrained_network_fails_before_the_first_step(tmp_path):
    settings = {"vqgan.perceptual_weight": 1, "vqgan.vgg": tmp_path / "none"}
    with pytest.raises(UserError, match=r"none/model\.safetensors does not exist"):
        train_smoke(tmp_path / "run", settings | {"ufc_bert.victr": True})
    assert not any(tmp_path.glob("run/*/checkpoints"))


@pytest.mark.slow
def test_fine_tuning_extends_the_vocabulary_and_position_embeddings(smoke, model, tmp_path):
    caption = "a ζώνη on " + "a red cat and " * 3 + "{} dogs"
    data = [(make_noise_image(16, 16, seed), caption.format(seed)) for seed in range(8)]
    settings = {"vqgan.pretrained": smoke, "ufc_bert.init_from": smoke, "ufc_bert.steps": 1}
    settings |= {"ufc_bert.learning_rate": 1e-30, "text.length": 32, "ufc_bert.control_length": 48}
    settings |= {"ufc_bert.fidelity_start": 1.0, "sheet_captions": ("red apple",)}
    fine_tuned = train_smoke(tmp_path / "run", settings, data=data)
    assert len(fine_tuned.tokenizer.encode("ζώνη")) == 1
    assert not fine_tuned.get_prompt_warnings(caption)
    prompts = ["red apple", "cat face", "熊猫"]
    assert fine_tuned.generate(prompts) == model.generate(prompts)
    ufc_jax.export(tmp_path / "run", tmp_path / "export")
    assert all("ζώνη" in text for text in fine_tuned.examples)
    assert ufc_jax.load(tmp_path / "export").examples == ["ζώνη", "dogs"]


def test_generate_streams_images_to_disk(smoke, tmp_path, monkeypatch, capsys):
    blend_and_paste, image_references, file_counts = InpaintingCanvas.blend_and_paste, [], []

    def track_image(*args):
        assert sum(reference() is not None for reference in image_references) <= 1
        file_counts.append(len([*tmp_path.glob("out/*")]))
        image_references.append(weakref.ref(image := blend_and_paste(*args)))
        return image

    monkeypatch.setattr(InpaintingCanvas, "blend_and_paste", track_image)
    make_noise_image(32, 32).save(tmp_path / "image.png")
    (tmp_path / "prompts.txt").write_text("".join(f"{'cat ' * (9 + i)}\n" for i in range(8)))
    flags = [f"--prompts={tmp_path}/prompts.txt", f"--image={tmp_path}/image.png", "--keep=0,0,9,9"]
    assert main(["generate", f"--model={smoke}", f"--out={tmp_path}/out", *flags]) == 0
    assert file_counts == [*range(8)]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "was cut" in warning and "7 more" in warning


@pytest.mark.slow
def test_final_sample_grid_shows_held_out_examples(smoke_copy, monkeypatch):
    splits = set()

    def record_splits(self, examples, *_, **__):
        splits.update(example.split for example in examples)
        return make_noise_image(1, 1)

    monkeypatch.setattr("ufc_jax.ufc_bert.model.UfcBertModel.make_sample_grid", record_splits)
    train_smoke(smoke_copy, {"ufc_bert.review_every": 10})
    assert splits == {"validation"}
