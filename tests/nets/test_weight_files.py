import io
import pickle
import random
import struct
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError
from safetensors.numpy import save_file

from ufc_jax import UserError
from ufc_jax.nets.torch_file import read_torch_file
from ufc_jax.nets.weights import locate_file, read_weights
from ufc_jax.vqgan.pretrained import FIRST_LAYER_KEY, _select_vqgan

MAX_BYTES = 2**24


def make_checkpoint(values, is_zip):
    """Returns the bytes that `torch.save({"w": values})` writes, for float32 values."""

    def dump_value(value):
        return pickle.dumps(value, 2)[2:-1]

    strides = tuple(stride // 4 for stride in values.strides)
    content = (
        b"\x80\x02}" + dump_value("w") + b"ctorch._utils\n_rebuild_tensor_v2\n(("
        + dump_value("storage") + b"ctorch\nFloatStorage\n" + dump_value("0") + b"tQ"
        + b"".join(map(dump_value, (0, values.shape, strides))) + b"tRs."
    )  # fmt: skip
    if not is_zip:
        storage = struct.pack("<q", values.size) + values.tobytes()
        return pickle.dumps(0, 2) * 3 + content + pickle.dumps(["0"], 2) + storage
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", content)
        archive.writestr("a/data/0", values.tobytes())
    return file.getvalue()


def read_within_memory_limit(path, content):
    """Returns the tensors, or None after a UserError, and asserts a bounded peak allocation."""
    path.write_bytes(content)
    tracemalloc.start()
    try:
        return read_torch_file(path)
    except UserError:
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MAX_BYTES


@pytest.mark.timeout(120)  # corrupt input must not hang the reader; this takes about a second
@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoint_is_read_exactly_and_corruption_is_a_user_error(tmp_path, is_zip):
    path = tmp_path / "a.pth"
    for seed in range(100):
        rng = random.Random(seed)
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        values = np.random.default_rng(seed).random(shape, np.float32)
        content = bytearray(make_checkpoint(values, is_zip))
        np.testing.assert_array_equal(read_within_memory_limit(path, content)["w"], values)
        index = rng.randrange(len(content))
        assert read_within_memory_limit(path, content[:index]) is None
        content[index] = rng.choice(b"rXB\x8e\x96\xff\x7f")  # opcodes that take a length
        tensors = read_within_memory_limit(path, content) or {}
        if is_zip and tensors:  # only this format has checksums
            np.testing.assert_array_equal(tensors["w"], values)


@pytest.mark.parametrize("opcode", [b"r", b"B", b"\x96"])
def test_tiny_pickle_cannot_allocate_for_a_large_index_or_length(tmp_path, opcode):
    content = b"\x80\x02N" + opcode + struct.pack("<Q" if opcode == b"\x96" else "<I", 2**26) + b"."
    assert read_within_memory_limit(tmp_path / "a.pth", content) is None


def test_bfloat16_weights_become_float32(tmp_path):
    save_file({"w": np.array([1.5], ml_dtypes.bfloat16)}, tmp_path / "a.safetensors")
    weights = read_weights(tmp_path / "a.safetensors")["w"]
    assert (weights.dtype, weights.tolist()) == (np.float32, [1.5])


def test_gated_repository_error_says_to_log_in(monkeypatch):
    def raise_gated(*args, **kwargs):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("ufc_jax.nets.weights.hf_hub_download", raise_gated)
    with pytest.raises(UserError, match=r"is gated.*hf auth login"):
        locate_file("hf://org/name", "config.json")


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.vqgan.", "module.first_stage_model."])
def test_vqgan_key_prefix_is_removed(prefix):
    assert [*_select_vqgan({prefix + FIRST_LAYER_KEY: np.zeros((8, 3, 3, 3))}, "a")] == [
        FIRST_LAYER_KEY
    ]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([FIRST_LAYER_KEY], "in_channels=1"),
        (["quantize.embed.weight"], "Gumbel"),
        ([f"a.{FIRST_LAYER_KEY}", f"b.{FIRST_LAYER_KEY}"], "several VQGANs"),
    ],
)
def test_unsupported_vqgan_error_names_the_cause(keys, cause):
    with pytest.raises(UserError, match=cause):
        _select_vqgan(dict.fromkeys(keys, np.zeros((8, 1, 3, 3))), "a")
