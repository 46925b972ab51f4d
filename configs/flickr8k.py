"""Everyday scenes at 48x48, sized for two CPU cores. Add --config.ufc_bert.victr=true for VICTR."""

from ml_collections import ConfigDict

from ufc_jax.config import small


def get_config() -> ConfigDict:
    config = small()
    config.data.update(width=48, height=48)
    config.vqgan.update(steps=2_400, perceptual_start=0.2)
    config.vqgan.network.codes = 1024
    config.text.update(vocabulary=3_000, length=16)
    config.ufc_bert.update(steps=1_500, fidelity_start=0.3)
    config.ufc_bert.network.layers = 3
    config.sampler.update(iterations=8, last_ratio=1 / 8)
    config.sampler.update(temperature=0.85, min_p=0.0)  # colder gives empty backgrounds
    return config
