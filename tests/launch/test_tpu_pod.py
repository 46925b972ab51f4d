import os
import shlex
import shutil
import signal

import pytest

from tests.launch.fake_cluster import FAKE_COMMANDS, METACHARACTER_FLAG, wait_until

FLAGS = ("--config=m2c", "--workdir=gs://bucket/run", METACHARACTER_FLAG)
READY = "READY\tHEALTHY"
SPOT_FLAGS = "--accelerator-type=v5litepod-16 --spot"
PROVISIONING_COMMANDS = ("queued-resources create", "queued-resources delete")


@pytest.fixture(autouse=True)
def pod(cluster):
    cluster.environment |= {"TPU": "pod", "ZONE": "z", "POLL": "0.02"}
    cluster.write_file("pod", READY)
    cluster.set_behaviors("train")


def start_training(cluster, **environment):
    script = cluster.start_script("tpu_pod", *FLAGS, **environment)
    cluster.wait_for_events("started", 2)
    return script


def wait_for_full_poll(cluster):
    """Returns once the script has completed one iteration of its polling loop."""
    cluster.wait_for_events("tpu-vm describe", len(cluster.get_events("tpu-vm describe")) + 2)


def finish_training(cluster, script, start_count):
    cluster.wait_for_events("started", 2 * start_count)
    cluster.set_behaviors("finish")
    result = cluster.wait_for_exit(script)
    assert result.returncode == 0, result.stdout
    assert (
        sorted(cluster.get_events("started"))
        == ["started 0"] * start_count + ["started 1"] * start_count
    )
    return result.stdout


def send_sighup(script):
    os.killpg(script.pid, signal.SIGHUP)
    script.wait(timeout=20)


def kill_host(cluster, host):
    os.killpg(os.getpgid(cluster.get_trainer_pid(host)), signal.SIGKILL)


def simulate_preemption(cluster):
    cluster.write_file("pod", "PREEMPTED\t")
    wait_for_full_poll(cluster)
    for host in (0, 1):
        kill_host(cluster, host)
        shutil.rmtree(cluster.root / f"host{host}")
    cluster.write_file("request", "SUSPENDED")


def test_dry_run_prints_without_calling_gcloud(cluster):
    lines = cluster.run_script("tpu_pod", "--dry-run", *FLAGS, CREATE=SPOT_FLAGS).stdout
    arguments = shlex.split(lines)
    assert {"gcloud", "pod", "--zone=z", "--worker=all", "create", "scp"} <= set(arguments)
    command = [word for word in arguments if word.startswith("--command=")][-1]
    train = ["python", "-m", "ufc_jax.main", "train", *FLAGS, "--coordinator=auto"]
    assert shlex.split(command)[-len(train) :] == train
    assert not cluster.get_events()


@pytest.mark.parametrize("flags", [[], ["--workdir"], ["--workdir="], ["--workdir=runs/a"]])
def test_missing_or_relative_workdir_is_rejected(cluster, flags):
    result = cluster.run_script("tpu_pod", "--config=m2c", *flags)
    assert (
        result.returncode == 1 and "--workdir=gs://" in result.stdout and not cluster.get_events()
    )


def test_new_hosts_receive_the_package_and_the_files_in_flags(cluster):
    for name in ("home/my configs/a.py", "home/home.py", "parts.py", "other/parts.py"):
        cluster.write_file(name, name)
    flags = ["--config=my configs/a.py", "--import=a.module", "--workdir", "gs://b/r", "a\nb", ""]
    external_flags = ["--import", "../parts.py", "--import", cluster.root / "other/parts.py"]
    cluster.set_behaviors("finish")
    finish_training(
        cluster,
        cluster.start_script("tpu_pod", *flags, *external_flags, "--import", "~/home.py"),
        start_count=1,
    )
    for host in (0, 1):
        arguments, directory = (
            cluster.get_trainer_arguments(host)[3:],
            cluster.root / f"directory.{host}",
        )
        assert arguments[:6] == flags and arguments[-1] == "--coordinator=auto"
        assert directory.resolve().is_relative_to(cluster.root / f"host{host}")
        assert (directory / "my configs/a.py").exists()
        uploaded_contents = [(directory / path).read_text() for path in arguments[7::2]]
        assert uploaded_contents == ["parts.py", "other/parts.py", "home/home.py"]
        assert (cluster.root / f"interpreter.{host}").read_text().endswith("/venv/bin/python\n")


def test_python_variable_skips_installation(cluster):
    for host in (0, 1):
        (cluster.root / f"host{host}").mkdir()
        (cluster.root / f"host{host}/mine").symlink_to(FAKE_COMMANDS)
    finish_training(cluster, start_training(cluster, PYTHON="mine/python"), start_count=1)
    assert not cluster.get_events("installed")
    assert cluster.get_trainer_arguments(1)[3:] == [*FLAGS, "--coordinator=auto"]


def test_run_survives_sighup_and_the_script_reattaches(cluster):
    script = start_training(cluster)
    wait_for_full_poll(cluster)
    send_sighup(script)
    other = cluster.run_script("tpu_pod", *FLAGS, "--config.seed=1")
    assert other.returncode == 1 and "other flags" in other.stdout
    script = cluster.start_script("tpu_pod", *FLAGS)
    wait_for_full_poll(cluster)
    assert "step 1" in finish_training(cluster, script, start_count=1)
    assert not cluster.get_events("saved")


