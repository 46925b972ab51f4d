"""`fashion`, with prompts in fifty languages and sketches. Pass --config.data.path."""

from ml_collections import ConfigDict

from ufc_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("fashion")
    config.data.guide = "sketch"
    config.text.encoder = "hf://sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    config.text.length = 16  # including the start and end tokens
    return config
