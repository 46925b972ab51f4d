"""Compares `PretrainedTextEncoder` with transformers, and with another release of tokenizers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ufc_jax.data.token_cache import pad_sequences
from ufc_jax.text.encoder import PretrainedTextEncoder

pytestmark = pytest.mark.peers

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = ["Nike Men Black Running Shoes", "粉红色的手提包", "a 🐼 with 🎈!", ""]


def assert_matches_transformers(encoder, model_name):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    network = AutoModel.from_pretrained(model_name).eval()
    sequences = [*map(encoder.encode, TEXTS)]
    assert sequences == tokenizer(TEXTS).input_ids
    features = encoder.compute_features(pad_sequences(sequences, 20))  # float16
    for token_ids, actual in zip(sequences, features, strict=True):
        with torch.no_grad():
            (expected,) = network(torch.tensor([token_ids])).last_hidden_state
        np.testing.assert_allclose(actual[: len(token_ids)], expected, rtol=1e-3, atol=1e-4)
        assert not actual[len(token_ids) :].any()


def save_masked_language_model(directory, model_type):
    """The weights are large enough for every layer to affect the output."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModelForMaskedLM

    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "a", "with", "Men", "Shoes"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    options = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    options |= {"intermediate_size": 48, "hidden_dim": 48, "initializer_range": 0.2}
    options |= {"vocab_size": len(words), "max_position_embeddings": 24, "pad_token_id": 1}
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(model_type, **options))
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))


def test_minilm_matches_transformers_and_is_pinned_to_a_revision(hub):
    encoder = PretrainedTextEncoder.from_source(f"hf://{MINILM}")
    assert_matches_transformers(encoder, MINILM)
    name, revision = json.loads(encoder.model)["encoder"].split("@")
    assert name == f"hf://{MINILM}" and len(revision) == 40 and not encoder.read_local_files()


def test_tokenizers_1_gives_the_same_tokens(hub, tmp_path):
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path]
    subprocess.run([Path(sys.executable).with_name("uv"), *install, "tokenizers>=1"], check=True)
    encoder, texts = PretrainedTextEncoder.from_source(f"hf://{MINILM}"), [*TEXTS, "long " * 300]
    program = f"""
import json, tokenizers
from ufc_jax.text.encoder import PretrainedTextEncoder
assert tokenizers.__version__ >= "1"
encoder = PretrainedTextEncoder.from_source("hf://{MINILM}")
print(json.dumps([[ids, encoder.decode(ids)] for ids in map(encoder.encode, {texts})]))"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    actual = json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment))
    assert actual == [[ids, encoder.decode(ids)] for ids in map(encoder.encode, texts)]
    assert len(actual[-1][0]) > 300


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_each_model_type_matches_transformers(model_type, tmp_path, monkeypatch):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", PreTrainedTokenizerFast.from_pretrained)
    save_masked_language_model(tmp_path, model_type)
    assert_matches_transformers(PretrainedTextEncoder.from_source(str(tmp_path)), tmp_path)