@pytest.mark.parametrize("fault_file", ["offline", "down.1"])
def test_lost_connection_does_not_restart_the_run(cluster, fault_file):
    script = start_training(cluster)
    wait_for_full_poll(cluster)
    cluster.write_file(fault_file, "")
    wait_for_full_poll(cluster)
    (cluster.root / fault_file).unlink()
    finish_training(cluster, script, start_count=1)


@pytest.mark.parametrize(
    ("behavior", "message"), [("fail", "no such data"), ("crash", "status 134")]
)
def test_a_failure_is_reported_and_not_restarted(cluster, behavior, message):
    cluster.set_behaviors("train", behavior)
    result = cluster.run_script("tpu_pod", *FLAGS)
    assert result.returncode == 1 and message in result.stdout
    assert cluster.get_events("started 1") == ["started 1"]
    assert len(cluster.get_events("saved 0")) == len(cluster.get_events("started 0"))


def test_failure_while_detached_is_reported_before_restarting(cluster):
    send_sighup(start_training(cluster))
    cluster.set_behaviors("fail")
    wait_until(lambda: len(list(cluster.root.glob("host?/.ufc-jax/outcome"))) == 2)
    assert "no such data" in cluster.run_script("tpu_pod", *FLAGS).stdout
    assert len(cluster.get_events("started")) == 2
    cluster.set_behaviors("train")
    finish_training(cluster, cluster.start_script("tpu_pod", *FLAGS), start_count=2)


def test_a_failed_install_is_reported(cluster):
    cluster.write_file("no_index.1", "")
    result = cluster.run_script("tpu_pod", *FLAGS)
    assert result.returncode == 1 and "Failed to fetch" in result.stdout


def test_run_resumes_after_maintenance(cluster):
    script = start_training(cluster)
    cluster.write_file("pod", "READY\tUNHEALTHY_MAINTENANCE")
    wait_for_full_poll(cluster)
    for host in (0, 1):
        os.kill(cluster.get_trainer_pid(host), signal.SIGTERM)
    cluster.wait_for_events("saved", 2)
    wait_for_full_poll(cluster)
    assert len(cluster.get_events("started")) == 2
    cluster.write_file("pod", READY)
    finish_training(cluster, script, start_count=2)


def test_host_reboot_restarts_all_hosts_up_to_the_limit(cluster):
    script = start_training(cluster, RESTARTS="1")
    kill_host(cluster, 1)
    cluster.wait_for_events("started", 4)
    assert cluster.get_events("saved") == ["saved 0"]
    kill_host(cluster, 0)
    result = cluster.wait_for_exit(script)
    assert result.returncode == 1 and "RESTARTS=1" in result.stdout
    assert len(cluster.get_events("started")) == 4


def test_failure_caused_by_a_lost_host_restarts_the_run(cluster):
    send_sighup(start_training(cluster))
    kill_host(cluster, 1)
    cluster.set_behaviors("fail")
    wait_until((cluster.root / "host0/.ufc-jax/outcome").exists)
    cluster.set_behaviors("train")
    finish_training(cluster, cluster.start_script("tpu_pod", *FLAGS), start_count=2)


def test_script_waits_for_a_preempted_pod(cluster):
    script = start_training(cluster)
    simulate_preemption(cluster)
    wait_for_full_poll(cluster)
    cluster.write_file("pod", READY)
    assert "Waiting for it to be recreated" in finish_training(cluster, script, start_count=2)
    assert not cluster.get_events(*PROVISIONING_COMMANDS)


def test_create_variable_provisions_and_replaces_the_pod(cluster):
    (cluster.root / "pod").unlink()
    script = start_training(cluster, CREATE=SPOT_FLAGS)
    simulate_preemption(cluster)
    finish_training(cluster, script, start_count=2)
    assert cluster.get_events(*PROVISIONING_COMMANDS) == [
        *PROVISIONING_COMMANDS,
        PROVISIONING_COMMANDS[0],
    ]
    assert cluster.get_events("created")[0].startswith(f"created pod --node-id=pod {SPOT_FLAGS}")


def test_manually_deleted_pod_is_not_recreated(cluster):
    start_training(cluster, CREATE=SPOT_FLAGS)
    (cluster.root / "pod").unlink()
    wait_for_full_poll(cluster)
    assert not cluster.get_events(*PROVISIONING_COMMANDS)


@pytest.mark.parametrize(
    ("files", "create", "message"),
    [
        ({}, "", "no pod named pod"),
        ({"offline": ""}, SPOT_FLAGS, "auth tokens"),
        ({"request": "FAILED"}, SPOT_FLAGS, "has failed"),
    ],
)
def test_unavailable_pod_is_an_error(cluster, files, create, message):
    (cluster.root / "pod").unlink()
    for name, text in files.items():
        cluster.write_file(name, text)
    result = cluster.run_script("tpu_pod", *FLAGS, CREATE=create)
    assert (
        result.returncode == 1
        and message in result.stdout
        and not cluster.get_events(*PROVISIONING_COMMANDS)
    )


def test_stop_saves_and_does_not_restart_until_the_next_call(cluster):
    script = start_training(cluster)
    assert cluster.run_script("tpu_pod", "--stop").returncode == 0
    assert len(cluster.get_events("saved")) == 2
    assert (
        cluster.wait_for_exit(script).returncode == 143 and len(cluster.get_events("started")) == 2
    )
    finish_training(cluster, cluster.start_script("tpu_pod", *FLAGS), start_count=2)
