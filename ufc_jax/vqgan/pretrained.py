"""Imports VQGANs that taming-transformers or diffusers saved."""

import contextlib
import json
import re
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ufc_jax.errors import UserError
from ufc_jax.nets.weights import (
    WEIGHT_SUFFIXES,
    Weights,
    convert_conv_kernel,
    locate_file,
    read_weights,
)
from ufc_jax.vqgan.codec import Vqgan
from ufc_jax.vqgan.config import VqganConfig
from ufc_jax.vqgan.network import Autoencoder
from ufc_jax.vqgan.settings import PIXEL_RANGES

FIRST_STAGE_PREFIX = "first_stage_model."  # the VQGAN's key prefix in a stage two checkpoint
FIRST_LAYER_KEY = "encoder.conv_in.weight"
SUPPORTED_DIFFUSERS_CONFIG = {"_class_name": "VQModel", "act_fn": "silu", "norm_type": "group"}

# (PyTorch key pattern, replacement), applied in order. Each alternation lists taming's name first.
KEY_RENAMES = (
    (r"\.(down|up|down_blocks|up_blocks)\.(\d+)\.(block|resnets)\.(\d+)", r".block_\2_\4"),
    (r"\.(down|up|down_blocks|up_blocks)\.(\d+)\.(attn|attentions)\.(\d+)", r".attention_\2_\4"),
    (r"\.(down|up|down_blocks|up_blocks)\.(\d+)\.\w+(sample|samplers\.0)\.conv", r".resample_\2"),
    (r"\.(mid\.block_1|mid_block\.resnets\.0)", ".middle_0"),
    (r"\.(mid\.block_2|mid_block\.resnets\.1)", ".middle_1"),
    (r"\.(mid\.attn_1|mid_block\.attentions\.0)", ".middle_attention"),
    (r"\.(nin|conv)_shortcut", ".shortcut"),
    (r"\.(proj_out|to_out\.0|proj_attn)\.", ".mix."),
    (r"\.(?:to_)?([qkv])(?:uery|ey|alue)?\.", r".\1."),
    (r"\.(norm_out|conv_norm_out|group_norm)", ".norm"),
    (r"\.conv_in", ".first"),
    (r"\.conv_out", ".last"),
    (r"^quant_conv", "encoder.project"),
    (r"^post_quant_conv", "decoder.project"),
    (r"^quantize\.embedding\.weight", "quantiser.codebook"),
)


def _select_vqgan(weights: Weights, source: str) -> Weights:
    """Returns the VQGAN's weights, without any wrapper's key prefix, such as "module."."""
    prefixes = [
        k.removesuffix(FIRST_LAYER_KEY) for k in weights if f".{k}".endswith(f".{FIRST_LAYER_KEY}")
    ]
    preferred = [x for x in prefixes if x.endswith(FIRST_STAGE_PREFIX)] or [
        x for x in prefixes if not x
    ]
    prefix, *other_prefixes = preferred or prefixes or [""]
    if other_prefixes:
        raise UserError(f"{source} has several VQGANs, under {prefixes}. Save one on its own.")
    weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    if "quantize.embed.weight" in weights:
        raise UserError(f"{source} has a Gumbel quantizer (GumbelVQ). Only VQModel is supported.")
    if FIRST_LAYER_KEY in weights and (channels := weights[FIRST_LAYER_KEY].shape[1]) != 3:
        raise UserError(f"{source} has in_channels={channels}. Only RGB is supported.")
    return weights


def _convert_weights(weights: Weights) -> Weights:
    """Converts keys and array layouts to those of `Autoencoder`, and drops the losses' weights."""
    level_count = 1 + max(map(int, re.findall(r"up_blocks\.(\d+)", " ".join(weights))), default=0)
    converted = {}
    for name, array in weights.items():
        # diffusers numbers the decoder's levels in reverse order.
        name = re.sub(r"(?<=up_blocks\.)\d+", lambda m: str(level_count - 1 - int(m[0])), name)
        for pattern, replacement in KEY_RENAMES:
            name = re.sub(pattern, replacement, name)
        if name.endswith(".weight"):
            name = name.removesuffix("weight") + ("scale" if array.ndim == 1 else "kernel")
            is_conv = array.shape[2:] not in ((), (1, 1))
            array = convert_conv_kernel(array) if is_conv else array.reshape(array.shape[:2]).T
        if name.startswith(("encoder.", "decoder.", "quantiser.codebook")):
            converted[name] = array.astype(np.float32)
    return converted


