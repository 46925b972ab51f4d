"""The base class of the stages that train on captions."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from ufc_jax.contracts.stage import StageSpec, describe_differences
from ufc_jax.data import token_cache
from ufc_jax.data.dataset import Dataset
from ufc_jax.filesystem import write_atomic
from ufc_jax.parallel import collectives
from ufc_jax.settings.common import LEGACY_READER_VERSION
from ufc_jax.settings.rules import Section
from ufc_jax.storage.files import Record
from ufc_jax.storage.runs import Run
from ufc_jax.text.dataset import ImageTextDataset
from ufc_jax.text.encoder import PretrainedTextEncoder, cache_caption_features
from ufc_jax.text.reader import AnyTokenizer, CaptionReader, read_tokenizer, serialize_tokenizer
from ufc_jax.text.settings import TEXT_SETTINGS
from ufc_jax.text.tokenizer import MAX_TRAINING_CAPTIONS, Tokenizer

log = logging.getLogger(__name__)

SPLITS = ("train", "validation")
TOKEN_CACHE_DIRECTORY = "tokens"  # in the workdir
CAPTION_SAMPLE_SIZE = 4096


def resize_embeddings(table: np.ndarray, row_count: int) -> np.ndarray:
    """Truncates `table`, or appends rows from a normal distribution with the table's moments."""
    shape = max(row_count - len(table), 0), *table.shape[1:]
    new_rows = np.random.default_rng(0).normal(table.mean(0), table.std(), shape)
    return np.concatenate([table[:row_count], new_rows.astype(table.dtype)])


