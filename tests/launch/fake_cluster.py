"""A directory that holds the state of a fake Slurm cluster or TPU pod, for `fake_commands/`."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

FAKE_COMMANDS = Path(__file__).parent / "fake_commands"
LAUNCH_DIRECTORY = Path(__file__).parents[2] / "launch"
METACHARACTER_FLAG = '--config.data.path=/my  images/it\'s $(here); `红色` & "more" \\ *!'
TIMEOUT_SECONDS = 20


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class FakeCluster:
    def __init__(self, root):
        self.root, self.home, self.processes = root, root / "home", []
        self.home.mkdir()
        self.write_file("events", "")
        path = f"{FAKE_COMMANDS}:{os.environ['PATH']}"
        self.environment = {"PATH": path, "CLUSTER": root, "HOME": self.home, "TMPDIR": root}

    def write_file(self, name, text):
        """Writes atomically, since the fake commands poll these files."""
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / "temporary").write_text(text)
        (self.root / "temporary").replace(self.root / name)

    def set_behaviors(self, *behaviors):
        """Controls the two trainers (`fake_commands/python`). A single value applies to both."""
        self.write_file("behavior.0", behaviors[0])
        self.write_file("behavior.1", behaviors[-1])

    def get_events(self, *prefixes):
        lines = (self.root / "events").read_text().splitlines()
        return [line for line in lines if line.startswith(prefixes or "")]

    def wait_for_events(self, prefix, count=1):
        wait_until(lambda: len(self.get_events(prefix)) >= count)

    def get_trainer_arguments(self, host):
        return (self.root / f"arguments.{host}").read_text().split("\0")[:-1]

    def get_trainer_pid(self, host):
        return int((self.root / f"pid.{host}").read_text())

    def start_script(self, name, *flags, **environment):
        process = subprocess.Popen(
            [LAUNCH_DIRECTORY / f"{name}.sh", *flags],
            cwd=self.home,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def wait_for_exit(self, process):
        output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        return subprocess.CompletedProcess(process.args, process.returncode, output)

    def run_script(self, name, *flags, **environment):
        return self.wait_for_exit(self.start_script(name, *flags, **environment))

    def close(self):
        self.write_file("closed", "")  # the trainers exit when this file appears
        for process in self.processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            process.stdout.close()
