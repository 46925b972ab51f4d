"""Runs and exports of every released format load and resume. The archives are never rebuilt."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import ufc_jax
from tests.stored.build import generate_reference_output, make_configs
from ufc_jax.contracts.stage import Job
from ufc_jax.pipeline.checks import check_settings_unchanged
from ufc_jax.pipeline.stages import list_required_stages
from ufc_jax.settings.rules import flatten_config
from ufc_jax.storage.checkpoints import list_checkpoint_steps
from ufc_jax.storage.migrations import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def extracted_archive(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"format_{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def check_stored_settings(config):
    job = Job(config, Path(config.generator, "run"))
    for stage in map(job.stage, list_required_stages(config)):
        assert not stage.is_new
        check_settings_unchanged(stage, flatten_config(job.run.config))


@pytest.mark.parametrize("kind", ["run", "export"])
@pytest.mark.parametrize(("generator", "tolerance"), [("ufc_bert", 0), ("dmgan", 1)])
def test_model_generates_the_stored_codes_or_pixels(generator, tolerance, kind):
    expected = json.loads(Path(generator, "made.json").read_text())
    assert len(np.unique(expected)) > 4
    actual = generate_reference_output(f"{generator}/{kind}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_min_p_is_zero_in_a_model_that_predates_it():
    assert ufc_jax.load("ufc_bert/export").resolve_sampler(None).min_p == 0
    assert ufc_jax.load_config("ufc_bert/run").sampler.min_p == 0


@pytest.mark.parametrize("config", make_configs(), ids=lambda config: config.generator)
def test_current_config_matches_a_stored_run_unless_its_objective_differs(config):
    if config.generator == "ufc_bert":
        with pytest.raises(ufc_jax.UserError, match=r"hard_negatives=0\.0 \(now 0\.75\)"):
            check_stored_settings(config)
        (config := config.copy_and_resolve_references()).ufc_bert.update(
            hard_negatives=0.0, negative_keep="most probable", negative_temperature=1.0
        )
    check_stored_settings(config)


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["ufc_bert", "dmgan"])
def test_stored_run_resumes(generator):
    config = ufc_jax.load_config(workdir := Path(generator, "run"))
    steps = config[generator].steps
    config[generator].update(steps=steps + 2, checkpoint_every=1)
    ufc_jax.train(config, workdir, data="data")
    assert list_checkpoint_steps(workdir / generator) == [steps, steps + 1, steps + 2]
