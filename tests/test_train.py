"""Training from Python, with custom settings and hooks, and in sweeps."""

import contextlib
import csv
import json
import logging
import os
import random
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from absl import logging as absl_logging

import ufc_jax
from tests.helpers import NO_EVALS, make_ball_pairs, make_smoke_config, read_logged_values
from ufc_jax import UserError
from ufc_jax.parallel import distributed
from ufc_jax.storage import disk_cache
from ufc_jax.text.tokenizer import Tokenizer
from ufc_jax.victr.scene_reader import SceneReader


def make_custom_config(pretrained_vqgan):
    settings = {"ufc_bert.steps": 4, "ufc_bert.log_every": 2, "autoregressive.enabled": False}
    config = make_smoke_config(NO_EVALS | settings | {"vqgan.pretrained": pretrained_vqgan})
    with config.unlocked():
        config.custom = {"weight": 0.5, "pairs": ((1, 2), (3, 4)), "file": "/home/me/secret.npy"}
        config.ufc_bert.network.kind = "wide"
    return config


def make_documented_tracker():
    page, namespace = (Path(__file__).parents[1] / "docs/training.md").read_text(), {}
    exec(re.search(r"(?s)# tracker\.py\n(.*?)```", page)[1], namespace)
    return namespace["CsvTracker"]()


def read_losses(workdir):
    return read_logged_values(workdir / "ufc_bert", "loss")


@pytest.fixture(scope="module")
def tracked_run(smoke, tmp_path_factory):
    """A finished run of `make_custom_config`, beside the output of the documented tracker."""
    directory, hooks = tmp_path_factory.mktemp("tracked"), [make_documented_tracker()]
    with contextlib.chdir(directory):
        ufc_jax.train(make_custom_config(smoke), directory / "run", make_ball_pairs(), hooks=hooks)
    return directory / "run"


@pytest.fixture
def run_copy(tracked_run, tmp_path):
    return shutil.copytree(tracked_run, tmp_path / "run")


@pytest.fixture
def config(smoke):
    return make_custom_config(smoke)


def test_documented_tracker_receives_and_extends_the_log(tracked_run):
    rows = [*csv.reader((tracked_run.parent / "ufc_bert.csv").read_text().splitlines())]
    losses = {int(step): float(value) for step, name, value in rows if name == "loss"}
    assert losses == read_losses(tracked_run) and [*losses] == [2, 4]
    assert read_logged_values(tracked_run / "ufc_bert", "param_norm")[4] > 0


@pytest.mark.slow
def test_on_log_receives_the_rows_that_read_log_returns(toy):
    vqgan_rows, bert_rows = (ufc_jax.read_log(toy.run.path, x) for x in ("vqgan", "ufc_bert"))
    assert toy.logged == vqgan_rows + bert_rows
    assert bert_rows[0].keys() >= {"stage", "step", "loss", "msm"} and bert_rows[0]["step"] == 10
    with pytest.raises(UserError, match=r"\['ufc_bert', 'vqgan'\]"):
        ufc_jax.read_log(toy.run.path, "ufcbert")


def test_learning_rate_sweep_reuses_compiled_steps_and_codes(
    config, tracked_run, tmp_path, monkeypatch
):
    monkeypatch.delattr("ufc_jax.vqgan.codec.Vqgan.encode")
    # With a fixed rate, the compilation cache could hold a step that has it as a constant.
    config.ufc_bert.update(learning_rate=random.uniform(0.04, 0.06), warmup_steps=1)
    events = set()
    jax.monitoring.register_event_listener(
        listener := lambda name, **_: events.add(name.split("/")[-1])
    )
    try:
        ufc_jax.train(config, tmp_path, make_ball_pairs())
    finally:
        jax.monitoring.unregister_event_listener(listener)
    assert "cache_hits" in events and "cache_misses" not in events
    assert read_losses(tmp_path) != read_losses(tracked_run)
    assert config.data.path == "builtin://emoji" and config.ufc_bert.accumulate is None


def test_changed_in_memory_image_is_rejected_on_resume(config, run_copy):
    ufc_jax.train(config, run_copy, data := make_ball_pairs())
    data["train"][3][0].putpixel((0, 0), (1, 2, 3))
    with pytest.raises(UserError, match="different data"):
        ufc_jax.train(config, run_copy, data)


def test_train_leaves_absl_logging_unchanged(config, run_copy, caplog):
    with caplog.at_level(logging.WARNING, "absl"):
        ufc_jax.train(config, run_copy, make_ball_pairs())
        absl_logging.warning("a user's warning")
    assert "a user's warning" in caplog.messages and not absl_logging.get_absl_logger().filters