def _infer_config(weights: Weights, groups: int, pixels_from_zero: bool) -> VqganConfig:
    def count_keys(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in weights)

    levels = range(count_keys(r"encoder\.block_\d+_0\.conv1\.bias"))
    codebook_size, code_width = weights["quantiser.codebook"].shape
    return VqganConfig(
        patch=1,
        widths=tuple(len(weights[f"encoder.block_{level}_0.conv1.bias"]) for level in levels),
        blocks=count_keys(r"encoder\.block_0_\d+\.conv1\.bias"),
        attention_levels=tuple(i for i in levels if f"encoder.attention_{i}_0.q.bias" in weights),
        middle_attention="encoder.middle_attention.q.bias" in weights,
        latent_width=len(weights["encoder.last.bias"]),
        codes=codebook_size,
        code_width=code_width,
        unit_codes=False,
        groups=groups,
        pixels_from_zero=pixels_from_zero,
    )


def _find_checkpoint(source: str) -> tuple[Path, dict]:
    """Returns the weights' path and any diffusers config. Pipelines have them in a subdirectory."""
    if source.endswith(WEIGHT_SUFFIXES) and "diffusion_pytorch_model" not in source:
        return locate_file(source, ""), {}
    if source.endswith(WEIGHT_SUFFIXES):
        source = source.rpartition("/")[0] or "."
    errors = []
    for subdirectory in ("", "vqvae/", "vqgan/"):
        try:
            config = json.loads(locate_file(source, f"{subdirectory}config.json").read_bytes())
        except ValueError as error:
            errors.append(error)
            continue
        with contextlib.suppress(UserError):
            return locate_file(source, f"{subdirectory}diffusion_pytorch_model.safetensors"), config
        return locate_file(source, f"{subdirectory}diffusion_pytorch_model.bin"), config
    raise UserError(
        f"{source} holds no run and no diffusers VQModel. For taming-transformers, name the .ckpt"
        f" file.\n{errors[0]}"
    )


def import_vqgan(source: str, pixel_range: str = "") -> Vqgan:
    """Checkpoints do not record `pixel_range`. It defaults to "-1,1", or to "0,1" for aMUSEd."""
    if pixel_range not in ("", *PIXEL_RANGES):
        raise UserError(f"pixel_range must be one of {PIXEL_RANGES}, not {pixel_range!r}.")
    path, metadata = _find_checkpoint(source)
    for key, supported in SUPPORTED_DIFFUSERS_CONFIG.items():
        if metadata.get(key, supported) != supported:
            raise UserError(f"{source} has {key}={metadata[key]}. Only {supported} is supported.")
    has_attention = metadata.get("mid_block_add_attention", True)
    is_amused = bool(metadata.get("lookup_from_codebook")) and not has_attention
    pixels_from_zero = pixel_range == "0,1" if pixel_range else is_amused
    weights = _convert_weights(_select_vqgan(read_weights(path), source))
    try:
        config = _infer_config(weights, metadata.get("norm_num_groups", 32), pixels_from_zero)
    except KeyError as error:
        raise UserError(f"{source} is not a supported VQGAN: it has no weight {error}.") from None

    network, pixels = Autoencoder(config, "float32"), np.zeros((1, config.stride, config.stride, 3))
    abstract_params = jax.eval_shape(network.init, jax.random.key(0), pixels)["params"]
    expected = {name: array.shape for name, array in flatten_dict(abstract_params, sep=".").items()}
    if mismatches := expected.items() ^ {(name, array.shape) for name, array in weights.items()}:
        raise UserError(
            f"{source} is not a supported VQGAN: the weight {min(mismatches)[0]} is missing,"
            " unexpected or of the wrong shape."
        )
    return Vqgan(network, unflatten_dict(weights, sep="."))
