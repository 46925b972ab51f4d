"""The quickstart, with prompts in fifty languages and sketches. It downloads 470 MB."""

from ml_collections import ConfigDict

from ufc_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("quickstart")
    config.data.guide = "sketch"
    config.text.encoder = "hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    config.text.length, config.vqgan.steps = 8, 1_400
    config.ufc_bert.update(steps=3_000, fidelity_start=0.0)
    config.sampler.guidance = 1.0
    config.sheet_captions = (
        *("red heart", "red apple", "green apple", "blue heart"),
        *("fire engine", "hamburger", "cat face", "rainbow"),
        *("草莓", "熊猫", "火箭", "西瓜"),
        *("pomme rouge", "blaues Herz", "cara de gato", "arcobaleno"),  # in no training caption
    )
    return config
