"""The device count, the process count and the memory settings change nothing but rounding."""

import os
import shutil
import subprocess
from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

from tests.helpers import (
    COMMAND,
    EXACT_RESUME,
    format_flags,
    make_tiny_gan_flags,
    make_two_host_environment,
    read_logged_values,
)
from ufc_jax.main import main
from ufc_jax.storage.checkpoints import read_params

pytestmark = pytest.mark.slow

STAGES = ("vqgan", "ufc_bert", "autoregressive")
STAGE_SETTINGS = {"steps": 4, "log_every": 1, "checkpoint_every": 2, "learning_rate": 3e-4}
SETTINGS = EXACT_RESUME | {f"{x}.{k}": v for x in STAGES for k, v in STAGE_SETTINGS.items()}


def run_command(command, environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def make_train_flags(workdir, settings=None):
    return ["--config=smoke", f"--workdir={workdir}", *format_flags(SETTINGS | (settings or {}))]


def assert_same_losses(workdir, expected_workdir):
    for stage in STAGES:
        losses = read_logged_values(workdir / stage, "loss")
        assert len(losses) == 4
        assert losses == pytest.approx(
            read_logged_values(expected_workdir / stage, "loss"), abs=1e-4
        )


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("single_device")
    assert main(make_train_flags(workdir)) == 0
    return workdir


def test_fsdp_with_accumulation_and_remat_equals_one_device(single_device_run, tmp_path):
    settings = {"fsdp": 2, "vqgan.remat": True, "ufc_bert.remat": True, "ufc_bert.accumulate": 2}
    run_command([*COMMAND, *make_train_flags(tmp_path, settings)], {"JAX_NUM_CPU_DEVICES": "4"})
    assert_same_losses(tmp_path, single_device_run)
    for item in ("params", "rest"):
        assert "fsdp" in (tmp_path / "ufc_bert/checkpoints/4" / item / "_sharding").read_text()


def test_generation_on_eight_devices_equals_one_device(single_device_run, tmp_path):
    arguments = ["generate", f"--model={single_device_run}", "--text=cat", "--num=7"]
    run_command([*COMMAND, *arguments, f"--out={tmp_path}/8"], {"JAX_NUM_CPU_DEVICES": "8"})
    assert main([*arguments, f"--out={tmp_path}/1"]) == 0
    actual, expected = (np.int64([*map(Image.open, sorted(tmp_path.glob(f"{n}/*")))]) for n in "81")
    assert len(actual) == 7
    np.testing.assert_allclose(actual, expected, atol=1)


def test_two_hosts_equal_one_host_which_resumes_their_checkpoint(single_device_run, tmp_path):
    """With evaluations, on a shared disk that shows new files late and has no `flock`."""
    arguments = make_train_flags(
        tmp_path,
        {"vqgan.review_every": 4, "ufc_bert.review_every": 4, "autoregressive.review_every": 0},
    )
    environment = make_two_host_environment() | {"SHARED_DISK": str(tmp_path)}
    run_command(
        ["launch/gpu_host.sh", "--import=tests.fake_shared_filesystem", *arguments], environment
    )
    assert_same_losses(tmp_path, single_device_run)

    shutil.rmtree(tmp_path / "ufc_bert/checkpoints/4")
    assert main(make_train_flags(tmp_path)) == 0
    assert_same_losses(tmp_path, single_device_run)


def test_gan_on_two_hosts_of_two_devices_equals_one_device(gan_run, ball_data, tmp_path):
    """Batch statistics and DAMSM's negatives must come from the global batch."""
    arguments = make_tiny_gan_flags(
        "dmgan", ball_data, **{"dmgan.victr": True, "damsm.review_every": 0}
    )
    environment = make_two_host_environment() | {"JAX_NUM_CPU_DEVICES": "2"}
    run_command(["launch/gpu_host.sh", *arguments, f"--workdir={tmp_path}"], environment)
    for stage, key in (("damsm", "loss"), ("dmgan", "loss"), ("dmgan", "discriminator")):
        actual, expected = (
            read_logged_values(workdir / stage, key) for workdir in (tmp_path, gan_run)
        )
        assert len(actual) == 4 and actual == pytest.approx(expected, rel=1e-3)
    actual, expected = (read_params(x / "dmgan")["batch_stats"] for x in (tmp_path, gan_run))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3), actual, expected)
