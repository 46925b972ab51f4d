"""The paper's model for Multi-Modal CelebA-HQ: 30,000 faces with ten captions each."""

from ml_collections import ConfigDict

from ufc_jax.config import paper


def get_config() -> ConfigDict:
    config = paper()
    config.text.vocabulary = 2_000  # the captions are built from 40 attributes
    config.vqgan.steps = 75_000  # 200 epochs of the 24,000 training faces
    config.ufc_bert.update(steps=15_000, warmup_steps=1_000, review_every=1_000)  # 320 epochs
    return config
