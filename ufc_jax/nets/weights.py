"""Locates and reads pretrained weights. Reading never executes code from the file."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.numpy import load_file

from ufc_jax.errors import UserError, shorten_error
from ufc_jax.filesystem import fetch_local_copy, path_exists, to_path
from ufc_jax.nets.torch_file import read_torch_file

WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pth", ".pt", ".bin")
HUB_URL = re.compile(
    r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<file>.+)"
)

Weights = dict[str, np.ndarray]
KernelAndBias = tuple[np.ndarray, np.ndarray]


def locate_file(source: str, filename: str) -> Path:
    """Returns a local path for `filename` in a directory or in `hf://org/name[@revision]`.

    If `source` already ends in one of WEIGHT_SUFFIXES, `filename` is ignored.
    """
    if not source:
        raise UserError(
            f"The path of a network's {filename} is empty. Pass a directory or hf://org/name."
        )
    location = source if source.endswith(WEIGHT_SUFFIXES) else f"{source.rstrip('/')}/{filename}"
    if not source.startswith("hf://"):
        if not path_exists(path := to_path(location)) or path.is_dir():
            raise UserError(f"{path} does not exist.")
        return fetch_local_copy(path)
    if not (match := HUB_URL.fullmatch(location)):
        raise UserError(f"Cannot fetch {location}: it is not hf://org/name[@revision].")
    try:
        return Path(hf_hub_download(match["repo"], match["file"], revision=match["revision"]))
    except RepositoryNotFoundError as error:
        cause = "is gated" if isinstance(error, GatedRepoError) else "is private or does not exist"
        raise UserError(
            f"Cannot fetch {location}: the repository {cause}. If you have access to it, log in"
            " with `hf auth login` or set HF_TOKEN."
        ) from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot fetch {location}: {shorten_error(error)}") from error


def read_weights(path: Path) -> Weights:
    """Reads a safetensors or PyTorch file. bfloat16 becomes float32, as NumPy cannot promote it."""
    try:
        weights = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a safetensors file: {error}") from error
    return {
        name: array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
        for name, array in weights.items()
    }


def convert_conv_kernel(weight: np.ndarray) -> np.ndarray:
    """Transposes PyTorch's layout (out, in, h, w) to Flax's (h, w, in, out)."""
    return weight.transpose(2, 3, 1, 0)


def fold_batch_norm(weights: Weights, conv: str, norm: str, epsilon: float) -> KernelAndBias:
    """Merges the PyTorch batch norm named `norm` into the convolution named `conv`."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + epsilon)
    bias = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
    return convert_conv_kernel(weights[f"{conv}.weight"]) * scale, bias
