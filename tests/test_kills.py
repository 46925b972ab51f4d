"""`kill -9` at random moments. KILLS=20 runs more trials than CI does."""

import contextlib
import fnmatch
import hashlib
import itertools
import os
import random
import re
import signal
import subprocess
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.bucket import serve_fake_bucket
from tests.helpers import (
    COMMAND,
    EXACT_RESUME,
    format_flags,
    make_two_host_environment,
    read_logged_values,
)

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("KILLS", 0))
LATE_LOSSES = {"vqgan.adversarial_start": 0.5, "ufc_bert.fidelity_start": 0.4}
# (a file whose appearance triggers the kill, the maximum delay after it in seconds)
KILL_POINTS = [
    ("vqgan/checkpoints/{step}.orbax-checkpoint-tmp*", 0.05),
    ("ufc_bert/checkpoints/{step}", 0.4),
    ("ufc_bert/stage.json", 0.3),  # while the token cache is built
    ("ufc_bert/checkpoints/{step}.orbax-checkpoint-tmp*", 0.05),
    ("vqgan/checkpoints/{step}", 0.4),
    (".ufc_jax.lock", 0.3),  # while the data is checked
    ("vqgan/checkpoints/40.orbax-checkpoint-tmp*", 0.2),  # between the stages
    ("autoregressive/checkpoints/{step}*", 0.05),
]
BUCKET_TRIALS = [i for i in range(KILL_COUNT) if (i + 1) % len(KILL_POINTS)]  # no baseline stage


@contextlib.contextmanager
def start_process(command, environment):
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:  # after a timeout, `Popen.__exit__` would wait forever
                os.killpg(process.pid, signal.SIGKILL)


class DiskRun:
    """One host. Its late losses start partway, so that a resume must select the right phase."""

    stages = ("vqgan", "ufc_bert", "autoregressive")

    def __init__(self, directory):
        self.directory = directory

    def start_training(self):
        arguments = [f"--workdir={self.directory}", *format_flags(EXACT_RESUME | LATE_LOSSES)]
        return start_process([*COMMAND, "--config=smoke", *arguments], {})

    def has_file(self, pattern):
        return any(self.directory.glob(pattern))

    def fetch_workdir(self):
        return self.directory


class BucketRun:
    """Two hosts, whose workdir is in a fake bucket."""

    stages = ("vqgan", "ufc_bert")

    def __init__(self, directory, bucket, environment):
        self.directory, self.bucket, self.environment = directory, bucket, environment

    def start_training(self):
        settings = EXACT_RESUME | {"autoregressive.enabled": False}
        arguments = [f"--workdir=gs://lab/{self.directory.name}", *format_flags(settings)]
        command = ["launch/gpu_host.sh", "--config=smoke", "--import=tests.short_leases"]
        return start_process([*command, *arguments], self.environment | make_two_host_environment())

    def has_file(self, pattern):
        # In a bucket, Orbax writes a checkpoint under its final name and then adds a commit file.
        pattern = re.sub(r"/\d+$", r"\g<0>/commit_success.txt", pattern)
        pattern = pattern.replace(".orbax-checkpoint-tmp", "/")
        return any(fnmatch.filter(self.bucket.list_names(), f"{self.directory.name}/{pattern}"))

    def fetch_workdir(self):
        return self.bucket.download(self.directory.name, self.directory)


def finish_training(run):
    """Returns a digest of every stage's final state, and the logged losses."""
    with run.start_training() as process:
        stderr = process.communicate()[1]
    assert process.returncode == 0 and not re.search("damaged|corrupt", stderr), stderr
    digest, workdir = hashlib.sha256(), run.fetch_workdir()
    for stage, item in itertools.product(run.stages, ("params", "rest")):
        checkpointer, path = ocp.PyTreeCheckpointer(), workdir / stage / "checkpoints/40" / item
        metadata = checkpointer.metadata(path).item_metadata.tree
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata)
        for array in jax.tree.leaves(checkpointer.restore(path, restore_args=restore_args)):
            digest.update(array.tobytes())
    return digest.hexdigest(), [read_logged_values(workdir / stage, "loss") for stage in run.stages]


def interrupt_training(run, pattern, delay, signal_number):
    with run.start_training() as process:
        while process.poll() is None and not run.has_file(pattern):
            time.sleep(0.002)
        time.sleep(delay)
        os.killpg(process.pid, signal_number)
        return process.communicate()[1], process.returncode


def kill_and_finish(run, *trials):
    """Kills `run` once per trial. Their KILL_POINTS must be in the order that it reaches them."""
    for trial in trials:
        rng, (pattern, max_delay) = random.Random(trial), KILL_POINTS[trial % len(KILL_POINTS)]
        pattern, delay = pattern.format(step=rng.choice([10, 20, 30])), rng.uniform(0, max_delay)
        assert not run.has_file(pattern)
        stderr, status = interrupt_training(run, pattern, delay, signal.SIGKILL)
        assert status == -signal.SIGKILL and not re.search("damaged|corrupt", stderr), stderr
        assert not run.has_file(f"{run.stages[-1]}/checkpoints/40")
    return finish_training(run)


@pytest.fixture(scope="module")
def uninterrupted_result(tmp_path_factory):
    return finish_training(DiskRun(tmp_path_factory.mktemp("uninterrupted")))


@pytest.mark.parametrize("trials", [(i,) for i in range(KILL_COUNT)] or [(0, 2, 1)], ids=str)
def test_killed_run_ends_bit_identical(uninterrupted_result, tmp_path, trials):
    assert kill_and_finish(DiskRun(tmp_path), *trials) == uninterrupted_result


def test_sigterm_and_sigint_save_a_checkpoint_and_exit(uninterrupted_result, tmp_path):
    run = DiskRun(tmp_path)
    for stage, signal_number in (("vqgan", signal.SIGTERM), ("ufc_bert", signal.SIGINT)):
        stderr, status = interrupt_training(run, f"{stage}/checkpoints/10", 0, signal_number)
        assert (status, "Traceback" in stderr) == (128 + signal_number, False)
        assert f"Saved {stage} at step" in stderr
    assert finish_training(run)[0] == uninterrupted_result[0]


@pytest.fixture(scope="module")
def bucket_server():
    with serve_fake_bucket() as (bucket, environment):
        yield bucket, environment
    assert bucket.failure_count


@pytest.fixture(scope="module")
def uninterrupted_bucket_result(bucket_server, tmp_path_factory):
    return finish_training(BucketRun(tmp_path_factory.mktemp("uninterrupted"), *bucket_server))


@pytest.mark.parametrize("trial", BUCKET_TRIALS or [3])
def test_killed_run_on_two_hosts_and_a_bucket_ends_bit_identical(
    bucket_server, uninterrupted_bucket_result, tmp_path, trial
):
    actual = kill_and_finish(BucketRun(tmp_path, *bucket_server), trial)
    assert actual == uninterrupted_bucket_result
