"""AttnGAN at its paper's size for COCO. Add --config.attngan.victr=true for VICTR."""

from ml_collections import ConfigDict

from ufc_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.generator = "attngan"
    config.text.length = 24
    return config
