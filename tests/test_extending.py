"""Runs the examples in docs/extending.md as files outside the package."""

import copy
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import ufc_jax
from tests.helpers import (
    COLORS,
    NO_EVALS,
    TOY,
    classify_colors,
    enable_optimizations,
    format_flags,
    make_smoke_config,
    make_solid_png,
    make_tiny_gan_flags,
    make_untrained_stage,
    read_logged_values,
    write_files,
)
from ufc_jax.main import main
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.settings.registry import run_source, stored_origins
from ufc_jax.settings.rules import flatten_config, unflatten_config
from ufc_jax.studio.backend import StudioBackend
from ufc_jax.studio.forms import GenerationForm
from ufc_jax.training.programs import get_abstract_state, trace_step

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
FILES = {name: code for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE, re.S)}
REGISTRIES = ("SAMPLERS", "LOSSES", "NETWORKS", "CONDITIONS", "QUANTISERS", "STAGES")
BUILT_IN = {name: dict(getattr(ufc_jax, name)) for name in REGISTRIES}
MODEL_FILES = ("pooling.py", "redness.py", "class_label.py")  # which `combined_run` needs
PROMPTS = [f"a {color} ball on a table" for color in COLORS]


def reset_registries(*imported_files):
    """Leaves the registries as a new process has them after importing `imported_files`."""
    stored_origins.clear()
    for name, components in BUILT_IN.items():
        getattr(ufc_jax, name).clear()
        getattr(ufc_jax, name).update(components)
    for file in imported_files:
        run_source(file)


@pytest.fixture(autouse=True)
def example_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, FILES))
    yield
    reset_registries()


def write_labeled_dataset(directory):
    rows = ["file_name,text,label"]
    for index in range(16):
        color = [*COLORS][label := index % 4]
        write_files(directory, {f"{index}.png": make_solid_png(color)})
        rows.append(f"{index}.png,{PROMPTS[label]},{label}")
    return write_files(directory, {"metadata.csv": "\n".join(rows)})


def merge_example_configs(config, paths):
    """Applies each example's changes to the smoke config. Tuples are concatenated."""
    defaults = flatten_config(make_smoke_config())
    for path in paths:
        for key, value in flatten_config(run_source(str(path))["get_config"]()).items():
            if value != defaults.get(key):
                previous = flatten_config(config).get(key, ())
                merged = previous + value if isinstance(value, tuple) else value
                with config.unlocked():
                    config.update(unflatten_config({key: merged}))
    return config


@pytest.fixture(scope="module")
def combined_config(toy, tmp_path_factory):
    """The loss, the network and both controls in one config, so that they share one training."""
    directory = write_files(tmp_path_factory.mktemp("examples"), FILES)
    settings = {"vqgan.pretrained": toy.run.path, "data.held_out": 0}
    settings["data.path"] = write_labeled_dataset(directory / "data")
    paths = [directory / file for file in ("z_loss.py", *MODEL_FILES)]
    config = merge_example_configs(make_smoke_config(NO_EVALS | TOY | settings), paths)
    config.autoregressive.update(enabled=True, review_every=0)
    return config


@pytest.fixture(scope="module")
def combined_run(combined_config, tmp_path_factory):
    with enable_optimizations():
        return Path(ufc_jax.train(combined_config, tmp_path_factory.mktemp("run")).run.path)


def generate_from_cli(*flags):
    shutil.rmtree("out", ignore_errors=True)
    assert main(["generate", "--out=out", *flags]) == 0
    return [Image.open(path) for path in sorted(Path("out").iterdir())]


def assert_requires_import(file, model_path, capsys):
    reset_registries(*(other for other in MODEL_FILES if other != file))
    assert main(["generate", f"--model={model_path}", "--out=out"]) == 1
    assert f"Import {file} first" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "sampler", "field", "expected"),
    [
        ("sweep.py", "sweep", "function", "sweep"),
        ("bands.py", "bands:count=3", "function", "bands"),
        ("center_first.py", "center_first", "keep", "prioritize_center"),
        ("center_first.py", "cosine", "schedule", "compute_cosine_ratio"),
    ],
)
def test_sampler_example(toy, file, sampler, field, expected):
    flags = [f"--import={file}", f"--sampler={sampler}", f"--model={toy.run.path}", "--num=4"]
    images = generate_from_cli(*flags, f"--text={PROMPTS[2]}")
    assert classify_colors(images) == ["blue"] * 4
    assert json.loads(images[0].text["settings"])["sampler"][field] == expected


@pytest.mark.slow
def test_loss_example(combined_config, combined_run):
    keys = "z_loss/log_z", "z_loss/loss", "msm", "loss"
    log_z, z_loss, msm, total = (read_logged_values(combined_run / "ufc_bert", x) for x in keys)
    assert log_z[10] > 2 and abs(log_z[max(log_z)]) < 0.5
    assert total[10] > msm[10] + z_loss[10] > 1
    reset_registries(*MODEL_FILES)
    assert ufc_jax.load(combined_run).config.ufc_bert.z_weight == 0.1
    changed = ufc_jax.load_config("z_loss.py", format_flags({"ufc_bert.z_weight": 0.2}))
    config = copy.deepcopy(combined_config)
    config.ufc_bert.z_weight = changed.ufc_bert.z_weight
    with pytest.raises(ufc_jax.UserError, match=r"ufc_bert.z_weight.*0\.1.*0\.2"):
        ufc_jax.train(config, combined_run)


