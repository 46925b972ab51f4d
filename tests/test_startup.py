"""Tests that commands import only what they need, and that a step is compiled only once."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import encode_image, make_noise_image, make_smoke_config, write_files
from ufc_jax import STAGES
from ufc_jax.contracts.stage import Job
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.pipeline.configs import collect_settings
from ufc_jax.pipeline.planning import plan_stage_memory
from ufc_jax.pipeline.stages import collect_controls
from ufc_jax.training.compilation import StepProgram
from ufc_jax.training.programs import get_abstract_state
from ufc_jax.vqgan.network import DECODERS, ENCODERS

IMPORT_CHECK = """
import contextlib, sys
from ufc_jax.main import COMMANDS, main

for arguments in (["--help"], ["--version"], *([command, "--help"] for command in COMMANDS)):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"jax", "numpy"} & sys.modules.keys()
assert main(["inspect", "--data=data"]) == 0
assert not {"jax", "pandas"} & sys.modules.keys()
import ufc_jax.pipeline.loading
assert not {"torch", "tensorboardX", "scipy"} & sys.modules.keys()
import ufc_jax.training.hooks.log_writer
assert "torch" not in sys.modules
"""


def test_commands_do_not_import_slow_libraries_that_they_do_not_need(tmp_path):
    write_files(
        tmp_path / "data", {"a.png": encode_image(make_noise_image(16, 16)), "a.txt": "some noise"}
    )
    command = [sys.executable, "-c", IMPORT_CHECK]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert all(text in result.stdout for text in ("--guide", "--damsm", "pnag", "tokens  "))


def test_declarations_match_the_classes_that_they_describe():
    assert all(spec.name == name for name, spec in STAGES.items())
    models = [spec.model for spec in STAGES.values() if spec.model]
    assert collect_controls() == {x.name: x for model in models for x in model.offers(None)}
    assert all(map(collect_settings()["vqgan.network.encoder"].is_valid, ENCODERS))
    assert all(map(collect_settings()["vqgan.network.decoder"].is_valid, DECODERS))


@pytest.mark.parametrize("name", ["vqgan", "ufc_bert"])
def test_planned_step_equals_the_final_training_step(smoke_copy, name):
    shutil.rmtree(smoke_copy / name)
    stage, mesh = Job(make_smoke_config(), smoke_copy).stage(STAGES[name]), make_mesh(0)
    stage.get_data_fingerprint()  # reads the data, as `train` does before planning
    planned, built = plan_stage_memory(stage, mesh, 2**40), stage.build()
    abstract_state = get_abstract_state(built.init, bool(stage.s.get("average_share")), mesh)
    batch = built.batch(0, np.arange(stage.s.batch_size))
    actual = StepProgram(built.get_step_fn(stage.steps - 1), abstract_state, batch, mesh)
    assert planned.has_same_inputs(actual)
    assert planned.traced.lower().as_text() == actual.traced.lower().as_text()
