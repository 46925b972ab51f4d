"""A run's stored settings describe it, and must be unchanged for it to resume."""

import json

import numpy as np
import pytest

import ufc_jax
from tests.helpers import make_smoke_config
from ufc_jax.main import main
from ufc_jax.vqgan.codec import Vqgan
from ufc_jax.vqgan.config import VqganConfig
from ufc_jax.vqgan.network import Autoencoder


@pytest.mark.parametrize(
    "setting", [{"hard_negatives": 0.5}, {"negative_keep": "softmax"}, {"negative_temperature": 2}]
)
def test_changed_objective_is_rejected_even_if_the_stage_record_lacks_it(setting, smoke_copy):
    ((name, value),), path = setting.items(), smoke_copy / "ufc_bert/stage.json"
    record = json.loads(path.read_text())
    del record["settings"][f"ufc_bert.{name}"]
    path.write_text(json.dumps(record))
    with pytest.raises(ufc_jax.UserError, match=rf"trained with ufc_bert\.{name}="):
        ufc_jax.train(make_smoke_config({f"ufc_bert.{name}": value}), smoke_copy)


def test_workdir_flag_alone_resumes_with_its_stored_config(smoke_copy, tmp_path, capsys):
    flags = ["--config.ufc_bert.review_every=0", "--config.autoregressive.steps=41"]
    assert main([f"--workdir={smoke_copy}", *flags, "--config.autoregressive.review_every=0"]) == 0
    assert ufc_jax.load(smoke_copy / "autoregressive").checkpoint == 41
    assert main([f"--workdir={tmp_path / 'new'}"]) == 1
    assert "Pass --config" in capsys.readouterr().err


def test_pretrained_vqgan_has_the_network_settings_of_its_source(smoke_copy, tmp_path):
    """The run is edited so that its config describes another VQGAN than the one that it copied."""
    checkpoints = smoke_copy / "vqgan/checkpoints"
    (checkpoints / "40").rename(checkpoints / "0")
    (checkpoints / "30").rename(tmp_path / "unused")
    for path in (smoke_copy / "run.json", smoke_copy / "vqgan/stage.json"):
        record = json.loads(path.read_text())
        if "config" in record:
            record["config"]["vqgan"]["network"]["codes"] = 777
        else:
            record["settings"]["vqgan.network.codes"] = 777
        path.write_text(json.dumps(record))
    ufc_jax.export(smoke_copy, output_directory := tmp_path / "export")
    card = (output_directory / "README.md").read_text()
    assert "vqgan.network.codes = 64" in card and "vqgan.network.codes = 777" not in card
    for path in (smoke_copy, output_directory):
        assert ufc_jax.load(path).config.vqgan.network.codes == 64
        assert ufc_jax.load_config(path).vqgan.network.codes == 64


def test_transformer_decoder_rejects_a_size_that_it_was_not_trained_at():
    network_config = VqganConfig.from_settings(ufc_jax.load_config("fashion").vqgan.network)
    vqgan = Vqgan(Autoencoder(network_config, "float32"), {}, trained_size=(48, 64))
    vqgan.check_size(48, 64)
    with pytest.raises(ufc_jax.UserError, match="trained at 48x64, and cannot decode 96x128"):
        vqgan.decode(np.zeros((1, 16, 12), int))
