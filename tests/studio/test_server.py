"""Tests of the server's access rules, validation and concurrency."""

import io
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

from tests.helpers import COMMAND, find_free_port, make_noise_image
from tests.studio.driver import serve_studio
from ufc_jax.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def client(smoke, output_directory):
    """A client of a server in this process, where the `no_network` fixture applies."""
    with (
        serve_studio(smoke, output_directory) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        yield client


def send_form(client, files=(), headers=None, **form):
    parts = [("files", ("file", content)) for content in files]
    return client.post("generate", data={"form": json.dumps(form)}, files=parts, headers=headers)


def test_concurrent_requests_keep_their_seeds(client, model):
    def fetch_first_image(seed):
        name = send_form(client, text="cat", seed=seed).json()["results"][0]["name"]
        return Image.open(io.BytesIO(client.get(f"results/{name}").content)).tobytes()

    with ThreadPoolExecutor(20) as pool:
        actual = [*pool.map(fetch_first_image, range(20))]
    assert actual == [model.generate("cat", num=4, seed=seed)[0].tobytes() for seed in range(20)]
    assert len({*actual}) == 20


def test_server_listens_on_an_ipv6_address(smoke, tmp_path):
    from ufc_jax.studio.server import run_server

    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6 loopback address.")
    with run_server(str(smoke), tmp_path, "::1", 0) as url:
        assert url.startswith("http://[::1]:")


def test_only_results_and_saved_inputs_are_served(client, output_directory, tmp_path):
    result_name = send_form(client).json()["results"][0]["name"]
    (output_directory / "inputs").mkdir(exist_ok=True)
    for path in (
        output_directory / "2024-holiday.png",
        output_directory / "inputs/unrelated.png",
        tmp_path / "outside.png",
    ):
        make_noise_image(8, 8).save(path)
    (output_directory / "0500-link.png").symlink_to(output_directory / result_name)
    (output_directory / "inputs/0123456789ab.png").symlink_to(tmp_path / "outside.png")
    names = (
        "2024-holiday.png",
        "0500-link.png",
        "unrelated.png",
        "0123456789ab.png",
        "..%2Foutside.png",
    )
    for route in ("results", "previews", "thumbnails", "inputs", "page"):
        assert {client.get(f"{route}/{name}").status_code for name in names} == {404}
    assert client.get("page/..%2Fserver.py").status_code == 404
    assert not {*names} & {x["name"] for x in client.get("history").json()["results"]}
    for path in (str(tmp_path / "outside.png"), f"{client.base_url}/results/{result_name}"):
        assert "no uploaded file" in send_form(client, controls={"references": [path]}).text


def test_other_hosts_and_origins_are_rejected(client):
    assert client.get("model").status_code == 200
    assert client.get("model", headers={"Host": "studio.invalid"}).status_code == 403
    for origin in ("http://site.invalid", "http://127.0.0.1:1", "null"):
        assert send_form(client, headers={"Origin": origin}).status_code == 403


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"num": 17}, "from 1 to 16"),
        ({"seed": None}, "must be an integer"),
        ({"text": "a" * 2001}, "The prompt has 2,001 characters; the maximum is 2,000"),
        ({"controls": {"negative": "a" * 2001}}, "negative has 2,001 characters"),
        ({"controls": {"negative": ["a"]}}, "negative must be a string"),
        ({"controls": {"references": ["0"] * 4}}, "a list of at most 3"),
        ({"controls": {"guidance": "much"}}, "cannot be 'much'"),
        ({"controls": {"guide": "0"}}, "no control 'guide'"),
        ({"step": "7"}, "and not at '7'"),
    ],
)
def test_invalid_form_returns_a_message(client, form, cause):
    assert cause in send_form(client, **form).json()["detail"]


def test_large_upload_and_occupied_port_are_rejected(client, smoke, tmp_path, capsys):
    assert send_form(client, [bytes(51 * 2**20)]).status_code == 413
    arguments = f"--model={smoke}", f"--port={client.base_url.port}", f"--out={tmp_path}"
    assert main(["serve", *arguments]) == 1
    assert "Try another --port" in capsys.readouterr().err


def test_serve_command_runs_until_sigterm(smoke, tmp_path):
    command = [*COMMAND, "serve", f"--model={smoke}", f"--port={(port := find_free_port())}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(f"http://127.0.0.1:{port}" in line for line in process.stderr)
            assert "Generate" in httpx.get(f"http://127.0.0.1:{port}", trust_env=False).text
        finally:
            process.terminate()
            errors = process.communicate(timeout=60)[1]
    assert process.returncode == 0 and "Traceback" not in errors, errors
