"""A frozen pretrained text encoder, as an alternative to learned token embeddings."""

import dataclasses
import hashlib
import io
import json
import logging
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ufc_jax.data.token_cache import TokenCache
from ufc_jax.errors import UserError, shorten_error
from ufc_jax.nets.bert import (
    Bert,
    BertLayers,
    build_bert,
    check_bert_config,
    compute_last_hidden_state,
)
from ufc_jax.nets.pretrained_encoder import PretrainedEncoder
from ufc_jax.nets.weights import locate_file, read_weights
from ufc_jax.parallel.batched_inference import (
    apply_batched,
    get_host_batch_size,
    replicate_on_local_devices,
)
from ufc_jax.storage.disk_cache import load_or_compute
from ufc_jax.storage.files import compute_file_digest, compute_fingerprint
from ufc_jax.text.tokenizer import get_bucketed_length
from ufc_jax.text.wordpiece import make_tokenizer_json

log = logging.getLogger(__name__)

CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE = "config.json", "tokenizer.json", "model.safetensors"
LOCAL_FILE_PREFIX = "encoder."  # of the files that a run copies from a local encoder
DEVICE_BATCH_TOKENS = 2**11
MAX_CACHED_BYTES = 2**30  # per split. Larger splits' features are computed for each batch.


@partial(jax.jit, static_argnums=0)
def _encode_batch(
    encoder: PretrainedEncoder, layers: BertLayers, batch: tuple[Array, Array]
) -> Array:
    embeddings, is_token = batch
    x = compute_last_hidden_state(encoder, layers, embeddings, is_token)
    return jnp.where(is_token[..., None], x, 0).astype(jnp.float16)


def _read_tokenizer_json(get_path: Callable[[str], Path]) -> bytes:
    """Returns tokenizer.json, or its equivalent for a BERT that has only vocab.txt."""
    try:
        return get_path(TOKENIZER_FILE).read_bytes()
    except UserError as error:
        try:
            vocabulary = get_path("vocab.txt").read_bytes()
        except UserError:
            raise error from None
    config = json.loads(get_path("tokenizer_config.json").read_bytes())
    return make_tokenizer_json(vocabulary, config)


