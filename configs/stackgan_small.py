"""StackGAN at 48x64, sized for two CPU cores. Add --config.stackgan.victr=true for VICTR."""

from ml_collections import ConfigDict

from ufc_jax.config import small_gan


def get_config() -> ConfigDict:
    config = small_gan("stackgan")
    config.stackgan.update(steps=3_000, divergence_weight=0.1, consistency_weight=100.0)
    config.stackgan.network.width = 64
    # With batch norm, stage II's discriminator overpowers its generator at this size.
    config.stackgan.discriminator.update(text_width=128, spectral_norm=True)
    # Without a DAMSM loss, only stage I's discriminator enforces the caption's colors.
    config.stackgan_first.update(steps=3_000, batch_size=32, consistency_weight=0.0)
    config.stackgan_first.discriminator.update(width=48, spectral_norm=False)
    return config
