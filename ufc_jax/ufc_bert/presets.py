"""Presets that change the defaults to the paper's settings, or scale them down for a CPU."""

from ml_collections import ConfigDict


def paper(config: ConfigDict) -> ConfigDict:
    """Selects the paper's VQGAN, negatives and sampler, and disables caption noise."""
    config.vqgan.network.encoder, config.vqgan.perceptual = "convolutions", "lpips"
    config.ufc_bert.update(caption_noise=0.0, control_length=34)  # captions of 18 tokens
    config.ufc_bert.update(
        negative_keep="most probable", negative_temperature=1.0, hard_negatives=0.0
    )
    config.sampler.update(iterations=10, candidates=5, first_ratio=0.8, last_ratio=0.2, patience=3)
    config.sampler.update(keep="proportional", temperature=1.0, guidance=0.0, min_p=0.0)
    return config


def small(config: ConfigDict) -> ConfigDict:
    """Selects small networks, with one code for 8x8 pixels."""
    for stage in (config.vqgan, config.ufc_bert):
        stage.update(optimiser="muon", warmup_steps=50, betas=(0.9, 0.98), decay_share=0.6)
        stage.update(log_every=50, review_every=2_000, checkpoint_every=500)
    config.vqgan.update(batch_size=16, learning_rate=4e-3, l2_weight=4.0, adversarial_weight=0.0)
    # The perceptual loss doubles a step's time, so it starts after the model learns shapes.
    config.vqgan.perceptual_start = 0.3
    config.vqgan.network.update(decoder="transformer", patch=4, widths=(64, 128), blocks=1)
    config.vqgan.network.update(latent_width=32, attention_levels=(), middle_attention=False)
    config.vqgan.network.update(codes=512, code_width=8, unit_codes=True)
    config.vqgan.discriminator.update(width=32, layers=2)
    config.ufc_bert.update(
        batch_size=32, learning_rate=4e-3, weight_decay=0.05, negative_share=0.125
    )
    config.ufc_bert.code_vectors = True
    config.ufc_bert.network.update(layers=4, width=128, heads=4, dropout=0.0)
    return config
