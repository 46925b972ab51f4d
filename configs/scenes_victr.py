"""`scenes`, with VICTR. Pass --config.data.path."""

from ml_collections import ConfigDict

from ufc_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("scenes")
    config.ufc_bert.victr = True
    return config
