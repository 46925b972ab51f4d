"""The paper's model for M2C-Fashion. That dataset is not public: pass any captioned images."""

from ml_collections import ConfigDict

from ufc_jax.config import paper


def get_config() -> ConfigDict:
    config = paper()
    config.data.fit = "pad"  # product images are tall on white, and a crop would cut the garment
    return config
