"""VICTR's graphs and embeddings alone. Pass COCO's annotations, or any captioned images."""

from ml_collections import ConfigDict

from ufc_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.generator = "none"
    return config
