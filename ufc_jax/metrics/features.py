"""Extracts features from images and texts with pretrained networks, in batches."""

import hashlib
import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from PIL import Image
from sentencepiece import SentencePieceProcessor

from ufc_jax.data.batches import map_in_parallel, split_into_chunks
from ufc_jax.data.images import Size
from ufc_jax.errors import UserError
from ufc_jax.nets import siglip
from ufc_jax.nets.dinov2 import PATCH_SIZE, apply_dinov2, load_dinov2
from ufc_jax.nets.inception import apply_inception, is_fid_network, load_inception, preprocess_image
from ufc_jax.nets.weights import locate_file
from ufc_jax.parallel.batched_inference import (
    concatenate_batches,
    get_host_batch_size,
    iterate_batched,
    replicate_on_local_devices,
)
from ufc_jax.settings.common import DINOV2, INCEPTION, SIGLIP
from ufc_jax.storage.disk_cache import load_or_compute
from ufc_jax.storage.files import compute_fingerprint, compute_weights_fingerprint

VERSION = 1  # of the feature cache; increment it whenever the same image may give other features
TOKENS_PER_DEVICE = 1024  # sets the transformers' batch size

Images = Sequence[np.ndarray] | np.ndarray  # uint8 [height, width, 3] each; sizes may differ

_apply_inception = jax.jit(apply_inception)
_apply_dinov2, _embed_images, _embed_texts = (
    jax.jit(function, static_argnums=0)
    for function in (apply_dinov2, siglip.embed_images, siglip.embed_texts)
)


def _extract_features(apply: Callable, preprocess: Callable, items: Any, batch_limit: int) -> Any:
    if not len(items):
        raise UserError("Cannot compute the features of an empty list of images or texts.")
    batch_size = get_host_batch_size(batch_limit)

    def process_chunk(chunk: Sequence) -> Any:
        inputs = np.stack(map_in_parallel(preprocess, [*map(np.asarray, chunk)]))
        # Every batch is padded to the full size, so that only one shape is compiled.
        (outputs,) = iterate_batched(
            apply, inputs[np.arange(batch_size) % len(inputs)], batch_limit
        )
        return jax.tree.map(lambda x: x[: len(inputs)], outputs)

    return concatenate_batches(map(process_chunk, split_into_chunks(items, batch_size)))


def _resize_bicubic(size: Size, image: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))


def normalize_rows(features: np.ndarray) -> np.ndarray:
    return features / np.linalg.norm(features, axis=1, keepdims=True)


class Inception:
    """Inception-v3, whose outputs define FID, KID and the Inception Score.

    Args:
        source: `hf://org/name`, a directory, or a weights file such as pytorch-fid's.

    Raises:
        UserError: If `source` cannot be read or holds another network.
    """

    def __init__(self, source: str = INCEPTION) -> None:
        weights = load_inception(source)
        layout = "original FID" if is_fid_network(weights) else "torchvision"
        self.fingerprint = compute_weights_fingerprint(weights)
        self.name = f"Inception-v3 ({layout} layout, weights {self.fingerprint[:8]})"
        self.weights = replicate_on_local_devices(weights)

    def __call__(self, images: Images) -> tuple[np.ndarray, np.ndarray]:
        """Runs the network.

        Args:
            images: uint8 RGB images of any sizes.

        Returns:
            The pooled features [n, 2048] and the class logits [n, classes].
        """
        return _extract_features(
            partial(_apply_inception, self.weights), preprocess_image, images, batch_limit=4
        )


def _get_dinov2_input_size(image_size: Size) -> Size:
    """Returns a (width, height) with one patch per 8 pixels, and 112 to 224 on the longer side."""
    scale = np.clip(max(image_size) * PATCH_SIZE / 8, 112, 224) / max(image_size)
    width, height = (PATCH_SIZE * max(round(side * scale / PATCH_SIZE), 1) for side in image_size)
    return width, height


