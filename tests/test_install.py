"""The package as users get it: installed in a new environment, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.installs

ROOT, UV = Path(__file__).parents[1], Path(sys.executable).with_name("uv")


def run_command(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository with the working tree in one commit."""
    directory = tmp_path_factory.mktemp("repository")
    file_names = run_command(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in file_names.splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=all"]):
        run_command("git", *command, cwd=directory)
    return directory


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_trains_a_config_by_its_name_and_generates(kind, repository, tmp_path):
    package = f"git+file://{repository}"
    if kind == "wheel":  # built from the source archive, which checks that archive too
        run_command(
            UV, "build", "--python", sys.executable, "--out-dir", "dist", repository, cwd=tmp_path
        )
        (package,) = tmp_path.glob("dist/*.whl")
    run_command(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run_command(
        UV,
        "pip",
        "install",
        "--python",
        "env",
        "-c",
        ROOT / "requirements.lock",
        package,
        cwd=tmp_path,
    )

    script = tmp_path / "env/bin/ufc-jax"
    run_command(script, "--config=smoke", cwd=tmp_path)
    run_command(script, "export", "--model=runs/smoke", "--out=shared", cwd=tmp_path)
    image_path = run_command(
        script, "generate", "--model=shared", "--out=out", "--text=cat", cwd=tmp_path
    )
    assert (tmp_path / image_path.strip()).read_bytes().startswith(b"\x89PNG")
    without_extra = subprocess.run(
        [script, "serve", "--model=shared"], capture_output=True, text=True
    )
    assert "needs the studio extra" in without_extra.stderr
