"""Converts the linear heads in the `lpips` package to ufc_jax/assets. Needs the peers extra."""

from importlib.metadata import distribution
from pathlib import Path

from safetensors.numpy import save_file

from ufc_jax.nets.weights import read_weights

source = distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")
heads = read_weights(Path(str(source)))
save_file(
    {str(i): heads[f"lin{i}.model.1.weight"].ravel() for i in range(5)},
    Path(__file__).parents[1] / "ufc_jax/assets/lpips_heads.safetensors",
)
