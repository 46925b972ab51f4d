"""Converts a BERT's WordPiece vocab.txt to the tokenizer.json format."""

import json
from typing import Any


def make_tokenizer_json(vocabulary_file: bytes, config: dict[str, Any]) -> bytes:
    """`vocabulary_file` is the content of vocab.txt, and `config` that of tokenizer_config.json."""
    name = config.get("tokenizer_class") or "BertTokenizer"
    if not name.removeprefix("Distil").startswith("BertTokenizer"):
        raise ValueError(f"it has no tokenizer.json, and tokenizer_class={name} is not supported")
    ids = {token.decode(): index for index, token in enumerate(vocabulary_file.splitlines())}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True} | flags
            for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
            if token in ids
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", ids["[SEP]"]],
            "cls": ["[CLS]", ids["[CLS]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
    return json.dumps(description).encode()
