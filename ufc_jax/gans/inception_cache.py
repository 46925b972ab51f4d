"""A disk cache of Inception features, so that DAMSM's frozen backbone runs once per image."""

import dataclasses
import io
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array

from ufc_jax.data.batches import map_in_parallel
from ufc_jax.errors import UserError
from ufc_jax.filesystem import fetch_local_copy
from ufc_jax.gans.damsm import ImageFeatures, apply_inception
from ufc_jax.nets.inception import FEATURE_COUNT, REGION_SHAPE, InceptionWeights
from ufc_jax.nets.layers import to_unit_range
from ufc_jax.parallel.batched_inference import apply_batched, replicate_on_local_devices
from ufc_jax.storage.files import build_shards
from ufc_jax.text.dataset import ImageTextDataset

IMAGES_PER_SHARD = 512
DEVICE_BATCH_SIZE = 16
ROW_DTYPE = np.dtype([("regions", np.float16, REGION_SHAPE), ("whole", np.float16, FEATURE_COUNT)])


def split_cached_rows(rows: np.ndarray) -> ImageFeatures:
    """Converts an array of `ROW_DTYPE` to one contiguous array per field."""
    return ImageFeatures(rows["regions"].copy(), rows["whole"].copy())


@jax.jit
def _compute_features(inception: InceptionWeights, images: Array) -> ImageFeatures:
    return apply_inception(inception, to_unit_range(images))


def cache_inception_features(
    directory: Path, examples: ImageTextDataset, inception: InceptionWeights
) -> ImageTextDataset:
    """Writes the missing shards. Returns `examples` with cached features instead of images."""
    compute_features = partial(_compute_features, replicate_on_local_devices(inception))

    def encode_shard(shard_index: int) -> bytes:
        start = shard_index * IMAGES_PER_SHARD
        images = examples.load_images(range(len(examples))[start : start + IMAGES_PER_SHARD])
        rows, buffer = np.empty(len(images), ROW_DTYPE), io.BytesIO()
        rows["regions"], rows["whole"] = apply_batched(compute_features, images, DEVICE_BATCH_SIZE)
        np.save(buffer, rows)
        return buffer.getvalue()

    paths = [directory / f"{i:06d}.npy" for i in range(-(-len(examples) // IMAGES_PER_SHARD))]
    build_shards(paths, encode_shard, "Inception")
    local_paths = [*map_in_parallel(fetch_local_copy, paths)]

    def read_row(index: int) -> np.ndarray:
        shard_index, row_index = divmod(index, IMAGES_PER_SHARD)
        try:  # keeping every shard mapped would exhaust the file descriptors on a large dataset
            return np.array(np.load(local_paths[shard_index], mmap_mode="r")[row_index])
        except (ValueError, EOFError) as error:
            raise UserError(
                f"The feature cache {directory} is damaged. Delete it to have it rebuilt."
            ) from error

    return dataclasses.replace(
        examples,
        read_features=lambda indices: split_cached_rows(np.stack([*map(read_row, indices)])),
    )
