"""StackGAN at its paper's size for COCO. Add --config.stackgan.victr=true for VICTR."""

from ml_collections import ConfigDict

from ufc_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.generator = "stackgan"
    config.text.length = 24
    config.stackgan_first.batch_size = 128
    return config
