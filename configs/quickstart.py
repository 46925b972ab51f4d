"""Emoji with their English and Chinese names: minutes on a laptop, and nothing to download."""

from ml_collections import ConfigDict

from ufc_jax.config import small


def get_config() -> ConfigDict:
    config = small()
    config.data.update(path="builtin://emoji", width=48, height=48, held_out=0.03)
    config.vqgan.update(steps=1_000, learning_rate=5e-3, perceptual_weight=0.0)
    config.vqgan.network.codes = 1024
    config.text.update(vocabulary=4_000, length=8)
    config.ufc_bert.update(steps=1_700, caption_noise=0.02, fidelity_start=0.8)
    # The model memorizes so few images, and recalls them best with the most probable token first.
    config.ufc_bert.update(learning_rate=6e-3, code_vectors=False)
    config.ufc_bert.network.layers = 3
    config.sampler.update(iterations=8, last_ratio=1 / 8)
    config.sampler.update(keep="most probable", temperature=0.3, guidance=0.3)
    config.sheet_captions = (
        *("red apple", "cat face", "sunflower", "blue heart"),
        *("fire engine", "hamburger", "penguin", "rainbow"),
        *("草莓", "熊猫", "火箭", "西瓜", "青蛙", "雪人", "篮球", "圣诞树"),
    )
    return config
