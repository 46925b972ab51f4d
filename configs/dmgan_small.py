"""DM-GAN at 48x64, sized for two CPU cores. Add --config.dmgan.victr=true for VICTR."""

from ml_collections import ConfigDict

from ufc_jax.config import small_gan


def get_config() -> ConfigDict:
    config = small_gan("dmgan")
    config.dmgan.damsm_weight = 1.0
    return config
