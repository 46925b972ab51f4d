"""SigLIP (Zhai et al., 2023), which embeds images and texts in one vector space."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from sentencepiece import SentencePieceProcessor

from ufc_jax.errors import UserError
from ufc_jax.nets.layers import to_unit_range
from ufc_jax.nets.pretrained_encoder import (
    Affine,
    EncoderBlock,
    EncoderMlp,
    PretrainedEncoder,
    embed_patches,
    list_layer_names,
    read_pretrained,
)
from ufc_jax.nets.weights import Weights

DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SiglipVisionTower(NamedTuple):
    embedding: Affine
    positions: Any
    blocks: list[EncoderBlock]
    pool_query: Any
    pool: EncoderBlock  # attention pooling; its `qkv` projects only keys and values

    @property
    def image_size(self) -> int:
        return round((len(self.positions) * len(self.embedding.weight) / 3) ** 0.5)


class SiglipTextTower(NamedTuple):
    embedding: Any
    positions: Any
    blocks: list[EncoderBlock]
    norm: Affine
    head: Affine


def _read_blocks(weights: Weights, tower_name: str) -> list[EncoderBlock]:
    return [
        EncoderBlock(
            norm=Affine.from_weights(weights, f"{name}.layer_norm1"),
            qkv=Affine.from_weights(weights, *(f"{name}.self_attn.{x}_proj" for x in "qkv")),
            output=Affine.from_weights(weights, f"{name}.self_attn.out_proj"),
            mlp=EncoderMlp.from_weights(weights, f"{name}.layer_norm2", f"{name}.mlp"),
        )
        for name in list_layer_names(weights, f"{tower_name}.encoder.layers.")
    ]


def _read_vision_tower(weights: Weights) -> SiglipVisionTower:
    head = "vision_model.head"
    weight, bias = (weights[f"{head}.attention.in_proj_{field}"] for field in Affine._fields)
    width = weight.shape[1]
    return SiglipVisionTower(
        embedding=Affine.from_weights(weights, "vision_model.embeddings.patch_embedding"),
        positions=weights["vision_model.embeddings.position_embedding.weight"],
        blocks=_read_blocks(weights, "vision_model"),
        pool_query=weights[f"{head}.probe"] @ weight[:width].T + bias[:width],
        pool=EncoderBlock(
            norm=Affine.from_weights(weights, "vision_model.post_layernorm"),
            qkv=Affine(weight[width:].T, bias[width:]),
            output=Affine.from_weights(weights, f"{head}.attention.out_proj"),
            mlp=EncoderMlp.from_weights(weights, f"{head}.layernorm", f"{head}.mlp"),
        ),
    )


def _read_text_tower(weights: Weights) -> SiglipTextTower:
    return SiglipTextTower(
        embedding=weights["text_model.embeddings.token_embedding.weight"],
        positions=weights["text_model.embeddings.position_embedding.weight"],
        blocks=_read_blocks(weights, "text_model"),
        norm=Affine.from_weights(weights, "text_model.final_layer_norm"),
        head=Affine.from_weights(weights, "text_model.head"),
    )


def load_siglip(
    source: str,
) -> tuple[tuple[PretrainedEncoder, SiglipVisionTower], tuple[PretrainedEncoder, SiglipTextTower]]:
    config, weights = read_pretrained(source, "siglip")
    vision, text = (
        PretrainedEncoder.from_config(config.get(key, {}), "gelu_pytorch_tanh")
        for key in ("vision_config", "text_config")
    )
    try:
        return (vision, _read_vision_tower(weights)), (text, _read_text_tower(weights))
    except KeyError as error:
        raise UserError(f"{source} is not a complete SigLIP: it has no weight {error}.") from None


def tokenize_texts(
    tokenizer: SentencePieceProcessor, texts: Sequence[str], length: int
) -> np.ndarray:
    """Returns token ids padded with EOS. As in SigLIP's training, the padding is not masked."""
    padded_ids = np.full((len(texts), length), tokenizer.eos_id(), np.int32)
    for row, text in zip(padded_ids, texts, strict=True):
        words = text.lower().translate(DELETE_PUNCTUATION).split()
        token_ids = tokenizer.encode(" ".join(words))[: length - 1]
        row[: len(token_ids)] = token_ids
    return padded_ids


def embed_images(
    encoder: PretrainedEncoder, tower: SiglipVisionTower, images: UInt8[Array, "n size size 3"]
) -> Float[Array, "n features"]:
    x = embed_patches(to_unit_range(images), tower.embedding) + tower.positions
    x = encoder.apply_norm(tower.pool.norm, encoder.apply_blocks(tower.blocks, x))
    k, v = jnp.split(tower.pool.qkv(x), 2, axis=-1)
    pooled = encoder.apply_attention(jnp.broadcast_to(tower.pool_query, k[:, :1].shape), k, v)
    return encoder.add_mlp_residual(tower.pool.mlp, tower.pool.output(pooled))[:, 0]


def embed_texts(
    encoder: PretrainedEncoder, tower: SiglipTextTower, token_ids: Int[Array, "n length"]
) -> Float[Array, "n features"]:
    x = encoder.apply_blocks(tower.blocks, tower.embedding[token_ids] + tower.positions)
    return tower.head(encoder.apply_norm(tower.norm, x[:, -1]))