def test_custom_settings_are_stored_and_exported_without_paths(config, run_copy, tmp_path):
    assert ufc_jax.train(config, run_copy, make_ball_pairs()).config.custom.weight == 0.5
    ufc_jax.export(run_copy, tmp_path / "export")
    assert ufc_jax.load(tmp_path / "export").config.ufc_bert.network.kind == "wide"
    assert "secret" not in (tmp_path / "export/config.json").read_text()


def test_changed_custom_settings_are_rejected_on_resume(config, run_copy):
    with config.unlocked():
        config.ufc_bert.network.kind, config.ufc_bert.added = "deep", 1
    with pytest.raises(UserError, match=r"run/ufc_bert was .*kind='wide' \(now 'deep'\)") as error:
        ufc_jax.train(config, run_copy, make_ball_pairs())
    assert "added=None (now 1)" in str(error.value)
    config.custom.weight = 0.25
    with pytest.raises(
        UserError, match=r"run/vqgan was trained with custom.weight=0.5 \(now 0.25\)"
    ):
        ufc_jax.train(config, run_copy, make_ball_pairs())


def test_setting_missing_from_an_old_record_is_compared_with_its_default(smoke_copy):
    record = json.loads((path := smoke_copy / "vqgan/stage.json").read_text())
    del record["settings"]["vqgan.network.quantiser"], record["network"]["quantiser"]
    path.write_text(json.dumps(record))
    ufc_jax.train(make_smoke_config(NO_EVALS), smoke_copy)
    with pytest.raises(UserError, match=r"quantiser='vq' \(now 'fsq'\)"):
        ufc_jax.train(make_smoke_config({"vqgan.network.quantiser": "fsq"}), smoke_copy)


def test_all_invalid_settings_are_reported_once_in_one_error(tmp_path):
    invalid = {"data.fit": "squash", "ufc_bert.steps": 0, "ufc_bert.network.heads": 3}
    invalid |= {"vqgan.betas": (0.9,), "sampler.keep": "all", "ufc_bert.extra_losses": ("mine",)}
    config = make_smoke_config(invalid)
    with config.unlocked():
        config.callback = print
        config.my_weight, config.my_start = -1.0, 7  # valid: a name's suffix implies no range
    with pytest.raises(UserError, match=r"^7 problems") as error:
        ufc_jax.train(config, tmp_path / "run")
    assert all(key.removesuffix(".heads") in str(error.value) for key in (*invalid, "callback"))
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match=r"(?s)^3 problems.*Did you mean seed.*like 40.*data.width"):
        make_smoke_config({"sede": 1, "vqgan.steps": "many", "data.width": 0})


def test_deterministic_sets_xla_flags_or_raises_after_gpu_initialization(smoke_copy, monkeypatch):
    config = make_smoke_config(NO_EVALS | {"deterministic": True})
    monkeypatch.setenv("XLA_FLAGS", "")
    with monkeypatch.context() as gpu_patch, pytest.raises(UserError, match="Restart Python"):
        gpu_patch.setattr(jax, "default_backend", lambda: "gpu")
        ufc_jax.train(config, smoke_copy)
    ufc_jax.train(config, smoke_copy)
    assert os.environ["XLA_FLAGS"].strip() == distributed.DETERMINISTIC_XLA_FLAGS


def test_disk_cache_evicts_the_least_recently_used_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_DISK_CACHE_BYTES", 25)
    for timestamp, key in enumerate("abc"):
        disk_cache.load_or_compute(key, lambda: b"0123456789")
        os.utime(tmp_path / "ufc_jax/derived" / key, (timestamp, timestamp))
    assert disk_cache.load_or_compute("a", None) == b"0123456789"
    disk_cache.trim_disk_cache()
    assert {path.name for path in tmp_path.glob("*/*/*")} == {"a", "c"}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ufc_jax/derived/a"))  # a file: unwritable
    assert disk_cache.load_or_compute("d", lambda: b"computed") == b"computed"


def test_parser_version_is_part_of_the_token_cache_key(monkeypatch):
    readers = [SceneReader(Tokenizer(b""), 8, None, richest_only) for richest_only in (False, True)]
    keys = [reader.cache_key for reader in readers]
    monkeypatch.setattr("ufc_jax.victr.parser.parsing.PARSER_VERSION", np.inf)
    assert [x.cache_key == key for x, key in zip(readers, keys, strict=True)] == [True, False]
