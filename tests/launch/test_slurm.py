import os
import shlex
import signal

import pytest

from tests.launch.fake_cluster import METACHARACTER_FLAG


def submit_job(cluster, *behaviors, **environment):
    cluster.set_behaviors(*behaviors)
    job = cluster.start_script(
        "slurm", "--config=m2c", METACHARACTER_FLAG, "", "a\nb", **environment
    )
    cluster.wait_for_events("started", 2)
    return job


def send_time_limit_signal(cluster, job):
    assert cluster.get_events("sbatch --signal=B:USR1@")
    job.send_signal(signal.SIGUSR1)


def send_sigterm_to_tasks(cluster):
    for host in (0, 1):
        os.kill(cluster.get_trainer_pid(host), signal.SIGTERM)


def test_dry_run_prints_without_submitting(cluster):
    arguments = shlex.split(
        cluster.run_script("slurm", "--dry-run", METACHARACTER_FLAG, NODES="2", GPUS="4").stdout
    )
    assert {"sbatch", "--nodes=2", "--ntasks-per-node=4", "--cpus-per-task=8"} <= set(arguments)
    assert arguments[-6:] == [
        "python",
        "-m",
        "ufc_jax.main",
        "train",
        METACHARACTER_FLAG,
        "--coordinator=auto",
    ]
    assert not cluster.get_events()


def test_time_limit_saves_every_task_before_requeueing(cluster):
    send_time_limit_signal(cluster, job := submit_job(cluster, "train"))
    cluster.wait_for_exit(job)
    assert cluster.get_events("saved", "requeued")[2:] == ["requeued"]
    assert {"sbatch --requeue", "sbatch --open-mode=append"} <= set(cluster.get_events())
    assert cluster.get_trainer_arguments(1)[3:] == [
        "--config=m2c",
        METACHARACTER_FLAG,
        "",
        "a\nb",
        "--coordinator=auto",
    ]


@pytest.mark.parametrize("behaviors", [["compile"], ["compile", "hang"]])
def test_job_that_cannot_save_is_requeued(cluster, behaviors):
    send_time_limit_signal(cluster, job := submit_job(cluster, *behaviors, NOTICE="2"))
    cluster.wait_for_exit(job)
    assert cluster.get_events("saved", "requeued") == ["requeued"]


def test_preempted_job_saves_and_is_requeued_regardless_of_runtime(cluster):
    job = submit_job(cluster, "train", AGE="1")
    cluster.write_file("preempted", "2030-01-01T00:00:00")
    send_sigterm_to_tasks(cluster)
    cluster.wait_for_exit(job)
    assert cluster.get_events("saved", "requeued")[2:] == ["requeued"]


@pytest.mark.parametrize(("behavior", "status"), [("finish", 0), ("fail", 1), ("crash", 134)])
def test_job_exits_with_the_trainer_status(cluster, behavior, status):
    assert cluster.wait_for_exit(submit_job(cluster, behavior)).returncode == status
    assert not cluster.get_events("requeued")


@pytest.mark.parametrize(("behavior", "status"), [("finish-when-stopped", 0), ("fail-to-save", 1)])
def test_job_that_exits_after_the_time_limit_signal_is_not_requeued(cluster, behavior, status):
    send_time_limit_signal(cluster, job := submit_job(cluster, behavior))
    assert cluster.wait_for_exit(job).returncode == status
    assert not cluster.get_events("requeued")


def test_one_failed_task_ends_the_job(cluster):
    assert cluster.wait_for_exit(submit_job(cluster, "fail", "hang", NOTICE="1")).returncode
    assert not cluster.get_events("requeued")


@pytest.mark.parametrize("signals_job_script", [True, False])
def test_scancel_saves_without_requeueing(cluster, signals_job_script):
    job = submit_job(cluster, "train")
    if signals_job_script:
        job.terminate()
    send_sigterm_to_tasks(cluster)
    assert cluster.wait_for_exit(job).returncode == 143
    assert sorted(cluster.get_events("saved", "requeued")) == ["saved 0", "saved 1"]


@pytest.mark.parametrize("is_signal_delivered", [True, False])
def test_scancel_after_the_time_limit_signal_prevents_requeueing(cluster, is_signal_delivered):
    send_time_limit_signal(cluster, job := submit_job(cluster, "hang"))
    cluster.wait_for_events("signalled")
    if is_signal_delivered:
        job.terminate()
    else:
        cluster.write_file("cancelled", "")
    cluster.set_behaviors("crash")
    cluster.wait_for_exit(job)
    assert not cluster.get_events("requeued")


@pytest.mark.parametrize(
    ("environment", "remedy"),
    [({"AGE": "30"}, "Raise the time limit"), ({"SLURM_RESTART_COUNT": "100"}, "RESTARTS=100")],
)
def test_job_is_not_requeued_indefinitely(cluster, environment, remedy):
    send_time_limit_signal(cluster, job := submit_job(cluster, "train", **environment))
    assert remedy in cluster.wait_for_exit(job).stdout
    assert len(cluster.get_events("saved")) == 2 and not cluster.get_events("requeued")


@pytest.mark.parametrize("name", ["NOTICE", "RESTARTS"])
def test_non_integer_variable_is_rejected(cluster, name):
    result = cluster.run_script("slurm", **{name: "5m"})
    assert result.returncode == 1 and name in result.stdout and not cluster.get_events()
