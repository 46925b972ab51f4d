"""Image generation metrics, as functions of NumPy arrays."""

from ufc_jax.metrics.distributions import Statistics, compare, frechet_distance, kernel_distance
from ufc_jax.metrics.features import Dinov2, Inception, Siglip
from ufc_jax.metrics.pairs import best_match, lpips, psnr, seam, ssim
from ufc_jax.metrics.realism import precision_and_coverage
from ufc_jax.metrics.retrieval import r_precision

__all__ = [
    "Dinov2",
    "Inception",
    "Siglip",
    "Statistics",
    "best_match",
    "compare",
    "frechet_distance",
    "kernel_distance",
    "lpips",
    "precision_and_coverage",
    "psnr",
    "r_precision",
    "seam",
    "ssim",
]