class TextStage(StageSpec):
    """A stage that trains or inherits a tokenizer, and caches the tokenized captions.

    A subclass implements `build`, usually from `tokenizer` and `examples()`.

    Args:
        job: The training job that the stage belongs to.
    """

    shared_settings: ClassVar[Section] = {"text": TEXT_SETTINGS}

    @classmethod
    def load_tokenizer(cls, run: Run) -> AnyTokenizer:
        """Returns the tokenizer that this stage was trained with in `run`."""
        return read_tokenizer(run, cls.name)

    @classmethod
    def load_reader(cls, run: Run) -> CaptionReader:
        """Returns the reader that encodes prompts for this stage of `run`."""
        return CaptionReader(cls.load_tokenizer(run), run.config.text.length)

    @classmethod
    def get_export_files(cls, run: Run) -> dict[str, bytes]:
        return serialize_tokenizer(cls.load_tokenizer(run))

    def check(self) -> Iterator[str]:
        yield from super().check()
        yield from self.check_encoder()

    def check_encoder(self) -> Iterator[str]:
        """Yields an error message for each setting that conflicts with `text.encoder`."""
        text = self.config.text
        if self.origin and self.steps:
            stored = self.origin.config.text
            yield from describe_differences(
                self.origin_path, stored, {"encoder": text.encoder}, "text."
            )
        if self.encoder and text.length > self.encoder.max_length:
            yield (
                f"text.length must be at most {self.encoder.max_length} for this text.encoder,"
                f" not {text.length}."
            )

    @cached_property
    def encoder(self) -> PretrainedTextEncoder | None:
        """The pretrained text encoder, if the stage uses one."""
        if self.is_new and not self.origin:
            source = self.config.text.encoder
            lowercases = self.config.data.reader_version == LEGACY_READER_VERSION
            return PretrainedTextEncoder.from_source(source, lowercases) if source else None
        tokenizer = self._origin_tokenizer if self.is_new else self.tokenizer
        return tokenizer if isinstance(tokenizer, PretrainedTextEncoder) else None

    @property
    def text_width(self) -> int:
        """The dimension of the pretrained encoder's features, or 0 without one."""
        return self.encoder.width if self.encoder else 0

    @property
    def max_vocab_size(self) -> int:
        """The vocabulary size. Without data, as in `plan`, this is an upper bound."""
        if not self.is_new:
            return len(self.tokenizer)
        if self.job.has_read_data:
            return len(self._new_tokenizer)
        return self.config.text.vocabulary + len(self._origin_tokenizer or ())

    @cached_property
    def caption_lengths(self) -> np.ndarray | None:
        """The token counts of a sample of training captions. Without data, as in `plan`, None."""
        if not self.job.has_read_data:
            return None
        captions = self.job.corpus.get_split("train").select_captions(CAPTION_SAMPLE_SIZE) or [""]
        tokenizer = self._new_tokenizer if self.is_new else self.tokenizer
        reader = CaptionReader(tokenizer, self.config.text.length)
        return np.minimum(
            [len(reader.tokenize_text(caption)) for caption in captions], reader.max_length
        )

    @cached_property
    def _origin_tokenizer(self) -> AnyTokenizer | None:
        return self.load_tokenizer(self.origin) if self.origin else None

    @cached_property
    def _new_tokenizer(self) -> AnyTokenizer:
        if self.encoder:
            return self.encoder
        if (inherited := self._origin_tokenizer) is not None and not self.steps:
            return inherited
        captions = self.job.corpus.get_split("train").select_captions(MAX_TRAINING_CAPTIONS)
        if not isinstance(inherited, Tokenizer):
            return Tokenizer.train(captions, self.config.text.vocabulary)
        tokenizer = inherited.extend_vocabulary(captions, self.config.text.vocabulary)
        if added_count := len(tokenizer) - len(inherited):
            log.info("text: added %d words and characters to the vocabulary", added_count)
        return tokenizer

    @cached_property
    def tokenizer(self) -> AnyTokenizer:
        """The tokenizer, whose `len` is the vocabulary size. A new stage trains and saves it."""
        if not self.is_new:
            return self.load_tokenizer(self.job.run)
        tokenizer = self._new_tokenizer

        def save_tokenizer() -> None:
            for filename, content in serialize_tokenizer(tokenizer).items():
                write_atomic(self.directory / filename, content)

        collectives.run_on_primary_host(save_tokenizer)
        return tokenizer

    def extend_embeddings(self, table: np.ndarray) -> np.ndarray:
        """Appends a row to the inherited embedding `table` for each token that this stage added."""
        added_count = len(self.tokenizer) - len(self._origin_tokenizer or ())
        return resize_embeddings(table, len(table) + added_count)

    @cached_property
    def reader(self) -> CaptionReader:
        """The reader that encodes the training captions."""
        return CaptionReader(self.tokenizer, self.config.text.length)

    def record(self) -> Record:
        return {"sources": self.reader.fingerprints}

    def open_token_caches(
        self,
        encode_images: Callable[[Dataset, slice], np.ndarray] | None = None,
        image_cache_key: object = None,
    ) -> list[token_cache.TokenCache]:
        """Opens the token caches, after building any that are missing.

        Args:
            encode_images: A function from a split and a slice of it to those images' codes.
            image_cache_key: Everything besides the data that `encode_images` depends on.

        Returns:
            The training split's cache and the validation split's.
        """
        reader = self.reader
        cache_key = self.job.make_cache_key(token_cache.VERSION, reader.cache_key, image_cache_key)

        def encode_shard(dataset: Dataset, rows: slice) -> token_cache.EncodedExamples:
            shard = reader.encode_captions([example.captions for example in dataset[rows]])
            return shard._replace(codes=encode_images(dataset, rows)) if encode_images else shard

        def open_cache(split: str) -> token_cache.TokenCache:
            directory = self.job.workdir / TOKEN_CACHE_DIRECTORY / cache_key / split
            if not token_cache.is_cache_complete(directory):
                dataset = self.job.get_split(split)
                token_cache.write_cache(directory, len(dataset), partial(encode_shard, dataset))
            cache = token_cache.TokenCache(directory, reader.max_length, reader.scene_length)
            if reader.encoder:
                cache.encode_text = cache_caption_features(reader.encoder, cache)
            return cache

        caches = [*map(open_cache, SPLITS)]
        if count := caches[0].count_truncated_captions():
            self.job.warn_once(
                f"text: {count:,} captions are truncated to text.length={reader.max_length}"
            )
        return caches

    def examples(self) -> list[ImageTextDataset]:
        """Returns the training and validation splits, as images with tokenized captions."""
        pairs = zip(map(self.job.get_split, SPLITS), self.open_token_caches(), strict=True)
        return [ImageTextDataset(self.config.data, dataset, tokens) for dataset, tokens in pairs]
