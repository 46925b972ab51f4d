"""The token cache: the token ids of all captions and images, in memory-mapped shards."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ufc_jax.data.batches import EpochShuffle, map_in_parallel
from ufc_jax.errors import UserError, shorten_error
from ufc_jax.filesystem import fetch_local_copy, path_exists
from ufc_jax.parallel.sharding import AnyArray
from ufc_jax.storage.files import build_shards, read_record, write_record

SHARD_SIZE = 8192  # examples
VERSION = 2  # increment it when the same data may give other tokens, so that caches are rebuilt


class TokenBatch(NamedTuple):
    """A tokenized batch. Checkpoints store one by field name, so a rename needs a migration."""

    codes: AnyArray  # [n, target length], for a model that generates codes
    text: AnyArray  # [n, text length], padded with -1
    scene: AnyArray = None  # [n, ids], for a model that reads scene graphs
    conditions: dict[str, AnyArray] | None = None  # the controls' host inputs, by name
    features: AnyArray = None  # [n, text length, width], for a model with a pretrained encoder

    @classmethod
    def make_absent(
        cls,
        row_count: int,
        code_length: int,
        text_length: int,
        scene_length: int = 0,
        text_width: int = 0,
    ) -> TokenBatch:
        """Returns a batch of only padding. A field whose length or width is 0 is None."""

        def make_rows(length: int) -> np.ndarray | None:
            return np.broadcast_to(np.int32(-1), (row_count, length)) if length else None

        shape = row_count, text_length, text_width
        features = np.broadcast_to(np.float16(0), shape) if text_width else None
        return cls(
            make_rows(code_length),
            make_rows(text_length),
            make_rows(scene_length),
            features=features,
        )


CaptionIds = list[list[list[int]]]  # by example and caption


class EncodedExamples(NamedTuple):
    codes: np.ndarray | None
    captions: CaptionIds
    scenes: CaptionIds | None = None


def pad_sequences(sequences: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """Returns int32 [len(sequences), length], truncated or padded with -1."""
    batch = np.full((len(sequences), length), -1, np.int32)
    for row, token_ids in zip(batch, sequences, strict=True):
        row[: len(token_ids)] = token_ids[:length]
    return batch


def _list_shard_paths(directory: Path, example_count: int) -> list[Path]:
    return [directory / f"{i:06d}.arrow" for i in range(-(-example_count // SHARD_SIZE))]


def write_cache(
    directory: Path, example_count: int, encode: Callable[[slice], EncodedExamples]
) -> None:
    def build_shard(i: int) -> bytes:
        columns = encode(slice(i * SHARD_SIZE, min((i + 1) * SHARD_SIZE, example_count)))._asdict()
        codes, list_type = columns.pop("codes"), pa.list_(pa.list_(pa.int32()))
        arrays = {name: pa.array(rows, list_type) for name, rows in columns.items() if rows}
        if codes is not None:
            flat = pa.array(codes.ravel().astype(np.min_scalar_type(codes.max())))
            arrays["codes"] = pa.FixedSizeListArray.from_arrays(flat, codes[0].size)
        batch, sink = pa.record_batch(arrays), pa.BufferOutputStream()
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return sink.getvalue().to_pybytes()

    build_shards(_list_shard_paths(directory, example_count), build_shard, "encoding")
    write_record(directory / "cache.json", {"examples": example_count})


def is_cache_complete(directory: Path) -> bool:
    return path_exists(directory / "cache.json")


def sample_caption_choices(seed: int, step: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, step, 1]).integers(2**31, size=size)


def _select_caption(captions: pa.ListScalar, choice: int) -> list[int]:
    return captions[int(choice % len(captions))].as_py() if len(captions) else []


class TokenCache:
    encode_text: Callable[[np.ndarray], np.ndarray] | None = None  # a pretrained encoder

    def __init__(self, directory: Path, text_length: int, scene_length: int = 0) -> None:
        self.example_count = read_record(directory / "cache.json")["examples"]
        self.text_length, self.scene_length = text_length, scene_length
        self.shards = [
            *map_in_parallel(self._open_shard, _list_shard_paths(directory, self.example_count))
        ]

    @staticmethod
    def _open_shard(path: Path) -> pa.RecordBatch:
        try:
            # The mapping outlives the file descriptor.
            with pa.memory_map(str(fetch_local_copy(path))) as file:
                return pa.ipc.open_file(file).get_batch(0)
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(
                f"The token cache shard {path} is damaged: {shorten_error(error)}"
                f" Delete {path.parent} to rebuild it."
            ) from error

    def __len__(self) -> int:
        return self.example_count

    def count_truncated_captions(self) -> int:
        lengths = (shard["captions"].values.value_lengths().to_numpy() for shard in self.shards)
        return sum(int(np.sum(length > self.text_length)) for length in lengths)

    def count_captions(self) -> int:
        return sum(len(shard["captions"].values) for shard in self.shards)

    def list_distinct_captions(self) -> np.ndarray:
        """Returns the distinct padded captions, including a blank one."""
        texts = (x for shard in self.shards for x in shard["captions"].values.to_pylist())
        return np.unique(pad_sequences([[], *texts], self.text_length), axis=0)

    def read_batch(
        self, indices: Iterable[int], caption_choices: Iterable[int] | None = None
    ) -> TokenBatch:
        """Reads the examples at `indices`. Each uses its first caption by default."""
        codes, texts, scenes = [], [], []
        choices = repeat(0) if caption_choices is None else caption_choices
        for index, choice in zip(indices, choices, strict=False):
            shard, row = self.shards[index // SHARD_SIZE], int(index % SHARD_SIZE)
            texts.append(_select_caption(shard["captions"][row], choice))
            if "codes" in shard.column_names:
                codes.append(shard["codes"][row].values.to_numpy())
            if "scenes" in shard.column_names:
                scenes.append(_select_caption(shard["scenes"][row], choice))
        return TokenBatch(
            np.array(codes, np.int32) if codes else None,
            text := pad_sequences(texts, self.text_length),
            pad_sequences(scenes, self.scene_length) if scenes else None,
            features=self.encode_text(text) if self.encode_text else None,
        )

    def make_batch_function(
        self, seed: int, batch_size: int
    ) -> Callable[[int, np.ndarray], TokenBatch]:
        shuffle = EpochShuffle(seed, self.example_count, batch_size)

        def read_rows(step: int, rows: np.ndarray) -> TokenBatch:
            return self.read_batch(
                shuffle.get_batch_indices(step)[rows],
                sample_caption_choices(seed, step, batch_size)[rows],
            )

        return read_rows