class Dinov2:
    """DINOv2, whose features define the realism metrics.

    Args:
        source: `hf://org/name`, or a directory in transformers' format.
        image_size: The (width, height) that determines the network's input size. The default is
            that of the first image in each call.

    Raises:
        UserError: If `source` cannot be read or holds another network.
    """

    def __init__(self, source: str = DINOV2, image_size: Size | None = None) -> None:
        self.encoder, weights = load_dinov2(source)
        self.input_size = _get_dinov2_input_size(image_size) if image_size else None
        self.fingerprint = compute_weights_fingerprint(weights)
        self.name = f"DINOv2 ({len(weights.norm.bias)} wide, weights {self.fingerprint[:8]})"
        self.name += " at {}x{}".format(*self.input_size) if self.input_size else ""
        self.weights = replicate_on_local_devices(weights)

    def __call__(self, images: Images) -> np.ndarray:
        """Runs the network.

        Args:
            images: uint8 RGB images of any sizes.

        Returns:
            The class token's features [n, width].
        """
        size = self.input_size or _get_dinov2_input_size(np.shape(images[0])[1::-1])
        apply = partial(_apply_dinov2, self.encoder, self.weights)
        batch_limit = TOKENS_PER_DEVICE // (size[0] * size[1] // PATCH_SIZE**2)
        return _extract_features(apply, partial(_resize_bicubic, size), images, batch_limit)


class Siglip:
    """SigLIP, whose embeddings define the text alignment metrics.

    Args:
        source: `hf://org/name`, or a directory in transformers' format.

    Raises:
        UserError: If `source` cannot be read or holds another network.
    """

    def __init__(self, source: str = SIGLIP) -> None:
        (self.vision_encoder, vision), (self.text_encoder, text) = siglip.load_siglip(source)
        self.tokenizer = SentencePieceProcessor(model_file=str(locate_file(source, "spiece.model")))
        self.fingerprint = compute_weights_fingerprint((vision, text))
        self.name = f"SigLIP ({vision.image_size} pixels, weights {self.fingerprint[:8]})"
        self.vision_tower, self.text_tower = replicate_on_local_devices((vision, text))

    def __call__(self, images: Images) -> np.ndarray:
        """Embeds images.

        Args:
            images: uint8 RGB images of any sizes.

        Returns:
            Unnormalized embeddings [n, width].
        """
        apply = partial(_embed_images, self.vision_encoder, self.vision_tower)
        resize = partial(_resize_bicubic, (self.vision_tower.image_size,) * 2)
        batch_limit = TOKENS_PER_DEVICE // len(self.vision_tower.positions)
        return _extract_features(apply, resize, images, batch_limit)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Embeds texts.

        Args:
            texts: Captions, each truncated to the network's context length.

        Returns:
            Unnormalized embeddings [n, width].
        """
        length = len(self.text_tower.positions)
        token_ids = siglip.tokenize_texts(self.tokenizer, texts, length)
        apply = partial(_embed_texts, self.text_encoder, self.text_tower)
        return _extract_features(apply, np.asarray, token_ids, TOKENS_PER_DEVICE // length)


def compute_cached_features(
    extract: Callable[[Any], Any], network_key: object, items: Images | Sequence[str]
) -> Any:
    """Returns `extract(items)`, cached on disk under `network_key` and a hash of `items`."""
    digest = hashlib.sha256()
    for item in map(np.ascontiguousarray, items):
        digest.update(repr(item.shape).encode() + item.tobytes())

    def serialize_features() -> bytes:
        np.savez(file := io.BytesIO(), *jax.tree.leaves(extract(items)))
        return file.getvalue()

    key = compute_fingerprint(VERSION, network_key, digest.hexdigest())
    arrays = tuple(np.load(io.BytesIO(load_or_compute(key, serialize_features))).values())
    return arrays if len(arrays) > 1 else arrays[0]
