"""Caches parsed captions on disk."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path

from ufc_jax.console import make_progress_bar
from ufc_jax.data.batches import split_into_chunks
from ufc_jax.errors import UserError
from ufc_jax.filesystem import list_directory, path_exists, write_atomic
from ufc_jax.storage.disk_cache import load_or_compute
from ufc_jax.storage.files import compute_fingerprint
from ufc_jax.victr.parser.parsing import PARSER_VERSION, parse_scenes
from ufc_jax.victr.scene import Scene

SHARD_SIZE = 1024  # images


def _parse_to_json(captions: list[str]) -> bytes:
    return json.dumps([scene and astuple(scene) for scene in parse_scenes(captions)]).encode()


def _read_shard(path: Path) -> list[Scene | None]:
    try:
        return [fields and Scene(*fields) for fields in json.loads(path.read_bytes())]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it, and it will be rebuilt.") from error


def parse_with_cache(
    cache_directory: Path, captions_by_image: Sequence[Sequence[str]]
) -> Iterator[list[Scene | None]]:
    """Yields the scenes of each image's captions, with None for an unparsable caption."""
    for shard in make_progress_bar(
        split_into_chunks(captions_by_image, SHARD_SIZE), "parsing", leave=False
    ):
        captions = list(dict.fromkeys(caption for texts in shard for caption in texts))
        path = cache_directory / f"{compute_fingerprint(PARSER_VERSION, captions)}.json"
        if not path_exists(path):
            write_atomic(path, load_or_compute(path.name, partial(_parse_to_json, captions)))
        scenes = dict(zip(captions, _read_shard(path), strict=True))
        yield from ([scenes[caption] for caption in texts] for texts in shard)


def iter_cached_scenes(cache_directory: Path) -> Iterator[Scene]:
    for name in list_directory(cache_directory):
        if name.endswith(".json"):
            yield from filter(None, _read_shard(cache_directory / name))
