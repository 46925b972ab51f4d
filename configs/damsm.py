"""DAMSM alone, on Inception's features, sized for two CPU cores: an encoder for R-precision."""

from ml_collections import ConfigDict

from ufc_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.generator = "damsm"
    config.data.update(width=96, height=96)
    config.text.update(vocabulary=3_000, length=16)
    config.damsm.update(cache_features=True, steps=1_200, batch_size=32, warmup_steps=50)
    config.damsm.update(optimiser="muon", betas=(0.9, 0.98), review_every=300, checkpoint_every=300)
    config.damsm.network.update(embedding=128, width=128, dropout=0.3)
    return config
