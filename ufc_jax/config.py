"""The presets that config files start from."""

from ml_collections import ConfigDict

from ufc_jax.gans import presets as gans
from ufc_jax.pipeline.configs import defaults
from ufc_jax.ufc_bert import presets as ufc_bert

__all__ = ["defaults", "paper", "small", "small_gan"]


def paper() -> ConfigDict:
    """Returns the defaults with the UFC-BERT paper's VQGAN, sampler and negatives."""
    return ufc_bert.paper(defaults())


def small() -> ConfigDict:
    """Returns a VQGAN and UFC-BERT config that is small enough to train on two CPU cores."""
    return ufc_bert.small(defaults())


def small_gan(generator: str) -> ConfigDict:
    """Returns a GAN config that is small enough to train on two CPU cores.

    Args:
        generator: "stackgan", "attngan" or "dmgan".
    """
    return gans.apply_small_preset(defaults(), generator)
