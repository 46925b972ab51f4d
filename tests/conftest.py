import contextlib
import fcntl
import gc
import os
import pickle
import shutil
import socket
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import pytest

# Set before JAX starts, and inherited by every subprocess.
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
DATA_CACHE = tempfile.mkdtemp(prefix="ufc_jax_derived_")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("HF_HOME", str(USER_CACHE / "huggingface"))
os.environ.setdefault("UV_CACHE_DIR", str(USER_CACHE / "uv"))
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["XDG_CACHE_HOME"] = DATA_CACHE  # starts empty, since its keys do not cover the code

# Compilation dominates most tests. Cache keys cover the whole program, so runs can share entries.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # the `optimized` marker overrides it

# uv installs no bytecode, so each subprocess would otherwise compile JAX and PyTorch from source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

GETADDRINFO = socket.getaddrinfo


def pytest_unconfigure():
    shutil.rmtree(DATA_CACHE)


@pytest.hookimpl(trylast=True)  # after `-m` has deselected tests
def pytest_collection_modifyitems(items):
    """One worker trains `smoke` first, while the other runs the files that do not need it."""
    paths = sorted({item.path for item in items if "smoke" in item.fixturenames})
    priorities = {path: 1 if index else -1 for index, path in enumerate(paths)}
    items.sort(key=lambda item: priorities.get(item.path, 0))


@pytest.fixture(autouse=True)
def apply_optimized_marker(request):
    from tests.helpers import enable_optimizations

    is_marked = request.node.get_closest_marker("optimized")
    with enable_optimizations() if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Returns `build(directory)`. The first xdist worker to ask calls it, and the others wait."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get_result(name, build):
        directory, result_path = root / name, root / f"{name}.pickle"
        with (root / f"{name}.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not result_path.exists():
                shutil.rmtree(directory, ignore_errors=True)  # of a build that failed
                directory.mkdir()
                result_path.write_bytes(pickle.dumps(build(directory)))
        return pickle.loads(result_path.read_bytes())

    return get_result


@pytest.fixture(scope="session", autouse=True)
def no_network():
    attempts = []

    def resolve_local_host(host, *args, **kwargs):
        if host not in ("localhost", "127.0.0.1"):
            attempts.append(host)
            raise OSError(f"A test tried to resolve {host}")
        return GETADDRINFO(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_local_host)
        yield
    assert not attempts


@pytest.fixture(scope="module", autouse=True)
def limit_memory_mappings():
    """Each compiled program takes memory mappings, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 25_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture
def memory_cap():
    """Fails a test that allocates 16 MiB, as a reader might for a small but corrupt file."""
    tracemalloc.start()
    yield
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**24


@pytest.fixture
def hub(monkeypatch):
    """Lets a test fetch named pretrained models."""
    monkeypatch.setattr(socket, "getaddrinfo", GETADDRINFO)


@pytest.fixture
def small_metric_networks(monkeypatch):
    """For tests of `evaluate` that check no value of FID, LPIPS or SigLIP.

    Inception reads 75 pixels a side instead of 299, VGG keeps two levels, and SigLIP one block.
    The feature networks compile with optimizations, since they run on many images.
    """
    from tests.helpers import enable_optimizations
    from ufc_jax.metrics import features, pairs
    from ufc_jax.nets import siglip

    resize, load_levels = features.preprocess_image, pairs.load_lpips_on_devices
    load_siglip, extract_optimized = (
        siglip.load_siglip,
        enable_optimizations()(features._extract_features),
    )

    def load_shallow_siglip(source):
        towers = load_siglip(source)
        return [(encoder, tower._replace(blocks=tower.blocks[:1])) for encoder, tower in towers]

    monkeypatch.setattr(features, "preprocess_image", lambda image: resize(image)[::4, ::4])
    monkeypatch.setattr(features, "_extract_features", extract_optimized)
    monkeypatch.setattr(features, "VERSION", "75 pixels")  # part of the feature cache's key
    monkeypatch.setattr(pairs, "load_lpips_on_devices", lambda vgg: load_levels(vgg)[:2])
    monkeypatch.setattr(siglip, "load_siglip", load_shallow_siglip)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Layers take an H100's paths, with a fake in place of cuDNN's attention."""
    from tests.nets.fake_cudnn import dot_product_attention

    monkeypatch.setattr("ufc_jax.nets.cudnn.dot_product_attention", dot_product_attention)
    monkeypatch.setattr("ufc_jax.nets.cudnn.get_compute_capability", lambda: 9)
    for module in ("attention", "convolution", "layers"):
        monkeypatch.setattr(f"ufc_jax.nets.{module}.get_platform", lambda: "gpu")


def train_from_cli(arguments, workdir):
    from ufc_jax.main import main

    assert main([*arguments, f"--workdir={workdir}"]) == 0
    return workdir


def copy_for_worker(workdir, tmp_path_factory):
    """`train` locks its workdir even if it then rejects the config, so workers cannot share one."""
    return shutil.copytree(workdir, tmp_path_factory.mktemp(workdir.name), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def smoke(build_once, tmp_path_factory):
    """A finished run of the smoke config. Tests that change it take `smoke_copy`."""
    workdir = build_once("smoke", partial(train_from_cli, ["--config=configs/smoke.py"]))
    return copy_for_worker(workdir, tmp_path_factory)


@pytest.fixture
def smoke_copy(smoke, tmp_path):
    return shutil.copytree(smoke, tmp_path / "run")


@pytest.fixture(scope="session")
def model(smoke):
    import ufc_jax

    return ufc_jax.load(smoke)


@pytest.fixture(scope="session")
def ball_data(build_once):
    from tests.helpers import write_ball_dataset

    return build_once("balls", write_ball_dataset)


@pytest.fixture(scope="session")
def toy(build_once, tmp_path_factory):
    """A model that has learned the balls' colors, from Python. `logged` is what `on_log` got."""
    import ufc_jax
    from tests.helpers import TOY, enable_optimizations, make_ball_pairs, make_smoke_config

    config = make_smoke_config(TOY | {"vqgan.review_every": 0})

    def train_toy(workdir):
        log_rows = []
        with enable_optimizations():
            ufc_jax.train(config, workdir, make_ball_pairs(), log_rows.append)
        return workdir, log_rows

    workdir, log_rows = build_once("toy", train_toy)
    # Every stage is finished, so this only returns the model with its in-memory data.
    with enable_optimizations():
        model = ufc_jax.train(config, copy_for_worker(workdir, tmp_path_factory), make_ball_pairs())
    model.logged = log_rows
    return model


@pytest.fixture(scope="session")
def gan_run(build_once, ball_data, tmp_path_factory):
    """A finished run of a tiny DM-GAN with VICTR."""
    from tests.helpers import make_tiny_gan_flags

    arguments = make_tiny_gan_flags("dmgan", ball_data, **{"dmgan.victr": True})
    workdir = build_once("dmgan", partial(train_from_cli, arguments))
    return copy_for_worker(workdir, tmp_path_factory)
