import shlex

from tests.launch.fake_cluster import METACHARACTER_FLAG


def test_dry_run_prints_one_command_per_process(cluster):
    def get_commands(**environment):
        output = cluster.run_script(
            "gpu_host", "--dry-run", "--config=m2c", METACHARACTER_FLAG, **environment
        ).stdout
        return sorted(map(shlex.split, output.splitlines()))

    assert get_commands() == [
        ["python", "-m", "ufc_jax.main", "train", "--config=m2c", METACHARACTER_FLAG]
    ]
    assert [line[-3:] for line in get_commands(PROCESSES="2")] == [
        ["--coordinator=127.0.0.1:29500", "--processes=2", f"--process-id={i}"] for i in (0, 1)
    ]
    assert not cluster.get_events()
