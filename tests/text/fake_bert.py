"""Writes a one-layer BERT with random weights, without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save

from tests.helpers import write_files

WIDTH, MAX_LENGTH = 32, 24
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")


def write_bert(directory, words, do_lower_case=True, seed=0):
    """The tokenizer is a vocab.txt, with no tokenizer.json. Returns the directory as a string."""
    vocabulary, layer, rng = (
        [*SPECIAL_TOKENS, *words],
        "encoder.layer.0",
        np.random.default_rng(seed),
    )
    row_counts = {"word": len(vocabulary), "position": MAX_LENGTH, "token_type": 2}
    weights = {
        f"embeddings.{name}_embeddings.weight": rng.normal(0, 0.2, (row_count, WIDTH))
        for name, row_count in row_counts.items()
    }
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights[f"{name}.LayerNorm.weight"] = np.ones(WIDTH)
        weights[f"{name}.LayerNorm.bias"] = np.zeros(WIDTH)
    projections = [f"attention.self.{name}" for name in ("query", "key", "value")]
    for name in (*projections, "attention.output.dense", "intermediate.dense", "output.dense"):
        weights[f"{layer}.{name}.weight"] = rng.normal(0, 0.2, (WIDTH, WIDTH))
        weights[f"{layer}.{name}.bias"] = np.zeros(WIDTH)
    files = {
        "model.safetensors": save({name: np.float32(x) for name, x in weights.items()}),
        "vocab.txt": "\r\n".join(vocabulary),
        "config.json": json.dumps({"model_type": "bert", "num_attention_heads": 2}),
        "tokenizer_config.json": json.dumps({"do_lower_case": do_lower_case}),
    }
    return str(write_files(directory, files))
