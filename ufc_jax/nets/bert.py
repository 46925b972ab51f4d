"""BERT (Devlin et al., 2019) and related post-norm text encoders."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ufc_jax.errors import UserError
from ufc_jax.nets.pretrained_encoder import (
    Affine,
    EncoderBlock,
    EncoderMlp,
    PretrainedEncoder,
    Tokens,
    list_layer_names,
)
from ufc_jax.nets.weights import Weights

ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert")
MODEL_TYPES = ("bert", "distilbert", *ROBERTA_TYPES)
GELU_NAMES = ("gelu", "gelu_new", "gelu_pytorch_tanh")
# Maps the keys of models with a task head, of early checkpoints and of DistilBERT to BERT's.
KEY_SUBSTITUTIONS = {
    r"^(bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    r"ffn\.lin1": "intermediate.dense",
    r"ffn\.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}


class BertLayers(NamedTuple):
    embedding_norm: Affine
    blocks: list[EncoderBlock]


@dataclasses.dataclass(frozen=True, eq=False)
class Bert:
    encoder: PretrainedEncoder
    token_embeddings: np.ndarray  # most of a multilingual model's size, so it stays on the host
    position_embeddings: np.ndarray
    layers: BertLayers

    def embed(self, ids: np.ndarray) -> np.ndarray:
        return np.float32(self.token_embeddings[ids]) + self.position_embeddings[: ids.shape[1]]


def _normalize_key(key: str) -> str:
    for pattern, replacement in KEY_SUBSTITUTIONS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _read_block(weights: Weights, prefix: str) -> EncoderBlock:
    def read_affine(*names: str) -> Affine:
        return Affine.from_weights(weights, *(f"{prefix}.{name}" for name in names))

    return EncoderBlock(
        norm=read_affine("attention.output.LayerNorm"),
        qkv=read_affine(*(f"attention.self.{name}" for name in ("query", "key", "value"))),
        output=read_affine("attention.output.dense"),
        mlp=EncoderMlp(
            *map(read_affine, ("output.LayerNorm", "intermediate.dense", "output.dense"))
        ),
    )


def check_bert_config(source: str, config: Mapping[str, Any]) -> None:
    """Raises UserError unless a transformers `config` has an architecture implemented here."""
    if (model_type := config.get("model_type")) not in MODEL_TYPES:
        raise UserError(
            f"{source} is a {model_type} model. Use a text encoder whose model_type is one of"
            f" {', '.join(MODEL_TYPES)}."
        )
    activation = config.get("hidden_act", config.get("activation", "gelu"))
    position_type = config.get("position_embedding_type", "absolute")
    if activation not in GELU_NAMES or position_type != "absolute":
        raise UserError(
            f"{source} has hidden_act={activation} and position_embedding_type={position_type}."
            " Use a text encoder with GELU and absolute positions."
        )


def build_bert(source: str, config: Mapping[str, Any], weights: Weights) -> Bert:
    weights = {_normalize_key(key): array for key, array in weights.items()}
    defaults = {"num_attention_heads": config.get("n_heads", 12), "layer_norm_eps": 1e-12}
    # RoBERTa's position ids start after its padding id.
    offset = config.get("pad_token_id", 1) + 1 if config["model_type"] in ROBERTA_TYPES else 0
    segments = weights.get("embeddings.token_type_embeddings.weight", np.zeros(1, np.float32))
    try:
        blocks = [
            _read_block(weights, name) for name in list_layer_names(weights, "encoder.layer.")
        ]
        return Bert(
            PretrainedEncoder.from_config(
                defaults | dict(config), config.get("activation", "gelu")
            ),
            weights["embeddings.word_embeddings.weight"],
            np.float32(weights["embeddings.position_embeddings.weight"][offset:]) + segments[0],
            BertLayers(Affine.from_weights(weights, "embeddings.LayerNorm"), blocks),
        )
    except KeyError as error:
        raise UserError(f"{source} is not a complete BERT: it has no weight {error}.") from None


def compute_last_hidden_state(
    encoder: PretrainedEncoder,
    layers: BertLayers,
    embeddings: Tokens,
    token_mask: Bool[Array, "batch n"],
) -> Tokens:
    @jax.jit  # traced once for all blocks
    def apply_block(block: EncoderBlock, x: Tokens, mask: Array) -> Tokens:
        q, k, v = jnp.split(block.qkv(x), 3, axis=-1)
        x = encoder.apply_norm(block.norm, x + block.output(encoder.apply_attention(q, k, v, mask)))
        return encoder.apply_norm(block.mlp.norm, x + encoder.apply_mlp(block.mlp, x))

    x = encoder.apply_norm(layers.embedding_norm, embeddings)
    for block in layers.blocks:
        x = apply_block(block, x, token_mask[:, None, None])
    return x
