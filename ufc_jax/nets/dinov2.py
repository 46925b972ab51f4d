"""DINOv2 (Oquab et al., 2023), whose image features measure realism."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from ufc_jax.errors import UserError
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

PATCH_SIZE = 14
PIXEL_MEAN, PIXEL_STD = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class Dinov2Weights(NamedTuple):
    embedding: Affine
    class_token: Any  # includes its position embedding
    positions: Any  # [rows, columns, width]
    blocks: list[EncoderBlock]
    norm: Affine


def _read_block(weights: Weights, prefix: str) -> EncoderBlock:
    def fold_layer_scale(layer: Affine, number: int) -> Affine:
        return Affine(*(x * weights[f"{prefix}.layer_scale{number}.lambda1"] for x in layer))

    qkv_names = (f"{prefix}.attention.attention.{name}" for name in ("query", "key", "value"))
    mlp = EncoderMlp.from_weights(weights, f"{prefix}.norm2", f"{prefix}.mlp")
    return EncoderBlock(
        norm=Affine.from_weights(weights, f"{prefix}.norm1"),
        qkv=Affine.from_weights(weights, *qkv_names),
        output=fold_layer_scale(
            Affine.from_weights(weights, f"{prefix}.attention.output.dense"), 1
        ),
        mlp=mlp._replace(down=fold_layer_scale(mlp.down, 2)),
    )


def load_dinov2(source: str) -> tuple[PretrainedEncoder, Dinov2Weights]:
    config, weights = read_pretrained(source, "dinov2")
    try:
        (positions,) = weights["embeddings.position_embeddings"]
        grid_size = round((len(positions) - 1) ** 0.5)
        return PretrainedEncoder.from_config(config, "gelu"), Dinov2Weights(
            embedding=Affine.from_weights(weights, "embeddings.patch_embeddings.projection"),
            class_token=weights["embeddings.cls_token"] + positions[0],
            positions=positions[1:].reshape(grid_size, grid_size, -1),
            blocks=[_read_block(weights, x) for x in list_layer_names(weights, "encoder.layer.")],
            norm=Affine.from_weights(weights, "layernorm"),
        )
    except KeyError as error:
        raise UserError(
            f"{source} is not a small, base or large DINOv2: it has no weight {error}."
        ) from None


def _make_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns PyTorch's [output, input] matrix. Unlike JAX's, it has a=-0.75 and repeats edges."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers)[:, None] + np.arange(-1, 3)
    d, a = np.abs(taps - centers[:, None]), -0.75
    weights = np.where(d < 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    is_tap = taps.clip(0, input_size - 1)[..., None] == np.arange(input_size)
    return np.einsum("at,atb->ab", weights, is_tap).astype(np.float32)


def apply_dinov2(
    encoder: PretrainedEncoder, weights: Dinov2Weights, images: UInt8[Array, "n height width 3"]
) -> Float[Array, "n features"]:
    """Returns the class token's output. Height and width must be multiples of PATCH_SIZE."""
    rows, columns = (
        _make_bicubic_matrix(len(weights.positions), side // PATCH_SIZE)
        for side in images.shape[1:3]
    )
    positions = jnp.einsum("hi,wj,ijd->hwd", rows, columns, weights.positions, precision="highest")
    x = embed_patches((images - PIXEL_MEAN) / PIXEL_STD, weights.embedding)
    x += positions.reshape(x.shape[1:])
    x = jnp.concatenate([jnp.broadcast_to(weights.class_token, x[:, :1].shape), x], axis=1)
    return encoder.apply_norm(weights.norm, encoder.apply_blocks(weights.blocks, x)[:, 0])