@pytest.mark.slow
def test_network_example(combined_run, capsys):
    reset_registries(*MODEL_FILES)
    ufc_jax.export(combined_run, "export")
    model = ufc_jax.load("export")
    assert {*model.variables["params"]["transformer"]} >= {"Dense_3", "LayerNorm_2"}
    assert classify_colors(model.generate(PROMPTS)) == [*COLORS]
    assert_requires_import("pooling.py", "export", capsys)


@pytest.mark.slow
def test_control_example(combined_run, capsys):
    reset_registries(*MODEL_FILES)
    for model in map(ufc_jax.load, (combined_run, combined_run / "autoregressive")):
        low, high = (np.array(model.generate(redness=x, num=16)) for x in (0.15, 0.9))
        assert low[..., 0].mean() < 80 and high[..., 0].mean() > 180
    assert_requires_import("redness.py", combined_run, capsys)
    flags = "--import=redness.py", f"--model={combined_run}", "--redness=0.9"
    (image,) = generate_from_cli(*flags)
    assert json.loads(image.text["settings"])["redness"] == 0.9

    backend = StudioBackend(str(combined_run), Path("studio"))
    assert "redness" in [control["name"] for control in backend.describe_model()["controls"]]
    response = backend.generate_images(GenerationForm(num=1, controls={"redness": "0.9"}))
    assert response["command"].endswith("--redness=0.9")
    assert response["results"][0]["form"]["controls"]["redness"] == "0.9"
    assert Image.open(next(Path("studio").glob("*.png"))).tobytes() == image.tobytes()


@pytest.mark.slow
@pytest.mark.usefixtures("hub", "small_metric_networks")
def test_class_label_example(combined_run):
    reset_registries(*MODEL_FILES)
    model = ufc_jax.load(combined_run)
    images = [model.generate(label=label)[0] for label in range(4)]
    assert classify_colors(images) == [*COLORS]
    (image,) = generate_from_cli(f"--model={combined_run}", "--label=2")
    assert image.tobytes() == images[2].tobytes()
    options = {"split": "train", "limit": 4, "subset": 4, "dinov2": "none", "siglip": "none"}
    report = ufc_jax.evaluate(model, samplers=["balanced"], **options)
    assert report.tables["Class label"]["UFC-BERT, balanced"][0]["label_gain"] > 5
    assert "| Class label | PSNR gain, dB ↑ |" in report.markdown()


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.usefixtures("hub", "small_metric_networks")
def test_generator_example(ball_data, capsys):
    command = ["--config=flow.py", "--workdir=run", f"--config.data.path={ball_data}"]
    assert main([*command, "--config.flow.width=0"]) == 1
    assert "flow.width must be above 0" in capsys.readouterr().err
    assert main(command) == main([*command, "--config.flow.steps=700"]) == 0
    assert [*read_logged_values(Path("run/flow"), "speed")][-2:] == [600, 700]
    assert Path("run/sheet.png").exists()
    ufc_jax.export("run", "export")
    assert classify_colors(ufc_jax.load("export").generate(PROMPTS)) == [*COLORS]
    report = ufc_jax.evaluate("run", split="train", subset=2, dinov2="none", siglip="none")
    assert report.tables["Table 2"]["A rectified flow"][0]["psnr"] > 15
    assert_requires_import("flow.py", "export", capsys)
    assert generate_from_cli("--import=flow.py", "--model=export")


def test_built_in_component_cannot_be_replaced():
    def pnag(predict, key, preserved): ...

    with pytest.raises(ufc_jax.UserError, match="has its own sampler 'pnag'"):
        ufc_jax.SAMPLERS.register(pnag)


@pytest.mark.parametrize("stage", ["vqgan", "autoregressive", "damsm", "attngan"])
def test_extra_loss_is_added_to_each_other_stages_step(stage):
    @ufc_jax.LOSSES.register
    def custom_loss(config, outputs):
        return {"loss": jax.tree.leaves(vars(outputs))[0].mean(), "other": 3.0}

    name, *flags = (
        make_tiny_gan_flags("attngan", "") if stage in ("damsm", "attngan") else ["=smoke"]
    )
    config = ufc_jax.load_config(
        name.split("=")[1], [*flags, f"--config.{stage}.extra_losses='custom_loss'"]
    )
    (init, step, batch), mesh = make_untrained_stage(stage, config).program(config), make_mesh(0)
    scalars = trace_step(step, get_abstract_state(init, False, mesh), batch, mesh).out_info[1]
    assert {"loss", "custom_loss/loss", "custom_loss/other"} <= {*scalars}
