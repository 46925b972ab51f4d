"""Scenes of a few small objects at 64x64, without VICTR. Pass --config.data.path."""

from ml_collections import ConfigDict

from ufc_jax.config import small


def get_config() -> ConfigDict:
    config = small()
    config.data.update(width=64, height=64)
    config.vqgan.update(steps=600, batch_size=8, perceptual_weight=0.0)
    config.vqgan.network.update(layers=1, patch=16, widths=(64,), codes=32)
    config.text.update(vocabulary=1_000, length=16)
    config.ufc_bert.update(steps=4_000, batch_size=64, learning_rate=6e-4, caption_noise=0.0)
    config.ufc_bert.update(code_vectors=False)
    config.ufc_bert.update(fidelity_weight=0.0, negative_share=0.0)  # the sampler uses no estimator
    config.ufc_bert.network.update(layers=3, heads=8)
    # Generating the right number of objects requires sampling one code at a time.
    config.sampler.update(iterations=16, last_ratio=1 / 16)
    config.sampler.min_p = 0.03  # a higher value excludes unseen combinations of objects
    return config
