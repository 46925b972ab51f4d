import json
import shutil

import pytest
from safetensors.numpy import load_file

import ufc_jax
from tests.helpers import make_noise_image
from ufc_jax.commands.reports import publish_report
from ufc_jax.main import main
from ufc_jax.metrics.report import Report


@pytest.fixture(scope="module")
def export_directory(smoke, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("export")
    assert main(["export", f"--model={smoke}", f"--out={output_directory}"]) == 0
    return output_directory


def test_export_generates_the_same_images_as_the_run(model, export_directory):
    controls = {"text": "熊猫", "references": [make_noise_image(20, 20)], "seed": 3}
    assert ufc_jax.load(export_directory).generate(**controls) == model.generate(**controls)
    assert ufc_jax.load_vqgan(export_directory).fingerprint == model.vqgan.fingerprint
    files = {path.name for path in export_directory.iterdir()}
    assert files == {
        "config.json",
        "model.safetensors",
        "text.model",
        "README.md",
    }
    assert {key.split("/")[0] for key in load_file(export_directory / "model.safetensors")} == {
        "vqgan",
        "ufc_bert",
    }


@pytest.mark.slow
def test_export_contains_no_local_path_or_caption(gan_run, ball_data, tmp_path):
    workdir = shutil.copytree(gan_run, tmp_path / "run")
    for path in (workdir / "run.json", *workdir.glob("*/stage.json")):  # sets every path setting
        text = path.read_text().replace("hf://timm", str(ball_data))
        for key in ("init_from", "pretrained", "annotations"):
            text = text.replace(f'{key}": ""', f'{key}": "{ball_data}"')
        path.write_text(text)
    ufc_jax.export(workdir, output_directory := tmp_path / "export")
    for path in output_directory.iterdir():
        for private_text in (str(ball_data.parent), "ball on a table"):
            assert private_text.encode() not in path.read_bytes()
    model = ufc_jax.load(output_directory)
    assert model.generate("a red ball") == ufc_jax.load(gan_run).generate("a red ball")
    assert {"ball", "table"} <= {*model.examples}
    with pytest.raises(ufc_jax.UserError, match="where its data is"):
        ufc_jax.evaluate(output_directory)


def test_export_loads_by_name_from_the_hub_cache(model, export_directory, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--lab--emoji", "a" * 40
    shutil.copytree(export_directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert ufc_jax.load("hf://lab/emoji").generate("cat") == model.generate("cat")
    (repository / "refs/main").rename(repository / "refs/v1")
    for revision in ("v1", commit):
        assert (
            ufc_jax.load_vqgan(f"hf://lab/emoji@{revision}").fingerprint == model.vqgan.fingerprint
        )
    with pytest.raises(ufc_jax.UserError, match="Cannot fetch hf://lab/emoji@v2"):
        ufc_jax.load("hf://lab/emoji@v2")
    with pytest.raises(ufc_jax.UserError, match="Cannot fetch hf://lab/other"):
        ufc_jax.load("hf://lab/other")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "text.model"])
@pytest.mark.parametrize(
    "corrupt",
    [None, lambda data: data[: len(data) // 2], lambda data: data.replace(b"4", b"5")],
    ids=["missing", "truncated", "modified"],
)
def test_corrupt_file_is_rejected_by_name(export_directory, tmp_path, name, corrupt):
    path = shutil.copytree(export_directory, tmp_path / "copy") / name
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(ufc_jax.UserError, match=name):
        ufc_jax.load(path.parent)


def test_sampler_is_editable_and_a_newer_format_is_rejected(export_directory, tmp_path):
    path = shutil.copytree(export_directory, tmp_path / "copy") / "config.json"
    record = json.loads(path.read_text()) | {"examples": ["熊猫"]}
    record["config"]["sampler"]["guidance"] = 3
    path.write_text(json.dumps(record, ensure_ascii=False).replace(", ", ",\r\n"), "utf-8-sig")
    model = ufc_jax.load(path.parent)
    assert (model.resolve_sampler(None).guidance, model.examples) == (3, ["熊猫"])
    path.write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(ufc_jax.UserError, match=r"config\.json has format 99"):
        ufc_jax.load(path.parent)


def test_failed_export_leaves_no_files(smoke_copy, tmp_path):
    (smoke_copy / "ufc_bert/text.model").unlink()
    with pytest.raises(ufc_jax.UserError, match=r"text\.model"):
        ufc_jax.export(smoke_copy, tmp_path / "models/export")
    assert not any(tmp_path.glob("models/*"))


def test_export_contains_no_caption_other_than_common_words(export_directory):
    dataset = ufc_jax.read_dataset("builtin://emoji")
    captions = {text for example in dataset for text in example.captions}
    words = " ".join(text.lower() for text in captions if " " in text or "-" in text)
    rare_captions = [
        text for text in captions if len(text.encode()) > 5 and text.lower() not in words
    ]
    content = b"".join(
        (export_directory / name).read_bytes() for name in ("text.model", "config.json")
    )
    assert len(rare_captions) > 500
    for caption in rare_captions:
        assert f"▁{caption}".encode() not in content and json.dumps(caption).encode() not in content


def test_model_card_lists_data_settings_and_evaluation_of_the_exported_step(smoke_copy, tmp_path):
    method = {"stage": "ufc_bert", "step": 40, "data": "/private", "split": "test", "pictures": 21}
    publish_report(
        Report(method, {"Table 2": {"UFC-BERT": [{"fid": 12.345}]}}), smoke_copy / "evaluation"
    )
    for step in (30, 40):
        ufc_jax.export(smoke_copy, tmp_path / str(step), step)
    earlier_card, card = ((tmp_path / step / "README.md").read_text() for step in ("30", "40"))
    for expected in ("477 train", "40 of 40", "ufc_bert.network.layers = 1", "`mask`", "| 12.35"):
        assert expected in card
    assert "/private" not in card and "12.35" not in earlier_card
    assert "ufc_bert is at step 30 of 40" in earlier_card and "is at step" not in card
