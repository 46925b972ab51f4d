"""DAMSM (AttnGAN section 3.2): a text encoder, an image encoder, and their contrastive losses."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int, PyTree

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.gans.layers import FeatureMap
from ufc_jax.gans.text_features import TextFeatures
from ufc_jax.nets.convolution import Halve
from ufc_jax.nets.inception import INPUT_SIZE, InceptionWeights, compute_inception_features
from ufc_jax.nets.layers import Dense, normalize_l2
from ufc_jax.parallel.sharding import AnyArray
from ufc_jax.settings.rules import select_dataclass_fields
from ufc_jax.storage.files import Record

SMALL_ENCODER_LAYER_COUNT = 4  # each has stride 2

TokenIds = Int[Array, "batch length"]  # padded with -1
SimilarityMatrix = Float[Array, "images captions"]


class ImageFeatures(NamedTuple):
    regions: AnyArray  # [batch, *regions, width]
    pooled: AnyArray  # [batch, pooled width]


def apply_inception(weights: InceptionWeights, pixels: FeatureMap) -> ImageFeatures:
    resized = jax.image.resize(
        pixels, (len(pixels), INPUT_SIZE, INPUT_SIZE, 3), "bilinear", antialias=False
    )
    return ImageFeatures(*compute_inception_features(weights, resized, precision=None))


class LstmTextEncoder(nn.Module):
    """A bidirectional LSTM over token embeddings, or over a pretrained encoder's `features`."""

    vocab_size: int
    embedding_width: int
    width: int
    dropout_rate: float

    @nn.compact
    def __call__(
        self, token_ids: TokenIds, training: bool, features: Array | None = None
    ) -> TextFeatures:
        # An empty caption counts as one padding token, so that no softmax is fully masked.
        is_word = jnp.asarray(token_ids >= 0).at[:, 0].set(True)
        init = nn.initializers.normal(0.1)
        if features is None:
            embed = nn.Embed(self.vocab_size + 1, self.embedding_width, embedding_init=init)
            x = embed(token_ids + 1)
        else:
            features = normalize_l2(jnp.float32(features))
            x = nn.Dense(self.embedding_width, kernel_init=init)(features)
        x = nn.Dropout(self.dropout_rate, deterministic=not training)(x)
        forward, backward = (nn.RNN(nn.OptimizedLSTMCell(self.width // 2)) for _ in range(2))
        outputs: PyTree = nn.Bidirectional(forward, backward)(
            x, seq_lengths=is_word.sum(1), return_carry=True
        )
        ((_, forward_state), (_, backward_state)), words = outputs
        sentence = jnp.concatenate([forward_state, backward_state], -1)
        return TextFeatures(words * is_word[..., None], is_word, sentence)


class SmallImageEncoder(nn.Module):
    """A trainable convolutional network, and a cheaper alternative to the frozen Inception."""

    width: int  # of the region features
    dtype: str

    @nn.compact
    def __call__(self, x: FeatureMap) -> ImageFeatures:
        feature_maps = [x]
        for layer_index in range(SMALL_ENCODER_LAYER_COUNT):
            x = Halve(self.width << layer_index >> 2, self.dtype)(feature_maps[-1])
            feature_maps.append(nn.gelu(nn.LayerNorm(dtype=jnp.float32)(x)))
        return ImageFeatures(feature_maps[-2], feature_maps[-1].mean((1, 2)))


class Damsm(nn.Module):
    """Both encoders. `embedding` to `image_encoder` are the `damsm.network` settings."""

    vocab_size: int
    embedding: int
    width: int
    dropout: float
    image_encoder: str
    size: tuple[int, int]  # the training images' width and height
    dtype: str
    text_width: int = 0  # of a pretrained text encoder's features

    @classmethod
    def from_record(cls, record: Record, vocab_size: int, text_width: int, dtype: str) -> Damsm:
        fields = select_dataclass_fields(cls, record["network"]) | {"size": record["size"]}
        return cls(vocab_size, **fields, dtype=dtype, text_width=text_width)

    def setup(self) -> None:
        self.text = LstmTextEncoder(self.vocab_size, self.embedding, self.width, self.dropout)
        self.small_encoder = SmallImageEncoder(self.width, self.dtype, name="small")
        self.region_projection = Dense(self.width, self.dtype, name="regions")
        self.pooled_projection = Dense(self.width, self.dtype, name="whole")

    def encode_text(self, tokens: TokenBatch, training: bool = False) -> TextFeatures:
        return self.text(tokens.text, training, tokens.features)

    def encode_image(self, x: PyTree, inception: InceptionWeights) -> ImageFeatures:
        """`x` holds pixels in [-1, 1], or their cached Inception features."""
        if self.image_encoder == "small":
            x = self.small_encoder(jax.image.resize(x, (len(x), *self.size[::-1], 3), "bilinear"))
        elif not isinstance(x, ImageFeatures):
            x = apply_inception(inception, x)
        regions = rearrange(x.regions, "n h w d -> n (h w) d")
        return ImageFeatures(self.region_projection(regions), self.pooled_projection(x.pooled))

    def __call__(
        self, tokens: TokenBatch, x: FeatureMap | ImageFeatures, inception: InceptionWeights
    ) -> tuple[TextFeatures, ImageFeatures]:
        text = self.encode_text(tokens, training=self.has_rng("dropout"))
        return text, self.encode_image(x, inception)


def _compute_word_similarity(
    text: TextFeatures, regions: Array, gamma_1: float, gamma_2: float
) -> SimilarityMatrix:
    """Equations 7 to 10. As in the authors' code, the exponent 1 / gamma_2 is omitted."""
    is_word = text.is_word[None]
    logits = jnp.einsum("cid,pjd->pcij", text.words, regions)
    word_weights = nn.softmax(logits, axis=2, where=is_word[..., None])
    contexts = jnp.einsum("pcij,pjd->pcid", nn.softmax(gamma_1 * word_weights), regions)
    cosines = (normalize_l2(contexts) * normalize_l2(text.words)).sum(-1)
    return jax.nn.logsumexp(gamma_2 * cosines, axis=2, where=is_word)


def _compute_contrastive_loss(
    logits: SimilarityMatrix, is_same_caption: Bool[Array, "batch batch"]
) -> Array:
    """Equations 11 to 13. Examples with the same caption are not each other's negatives."""
    labels = jnp.arange(len(logits))
    logits = jnp.where(is_same_caption & (labels[:, None] != labels), -1e30, logits)
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    return cross_entropy(logits, labels).mean() + cross_entropy(logits.T, labels).mean()


def compute_damsm_losses(
    text: TextFeatures,
    image: ImageFeatures,
    token_ids: TokenIds,
    gammas: tuple[float, float, float],
) -> dict[str, Array]:
    similarities = {
        "word_loss": _compute_word_similarity(text, image.regions, *gammas[:2]),
        "sentence_loss": normalize_l2(image.pooled) @ normalize_l2(text.sentence).T,
    }
    is_same_caption = (token_ids[:, None] == token_ids[None]).all(-1)
    return {
        name: _compute_contrastive_loss(gammas[2] * similarity, is_same_caption)
        for name, similarity in similarities.items()
    }