def _parse_tokenizer_json(content: bytes) -> Any:
    """Returns a Hugging Face tokenizer, with padding and truncation disabled."""
    from tokenizers import Tokenizer

    config = json.loads(content) | {"padding": None, "truncation": None}
    tokenizer: Any = Tokenizer.from_str(json.dumps(config))
    # `tokenizers` 1.0 requires `compile`, but `transformers` still pins 0.23, which lacks it.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class PretrainedTextEncoder:
    """A BERT-family encoder and its tokenizer, with the interface of `Tokenizer`.

    Args:
        name: The hub address with its revision, or "" for an encoder from a local directory.
        get_path: A function from the name of one of the encoder's files to its local path.
        lowercases: Whether text is lowercased before the tokenizer's own normalization.
    """

    def __init__(self, name: str, get_path: Callable[[str], Path], lowercases: bool) -> None:
        self.name, self.lowercases = name, lowercases
        source = name or str(get_path(CONFIG_FILE).parent)
        try:
            config = dict(json.loads(get_path(CONFIG_FILE).read_bytes()))
            check_bert_config(source, config)  # before the weights are downloaded
            self.tokenizer_json = _read_tokenizer_json(get_path)
            self.tokenizer = _parse_tokenizer_json(self.tokenizer_json)
        except UserError:
            raise
        except Exception as error:  # `tokenizers` raises no more specific type
            raise UserError(
                f"{source} is not a transformers model: {shorten_error(error)}"
            ) from None
        self.paths = {filename: get_path(filename) for filename in (CONFIG_FILE, WEIGHTS_FILE)}
        config_digest, weights_digest = map(compute_file_digest, self.paths.values())
        digests = config_digest, hashlib.sha256(self.tokenizer_json).hexdigest(), weights_digest
        self.fingerprint = compute_fingerprint(*digests, *([] if lowercases else ["cased"]))
        self.bert: Bert = build_bert(source, config, read_weights(self.paths[WEIGHTS_FILE]))
        self.width = self.bert.token_embeddings.shape[1]
        self.max_length = len(self.bert.position_embeddings)

    @classmethod
    def from_source(cls, source: str, lowercases: bool = False) -> PretrainedTextEncoder:
        """Loads a directory or an `hf://` address. The latter is pinned to its current revision."""
        if not source.startswith("hf://"):
            return cls("", partial(locate_file, source), lowercases)
        revision = locate_file(source, CONFIG_FILE).parent.name
        name = f"{source.partition('@')[0].rstrip('/')}@{revision}"
        return cls(name, partial(locate_file, name), lowercases)

    @classmethod
    def from_stored(
        cls, model: bytes, get_run_path: Callable[[str], Path]
    ) -> PretrainedTextEncoder:
        """Loads the encoder that a run stored as `model` and `read_local_files()`."""
        name = (record := json.loads(model))["encoder"]
        get_path = (
            partial(locate_file, name)
            if name
            else lambda filename: get_run_path(LOCAL_FILE_PREFIX + filename)
        )
        return cls(name, get_path, record.get("lowercases", True))

    @property
    def model(self) -> bytes:
        """The content of the stage's text.model file."""
        record = {"encoder": self.name, "fingerprint": self.fingerprint}
        return json.dumps(record | {"lowercases": self.lowercases}).encode()

    def read_local_files(self) -> dict[str, bytes]:
        """Returns the files that make a run self-contained. A hub encoder needs none."""
        if self.name:
            return {}
        files = {filename: path.read_bytes() for filename, path in self.paths.items()}
        files[TOKENIZER_FILE] = self.tokenizer_json
        return {LOCAL_FILE_PREFIX + filename: content for filename, content in files.items()}

    def __len__(self) -> int:
        return len(self.bert.token_embeddings)

    def encode(self, text: str) -> list[int]:
        text = text.lower() if self.lowercases else text
        return self.tokenizer.encode(text.encode(errors="replace").decode()).ids

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids)

    def list_common_words(self) -> list[str]:
        return []

    @cached_property
    def _device_layers(self) -> BertLayers:
        return replicate_on_local_devices(self.bert.layers)

    def compute_features(self, token_ids: np.ndarray) -> np.ndarray:
        """Maps `token_ids` [n, length] to float16 [n, length, width], with zeros at padding."""
        unique_ids, inverse = np.unique(token_ids, axis=0, return_inverse=True)
        features = np.zeros((*unique_ids.shape, self.width), np.float16)
        length = get_bucketed_length(token_ids)
        encode_batch = partial(_encode_batch, self.bert.encoder, self._device_layers)
        device_batch_size = DEVICE_BATCH_TOKENS // length
        chunk_size = 16 * get_host_batch_size(device_batch_size)  # limits host memory
        for start in range(0, len(unique_ids), chunk_size):
            chunk = np.s_[start : start + chunk_size, :length]
            inputs = self.bert.embed(unique_ids[chunk]), unique_ids[chunk] >= 0
            features[chunk] = apply_batched(encode_batch, inputs, device_batch_size)
        return features[inverse.ravel()]


@dataclasses.dataclass(frozen=True)
class LazyEncoderFeatures:
    """An array-like that computes features when indexed: a request may have millions of prompts."""

    encoder: PretrainedTextEncoder
    token_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        return self.encoder.compute_features(self.token_ids[indices])

    def repeat(self, repeats: int, axis: int) -> LazyEncoderFeatures:
        return LazyEncoderFeatures(self.encoder, self.token_ids.repeat(repeats, axis))


def cache_caption_features(
    encoder: PretrainedTextEncoder, tokens: TokenCache
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that equals `encoder.compute_features` on the captions in `tokens`."""
    caption_count = tokens.count_captions()
    if not 0 < caption_count * tokens.text_length * encoder.width * 2 <= MAX_CACHED_BYTES:
        return encoder.compute_features
    token_ids = tokens.list_distinct_captions()

    def serialize_features() -> bytes:
        log.info("text: encoding %s captions...", f"{len(token_ids) - 1:,}")
        np.save(buffer := io.BytesIO(), encoder.compute_features(token_ids))
        return buffer.getvalue()

    digest = hashlib.sha256(token_ids.tobytes()).hexdigest()
    device_kind = jax.devices()[0].device_kind  # rounding errors depend on it
    cache_key = compute_fingerprint(encoder.fingerprint, token_ids.shape, digest, device_kind)
    features = np.load(io.BytesIO(load_or_compute(cache_key, serialize_features)))
    indices = {row.tobytes(): index for index, row in enumerate(token_ids)}
    return lambda batch: features[[indices[row.tobytes()] for row in batch]]
