"""DM-GAN at its paper's size for COCO. Add --config.dmgan.victr=true for VICTR."""

from ml_collections import ConfigDict

from ufc_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.generator = "dmgan"
    config.text.length = 24
    return config
