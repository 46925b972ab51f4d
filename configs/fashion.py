"""Product images at 48x64, sized for two CPU cores. Pass --config.data.path."""

from ml_collections import ConfigDict

from ufc_jax.config import small


def get_config() -> ConfigDict:
    config = small()
    config.data.update(width=48, height=64)
    config.vqgan.steps = 5_000
    config.vqgan.network.update(layers=4, codes=1024)
    config.text.update(vocabulary=3_000, length=14)
    config.ufc_bert.update(steps=5_000, fidelity_start=0.3)
    return config
