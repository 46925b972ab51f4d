"""128x128 in an evening on one 24 GB card: between `fashion` and `m2c`. Pass --config.data.path."""

from ml_collections import ConfigDict

from ufc_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.update(width=128, height=128)
    for stage in (config.vqgan, config.ufc_bert):
        stage.update(warmup_steps=500, decay_share=0.5, review_every=2_000)
    config.vqgan.update(steps=50_000, batch_size=32, learning_rate=4e-4, betas=(0.9, 0.98))
    config.vqgan.update(l2_weight=4.0, perceptual_start=0.1, adversarial_weight=0.0)
    config.vqgan.network.update(decoder="transformer", layers=8, patch=2, widths=(64, 128, 512))
    config.vqgan.network.update(code_width=8, unit_codes=True)
    config.text.update(vocabulary=8_000, length=32)
    config.ufc_bert.update(steps=40_000, batch_size=64, learning_rate=5e-4, weight_decay=0.05)
    config.ufc_bert.update(code_vectors=True, fidelity_start=0.3)
    config.ufc_bert.network.update(layers=12, width=768, heads=12)
    return config
