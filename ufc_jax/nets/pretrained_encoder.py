"""The layers that BERT, DINOv2 and SigLIP share, with frozen weights in transformers' format."""

import dataclasses
import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float

from ufc_jax.errors import UserError
from ufc_jax.nets.attention import compute_attention
from ufc_jax.nets.layers import matmul
from ufc_jax.nets.weights import Weights, locate_file, read_weights

Tokens = Float[Array, "batch n width"]


class Affine(NamedTuple):
    """The weights of a dense layer (a kernel [in, out]) or of a layer norm (a scale)."""

    weight: Any
    bias: Any

    @classmethod
    def from_weights(cls, weights: Weights, *names: str) -> Self:
        """Concatenates the named layers' outputs. Flattens a convolution for `embed_patches`."""
        weight, bias = (
            np.concatenate([weights[f"{name}.{field}"] for name in names]) for field in cls._fields
        )
        weight = weight.reshape(len(weight), -1).T if weight.ndim > 1 else weight
        return cls(np.ascontiguousarray(weight, np.float32), np.float32(bias))

    def __call__(self, x: Array) -> Array:
        y = matmul(x.reshape(-1, x.shape[-1]), self.weight, "float32") + self.bias
        return y.reshape(*x.shape[:-1], -1)


class EncoderMlp(NamedTuple):
    norm: Affine
    up: Affine
    down: Affine

    @classmethod
    def from_weights(cls, weights: Weights, norm_name: str, mlp_name: str) -> Self:
        names = norm_name, f"{mlp_name}.fc1", f"{mlp_name}.fc2"
        return cls(*(Affine.from_weights(weights, name) for name in names))


class EncoderBlock(NamedTuple):
    norm: Affine
    qkv: Affine
    output: Affine
    mlp: EncoderMlp


@dataclasses.dataclass(frozen=True)
class PretrainedEncoder:
    """The hyperparameters that the weights' shapes do not determine. It is static under jit."""

    head_count: int
    epsilon: float
    exact_gelu: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any], default_activation: str) -> Self:
        # transformers omits default values from config.json.
        return cls(
            head_count=config.get("num_attention_heads", 12),
            epsilon=config.get("layer_norm_eps", 1e-6),
            exact_gelu=config.get("hidden_act", default_activation) == "gelu",
        )

    def apply_norm(self, norm: Affine, x: Array) -> Array:
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * norm.weight + norm.bias

    def apply_attention(
        self, q: Tokens, k: Tokens, v: Tokens, mask: Bool[Array, "batch 1 1 n"] | bool = True
    ) -> Tokens:
        split_heads = partial(rearrange, pattern="b n (h d) -> b h n d", h=self.head_count)
        output = compute_attention(split_heads(q), split_heads(k), split_heads(v), "float32", mask)
        return rearrange(output, "b h n d -> b n (h d)")

    def apply_mlp(self, mlp: EncoderMlp, x: Tokens) -> Tokens:
        """Applies the two dense layers, without the norm or the residual connection."""
        x = mlp.up(x)
        # JAX's exact GELU uses erfc, which is several times slower than erf on a CPU.
        return mlp.down(
            x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)) if self.exact_gelu else jax.nn.gelu(x)
        )

    def add_mlp_residual(self, mlp: EncoderMlp, x: Tokens) -> Tokens:
        return x + self.apply_mlp(mlp, self.apply_norm(mlp.norm, x))

    def apply_blocks(self, blocks: list[EncoderBlock], x: Tokens) -> Tokens:
        """Applies pre-norm transformer blocks."""

        @jax.jit  # traced once for all blocks
        def apply_block(block: EncoderBlock, x: Tokens) -> Tokens:
            q, k, v = jnp.split(block.qkv(self.apply_norm(block.norm, x)), 3, axis=-1)
            return self.add_mlp_residual(block.mlp, x + block.output(self.apply_attention(q, k, v)))

        for block in blocks:
            x = apply_block(block, x)
        return x


def embed_patches(pixels: Float[Array, "batch height width 3"], embedding: Affine) -> Tokens:
    size = round((len(embedding.weight) / 3) ** 0.5)
    return embedding(rearrange(pixels, "b (h p) (w q) c -> b (h w) (c p q)", p=size, q=size))


def list_layer_names(weights: Weights, prefix: str) -> list[str]:
    indices = {key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)}
    return [f"{prefix}{index}" for index in range(len(indices))]


def read_pretrained(source: str, model_type: str) -> tuple[dict[str, Any], Weights]:
    """Returns the config and the weights in a directory or at `hf://org/name`."""
    config_path = locate_file(source, "config.json")
    try:
        config = json.loads(config_path.read_bytes())
        actual_type = config["model_type"]
    except ValueError, KeyError, TypeError:
        actual_type = None
    if actual_type != model_type:
        raise UserError(
            f"{source} has model_type={actual_type}. Pass the directory of a transformers model"
            f" with model_type={model_type}."
        )
    return config, read_weights(locate_file(source, "model.safetensors"))
