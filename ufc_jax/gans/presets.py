"""GAN settings that are small enough to train on a CPU."""

from ml_collections import ConfigDict


def apply_small_preset(config: ConfigDict, generator: str) -> ConfigDict:
    """Modifies `config` to train the GAN named `generator` at 48x64, and returns it."""
    config.generator = generator
    config.data.update(width=48, height=64)
    config.text.update(vocabulary=3_000, length=16)
    damsm, gan = config.damsm, config[generator]
    for stage in (damsm, gan):
        stage.update(log_every=100, review_every=1_000, checkpoint_every=500)
    damsm.update(steps=1_500, batch_size=32, optimiser="muon", betas=(0.9, 0.98), warmup_steps=50)
    damsm.network.update(embedding=128, width=128, dropout=0.3, image_encoder="small")
    gan.update(steps=4_000, batch_size=16, learning_rate=2e-3, decay_share=0.5, average_share=0.05)
    gan.network.update(width=16, blocks=1, doublings=2, noise=32, condition=64)
    gan.discriminator.update(width=16, text_width=64)
    return config
