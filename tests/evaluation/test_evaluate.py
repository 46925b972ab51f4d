"""`evaluate` from end to end, with reduced metric networks."""

import json

import numpy as np
import pytest

import ufc_jax
from tests.helpers import format_flags, make_smoke_config, read_logged_values
from ufc_jax.main import main
from ufc_jax.storage.checkpoints import find_best_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hub", "small_metric_networks")]


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


@pytest.fixture
def output_directory(smoke, build_once, hub, small_metric_networks):
    """The files of one `evaluate` command on the smoke run, which tests share."""

    def run_evaluate(directory):
        options = ["--subset=2", "--seeds=2", "--guidance", "0", "2"]
        assert main(["evaluate", f"--model={smoke}", f"--out={directory}", *options]) == 0
        return directory

    return build_once("evaluation", run_evaluate)


def test_every_table_and_figure_is_written(output_directory):
    results = read_results(output_directory)
    assert results["method"]["pictures"] == len(
        ufc_jax.read_dataset("builtin://emoji", "validation")
    )
    assert "Inception-v3" in results["method"]["fid_network"]
    titles = {"Stage one", "Table 2", "Realism", "Text", "Seeds", "Guidance"}
    assert results["tables"].keys() == titles | {"Reference", "Preservation", "Edit", "Extension"}
    assert all([*table][-2:] == ["VQGAN", "Real photos"] for table in results["tables"].values())
    figure_names = {path.stem for path in output_directory.glob("*.png")}
    assert figure_names == {"controls", "references", "trace", "nearest", "guidance"}


def test_real_images_are_more_realistic_than_generated_ones(output_directory):
    *_, generated, _, real = read_results(output_directory)["tables"]["Realism"].values()
    assert real["dinov2_kernel"]["interval"][1] < generated["dinov2_kernel"]["interval"][0]


def test_reconstruction_psnr_matches_numpy(output_directory, model):
    examples = ufc_jax.read_dataset("builtin://emoji", "validation")
    real = np.stack([example.image.resize((16, 16), 1) for example in examples])
    squared_error = np.square(model.vqgan.decode(model.vqgan.encode(real)) - real.astype(float))
    expected = np.mean(10 * np.log10(255**2 / squared_error.mean((1, 2, 3))))
    actual = read_results(output_directory)["tables"]["Stage one"]["VQGAN"]["psnr"]["mean"]
    assert actual == pytest.approx(expected, abs=0.05)


def test_each_sampler_reports_its_iterations_and_seed_variance(output_directory):
    autoregressive, pnag, fast, *_ = read_results(output_directory)["tables"]["Table 2"].values()
    assert autoregressive["iterations"]["mean"] == 16 and 5 <= pnag["iterations"]["mean"] <= 10
    assert fast["iterations"]["mean"] == 3 and pnag["fid"]["std"] > 0


def test_steps_are_compared_and_batch_size_affects_only_timing(
    output_directory, smoke, monkeypatch
):
    # The controls' tables and the figures take long to generate, and are not checked here.
    monkeypatch.setattr("ufc_jax.evaluation.plan.evaluate_controls", lambda *_: {})
    monkeypatch.setattr(type(ufc_jax.load(smoke)), "sheets", lambda *_: {})
    options = {"samplers": ["fast"], "siglip": "none", "batch_size": 1}
    report = ufc_jax.evaluate(smoke, step=[40, 30], **options)
    for title in ("Table 2", "Realism"):
        (actual,) = report.tables[title][f"{smoke} at 40: UFC-BERT, fast"]
        summaries = read_results(output_directory)["tables"][title]["UFC-BERT, fast"]
        expected = {key: summary["seeds"][0] for key, summary in summaries.items()}
        assert actual | {"seconds": 0} == expected | {"seconds": 0}
    rows = {k.rpartition(": ")[2]: x for k, (x,) in report.differences["Table 2"].items()}
    assert rows["VQGAN"]["psnr"] == 0 != rows["UFC-BERT, fast"]["psnr"]


def test_in_memory_model_is_evaluated_with_a_custom_sampler(toy):
    def sample_zeros(predict, key, preserved):
        return preserved.clip(0)

    options = {"split": "train", "subset": 2, "siglip": "none", "dinov2": "none"}
    report = ufc_jax.evaluate(toy, samplers=["fast", sample_zeros], **options)
    fast_psnr, zeros_psnr, *_ = (row[0].get("psnr") for row in report.tables["Table 2"].values())
    assert fast_psnr > 20 > zeros_psnr and report.method["pictures"] == 16
    assert "| UFC-BERT, sample_zeros |" in report.markdown()
    with pytest.raises(ufc_jax.UserError, match="where its data is"):
        ufc_jax.evaluate(toy.run.path)


def test_gan_r_precision_is_measured_with_an_external_encoder(gan_run, ball_data, tmp_path):
    settings = {"data.path": ball_data, "damsm.steps": 200, "damsm.batch_size": 8}
    settings |= {"damsm.warmup_steps": 0, "damsm.optimiser": "adamw", "damsm.network.width": 16}
    assert main(["--config=damsm", f"--workdir={tmp_path}/damsm", *format_flags(settings)]) == 0
    options = ["--siglip=none", "--dinov2=none", f"--damsm={tmp_path}/damsm", f"--out={tmp_path}"]
    assert main(["evaluate", f"--model={gan_run}", "--split=train", *options]) == 0
    table = read_results(tmp_path)["tables"]["Table 2"]
    # The encoder separates the four colors, which a GAN cannot reproduce after four steps.
    assert table["Real photos"]["outside_r_precision"]["mean"] == 1
    assert table["DM-GAN with VICTR"]["outside_r_precision"]["mean"] < 1
    assert {path.stem for path in tmp_path.glob("*.png")} == {"stages", "attention"}


def test_metrics_are_logged_during_training_and_select_the_best_step(tmp_path):
    settings = {"generator": "vqgan", "vqgan.review_every": 5, "vqgan.best_by": "precision"}
    settings |= {"vqgan.measures": ("dinov2_kernel",), "vqgan.adversarial_weight": 0}
    ufc_jax.train(make_smoke_config(settings), tmp_path)
    precision, kernel_distance = (
        read_logged_values(tmp_path / "vqgan", f"held_out/{name}")
        for name in ("precision", "dinov2_kernel")
    )
    assert kernel_distance[40] < kernel_distance[5]
    assert find_best_checkpoint(tmp_path / "vqgan").step == max(precision, key=precision.get)
