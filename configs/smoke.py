"""Every stage on the quickstart's data in about a minute, for tests. It learns almost nothing."""

from ml_collections import ConfigDict

from ufc_jax.config import small


def get_config() -> ConfigDict:
    config = small()
    config.data.update(path="builtin://emoji", width=16, height=16)
    for stage in (config.vqgan, config.ufc_bert):
        stage.update(steps=40, batch_size=8, warmup_steps=5, optimiser="adamw")
        stage.update(log_every=10, checkpoint_every=10)
    config.vqgan.update(learning_rate=2e-3, perceptual="lpips", perceptual_weight=0.0)
    config.vqgan.update(perceptual_start=0.0, adversarial_weight=0.8, adversarial_start=0.0)
    config.vqgan.network.update(encoder="convolutions", decoder="convolutions")
    config.vqgan.network.update(widths=(32,), codes=64)
    config.vqgan.discriminator.update(width=16, layers=1)
    config.text.update(vocabulary=2_000, length=8)
    config.ufc_bert.update(fidelity_start=0.0, negative_refresh=4)
    config.ufc_bert.network.update(layers=1, width=32, heads=2)
    config.autoregressive.enabled = True
    return config
