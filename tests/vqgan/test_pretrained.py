"""Imports randomly initialized VQGANs that taming-transformers and diffusers saved."""

import os
import sys

import numpy as np
import pytest

import ufc_jax
from tests.helpers import NO_EVALS, make_noise_image, make_smoke_config
from ufc_jax.nets import weights
from ufc_jax.nets.torch_file import read_torch_file

pytestmark = pytest.mark.peers


def assert_matches_torch(vqgan, images, encode, decode, min_pixel):
    """`encode` and `decode` are the PyTorch model's, for pixels in [min_pixel, 1]."""
    import torch

    with torch.no_grad():
        codes = encode(torch.tensor(images).permute(0, 3, 1, 2) / 255 * (1 - min_pixel) + min_pixel)
        pixels = (decode(codes).permute(0, 2, 3, 1).numpy() - min_pixel) / (1 - min_pixel) * 2 - 1
    actual_codes = vqgan.encode(images)
    assert actual_codes.ravel().tolist() == codes.ravel().tolist()
    assert len(np.unique(actual_codes)) > 8
    decoded = vqgan.network.apply({"params": vqgan.params}, actual_codes, method="decode")
    np.testing.assert_allclose(decoded, pixels, atol=1e-3, rtol=0)


def test_taming_checkpoint_with_paper_architecture_matches_torch(tmp_path, monkeypatch):
    import torch
    from pytorch_lightning import utilities
    from pytorch_lightning.callbacks import ModelCheckpoint

    # taming imports a module that exists only in Lightning 1.
    monkeypatch.setitem(sys.modules, "pytorch_lightning.utilities.distributed", utilities)
    from taming.models.vqgan import VQModel

    torch.manual_seed(0)
    architecture = {
        "ch": 128,
        "ch_mult": [1, 1, 2, 2, 4],
        "num_res_blocks": 2,
        "attn_resolutions": [16],
    }
    io_options = {
        "double_z": False,
        "z_channels": 256,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
    }
    loss = {"target": "torch.nn.Linear", "params": {"in_features": 1, "out_features": 1}}
    torch_model = VQModel(architecture | io_options, loss, n_embed=1024, embed_dim=256).eval()
    torch_model.quantize.embedding.weight.data.normal_(0, 0.1)  # the initial codes are nearly equal
    torch.save(
        {"state_dict": torch_model.state_dict(), "callbacks": {ModelCheckpoint: {}}},
        tmp_path / "last.ckpt",
    )
    stage_two_state = {
        f"{x}_stage_model.{k}": v * (x == "first")
        for k, v in torch_model.state_dict().items()
        for x in ("first", "cond")
    }
    torch.save({"state_dict": stage_two_state}, tmp_path / "second.ckpt")
    standalone, embedded = (ufc_jax.load_vqgan(tmp_path / x) for x in ("last.ckpt", "second.ckpt"))
    assert embedded.fingerprint == standalone.fingerprint
    assert_matches_torch(
        standalone,
        np.asarray(make_noise_image(256, 256))[None],
        lambda x: torch_model.encode(x)[2][2],
        lambda codes: torch_model.decode(
            torch_model.quantize.get_codebook_entry(codes.ravel(), (1, 16, 16, 256))
        ),
        min_pixel=-1,
    )


def save_diffusers(directory, safe_serialization=True, **options):
    import torch
    from diffusers import VQModel

    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
    }
    torch_model = VQModel(
        block_out_channels=[32, 32, 64], latent_channels=8, num_vq_embeddings=64, **blocks | options
    )
    torch_model.quantize.embedding.weight.data.normal_(0, 0.2)
    torch_model.save_pretrained(directory, safe_serialization=safe_serialization)
    return torch_model.eval()


AMUSED = {"lookup_from_codebook": True, "mid_block_add_attention": False}
WITH_ATTENTION = {
    "down_block_types": ["DownEncoderBlock2D"] * 2 + ["AttnDownEncoderBlock2D"],
    "up_block_types": ["AttnUpDecoderBlock2D"] + ["UpDecoderBlock2D"] * 2,
    "norm_num_groups": 8,
    "vq_embed_dim": 4,
    "safe_serialization": False,
}


@pytest.mark.parametrize(
    ("options", "pixel_range", "min_pixel"),
    [({}, "", -1), (WITH_ATTENTION, "0,1", 0), (AMUSED, "", 0)],
)
def test_diffusers_pipeline_from_hub_matches_torch(
    tmp_path, monkeypatch, options, pixel_range, min_pixel
):
    def download_file(repo, name, revision):
        return (tmp_path / repo / name).resolve(strict=True)

    monkeypatch.setattr(weights, "hf_hub_download", download_file)
    torch_model = save_diffusers(tmp_path / "org/name/vqvae", **options)
    shape = (1, 8, 12, torch_model.quantize.vq_embed_dim)
    assert_matches_torch(
        ufc_jax.load_vqgan("hf://org/name", pixel_range),
        np.asarray(make_noise_image(48, 32))[None],
        lambda x: torch_model.quantize(torch_model.encode(x).latents)[2][2],
        lambda codes: (
            torch_model.decode(torch_model.quantize.get_codebook_entry(codes, shape)).sample
        ),
        min_pixel,
    )


def test_pretrained_setting_skips_vqgan_training(tmp_path):
    save_diffusers(tmp_path / "vq", **AMUSED)
    settings = {
        "vqgan.pretrained": tmp_path / "vq",
        "autoregressive.enabled": False,
        "ufc_bert.steps": 1,
    }
    ufc_jax.train(make_smoke_config(NO_EVALS | settings), tmp_path / "run")
    model, imported = ufc_jax.load(tmp_path / "run"), ufc_jax.load_vqgan(tmp_path / "vq")
    assert (model.vqgan.fingerprint, model.vqgan.config) == (imported.fingerprint, imported.config)
    assert model.generate("cat")[0].size == (16, 16)


def test_non_rgb_network_is_rejected(tmp_path):
    save_diffusers(tmp_path, in_channels=1)
    with pytest.raises(ufc_jax.UserError, match="in_channels=1"):
        ufc_jax.load_vqgan(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_reading_checkpoint_returns_tensors_and_executes_no_code(tmp_path, is_zip):
    import torch

    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    matrix, path = torch.arange(12.0).reshape(3, 4), tmp_path / "a.ckpt"
    tensors = {
        "view": matrix.T[1:],
        "half": matrix.half(),
        "bfloat16": matrix.bfloat16(),
        "n": torch.tensor(3),
    }
    torch.save(
        {"state_dict": tensors, "hook": MkdirOnUnpickle()},
        path,
        _use_new_zipfile_serialization=is_zip,
    )
    assert {k: v.tolist() for k, v in read_torch_file(path).items()} == {
        k: v.tolist() for k, v in tensors.items()
    }
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ufc_jax.UserError, match="not a complete PyTorch checkpoint"):
        read_torch_file(path)
