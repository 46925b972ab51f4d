"""The network of Figure 2: embeddings, a bidirectional transformer, and three heads."""

import itertools
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.nets.dropout import Seeds
from ufc_jax.nets.layers import Dense, cast_kernels
from ufc_jax.nets.packing import Packing
from ufc_jax.nets.transformer import Transformer, TransformerConfig
from ufc_jax.settings.rules import select_dataclass_fields
from ufc_jax.ufc_bert.code_vectors import CodeVectors
from ufc_jax.ufc_bert.controls.builtin import PAPER_CONTROLS, ControlTypes, list_enabled_controls
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.sequence import (
    FIRST_CODE,
    MASK,
    TEXT,
    TEXT_FEATURES,
    ControlSequence,
    Features,
    SequenceSpec,
    get_optional_inputs,
    make_features,
    pack_segments,
)
from ufc_jax.ufc_bert.settings import MAX_REFERENCES, NETWORKS
from ufc_jax.victr.embedding import SCENE_LENGTH, EmbeddingTables, Victr
from ufc_jax.victr.nodes import get_generator_tables
from ufc_jax.vqgan.codec import Vqgan


class Prediction(NamedTuple):
    """The outputs of the three heads, before their softmax or sigmoid."""

    logits: Float[Array, "batch n codes"]
    relevance: Float[Array, " batch"]
    fidelity: Float[Array, " batch"]


class EncoderOutput(NamedTuple):
    """A `Prediction` with the target's features in place of its logits."""

    features: Float[Array, "batch n width"]
    relevance: Float[Array, " batch"]
    fidelity: Float[Array, " batch"]


class SequenceEmbeddings(nn.Module):
    """Token embeddings, plus separate position embeddings for text, references and target."""

    layout: SequenceSpec
    width: int

    def setup(self) -> None:
        def make_table(name: str, *shape: int) -> Array:
            return jnp.asarray(self.param(name, nn.initializers.normal(0.02), (*shape, self.width)))

        layout = self.layout
        self.token_table = make_table("tokens", layout.first_node_token)
        self.text_table = make_table("text_positions", layout.text_length)
        self.target_table = make_table("target_positions", layout.target_length)
        # [SEP] has no grid position, so it cannot indicate which reference a token belongs to.
        order = make_table("reference_order", MAX_REFERENCES, 1, 1)
        self.reference_table = make_table("reference_positions", *layout.reference_grid) + order

    def embed_controls(self, controls: ControlSequence) -> Float[Array, "batch length width"]:
        references = self.reference_table.reshape(-1, self.width)
        positions = jnp.concatenate([jnp.zeros((1, self.width)), self.text_table, references])
        return self.token_table[controls.tokens] + positions[controls.positions]

    def embed_target(
        self, codes: Int[Array, "batch n"], indices: Array | slice
    ) -> Float[Array, "batch n width"]:
        tokens = jnp.where(codes < 0, MASK, FIRST_CODE + codes)
        return self.token_table[tokens] + self.target_table[indices]


class StageTwoNetwork(nn.Module):
    """The base class of UFC-BERT and its autoregressive baseline.

    Besides "params", it reads the collection "frozen", which holds arrays of earlier stages.
    """

    section: ClassVar[str]  # of the config
    causal: ClassVar[bool] = False
    layout: SequenceSpec
    transformer_config: TransformerConfig
    dtype: str
    code_vectors: bool = False
    victr: bool = False
    victr_roles: bool = True
    remat: bool = False
    control_types: ControlTypes = PAPER_CONTROLS
    packing: Packing | None = None  # None computes on padded rows

    @classmethod
    def from_config(cls, config: ConfigDict, layout: SequenceSpec) -> Self:
        """Builds the network. A subclass's own fields come from the stage's `network` section."""
        stage_config = config[cls.section]
        return cls(
            layout,
            TransformerConfig(**select_dataclass_fields(TransformerConfig, stage_config.network)),
            config.precision,
            code_vectors=stage_config.code_vectors,
            victr=stage_config.victr,
            victr_roles=stage_config.victr_roles,
            remat=bool(stage_config.remat),
            control_types=list_enabled_controls(config, cls.section),
            **select_dataclass_fields(cls, stage_config.network),
        )

    @nn.nowrap
    def backbone(self) -> nn.Module:
        """Returns the module that is called with (x [batch, n, width], row lengths, seeds)."""
        return Transformer(
            self.transformer_config, self.dtype, self.remat, self.causal, self.packing
        )

    def setup(self) -> None:
        layout, width = self.layout, self.transformer_config.width
        self.embeddings = SequenceEmbeddings(layout, width)
        self.vqgan = CodeVectors(layout, width, self.dtype)
        self.control_modules: dict = {x.name: x.make_module(self) for x in self.control_types}
        self.words = Dense(width, self.dtype, 0.1)
        self.transformer: Any = self.backbone()
        self.codes = Dense(layout.codebook_size, self.dtype, 0.1)

    def embed_controls(self, controls: ControlSequence) -> Float[Array, "batch length width"]:
        x = self.embeddings.embed_controls(controls)
        if TEXT_FEATURES in controls.features:
            # These get no position embedding, because word order differs between languages.
            words = self.words(nn.standardize(jnp.float32(controls.features[TEXT_FEATURES])))
            indices = (controls.tokens - self.layout.first_text_token)[..., None]
            words = jnp.take_along_axis(words, jnp.maximum(indices, 0), 1, mode="clip")
            x = jnp.where(indices >= 0, words, x)
        for control in self.control_types:
            x = control.embed_tokens(self.control_modules[control.name], x, controls)
        return x + self.vqgan.embed_controls(controls.tokens) if self.code_vectors else x

    def embed_target(
        self,
        controls: ControlSequence,
        codes: Array,
        windows: Array,
        indices: Array | slice = slice(None),
    ) -> Float[Array, "batch n width"]:
        """Embeds `codes` [batch, n] and their neighbor `windows` [batch, n, k] at `indices`."""
        x = self.embeddings.embed_target(codes[:, indices], indices)
        embed = {control.name: control.embed for control in self.control_types}
        for name, (value, is_present) in get_optional_inputs(controls.features).items():
            features = embed[name](self.control_modules[name], value)
            features = jnp.where(is_present[:, None, None], features, 0)
            x += jnp.broadcast_to(features, (*codes.shape, x.shape[-1]))[:, indices]
        return x + self.vqgan.embed_windows(windows[:, indices]) if self.code_vectors else x

    def project_to_logits(self, x: Float[Array, "batch n width"]) -> Float[Array, "batch n codes"]:
        return self.codes(x) + self.vqgan.compute_logits(x) if self.code_vectors else self.codes(x)

    @nn.nowrap
    def pack_example(self, example: Features) -> ControlSequence:
        segments = (x.make_segments(example, self.layout) for x in self.control_types)
        return pack_segments(self.layout, example, [*itertools.chain(*segments)])

    @nn.nowrap
    def pack_controls(self, inputs: SamplerInputs) -> ControlSequence:
        text = self.layout.get_text_tokens(inputs.features[TEXT])
        return jax.vmap(self.pack_example)(inputs.features | {TEXT: text})

    @nn.nowrap
    def pack_negative_controls(self, inputs: SamplerInputs) -> ControlSequence:
        """Returns the controls of guidance's second pass: the negative prompt, or none."""
        unconditional = inputs._replace(features={TEXT: inputs.features[TEXT][:, :0]})
        return self.pack_controls(inputs.negative or unconditional)

    @nn.nowrap
    def with_capacity(self, token_count: int) -> Self:
        """Returns a clone that packs the rows of a batch into `token_count` tokens."""
        return self.clone(packing=Packing(token_count, self.layout.target_length))

    @nn.nowrap
    def make_variables(self, params: PyTree, frozen: PyTree) -> PyTree:
        return {"params": cast_kernels(params, self.dtype), "frozen": frozen}

    @nn.nowrap
    def init_params(self, key: PRNGKeyArray) -> PyTree:
        tokens = jnp.zeros((1, 2), int)
        batch = jax.tree.map(jnp.zeros_like, self.make_blank_batch(1))
        controls = ControlSequence(tokens, tokens, make_features(batch))
        return self.init(key, controls, batch.codes)["params"]

    @nn.nowrap
    def make_blank_batch(self, count: int) -> TokenBatch:
        layout, scene_length = self.layout, SCENE_LENGTH if self.victr else 0
        sizes = layout.target_length, layout.text_length, scene_length, layout.text_width
        conditions = {
            control.name: np.broadcast_to(blank, (count, *blank.shape))
            for control in self.control_types
            if (blank := control.make_blank_input(layout)) is not None
        }
        return TokenBatch.make_absent(count, *sizes)._replace(conditions=conditions or None)

    @nn.nowrap
    def make_blank_frozen(self) -> PyTree:
        """Returns zeros with the shapes of "frozen", except for the size of VICTR's vocabulary."""
        vectors = np.zeros((self.layout.codebook_size, self.layout.code_width), np.float32)
        return _make_collection(vectors, EmbeddingTables.zeros() if self.victr else None)


def _make_collection(code_vectors: np.ndarray, tables: EmbeddingTables | None) -> PyTree:
    return {"vqgan": {"vectors": code_vectors}} | ({"scenes": {"tables": tables}} if tables else {})


def make_frozen_collection(layout: SequenceSpec, vqgan: Vqgan, victr: Victr | None) -> PyTree:
    return _make_collection(vqgan.code_vectors, get_generator_tables(victr, layout.max_nodes))


class UfcBert(StageTwoNetwork):
    """The bidirectional transformer, with heads for codes, relevance and fidelity.

    A subclass may override `backbone` or any other method, and add fields.

    Attributes:
        layout: The sizes of the input sequence.
        transformer_config: The size and dropout rate of the transformer.
        dtype: The compute dtype.
        code_vectors: Whether embeddings and logits use the VQGAN's codebook vectors.
        victr: Whether batches include scene graphs.
        victr_roles: Whether VICTR's fusion reads each object's roles.
        remat: Whether the backward pass recomputes activations.
        control_types: The classes of the enabled controls.
        packing: The capacity to pack rows into. None computes on padded rows.
    """

    section = "ufc_bert"

    def setup(self) -> None:
        super().setup()
        self.relevance, self.fidelity = (Dense(1, self.dtype, 0.1) for _ in range(2))

    def __call__(
        self, controls: ControlSequence, target: Int[Array, "batch n"], seeds: Seeds | None = None
    ) -> Prediction:
        """Predicts the codes that are ABSENT in `target`. `seeds` enables dropout."""
        features, relevance, fidelity = self._encode_sequence(controls, target, seeds)
        return Prediction(self.project_to_logits(features), relevance, fidelity)

    def _encode_sequence(
        self, controls: ControlSequence, target: Array, seeds: Seeds | None
    ) -> EncoderOutput:
        # Attention ignores order, so the target goes first: kernels need the padding at the end.
        parts = (
            self.embed_target(controls, target, self.layout.extract_windows(target)),
            self.embed_controls(controls),
        )
        n = target.shape[1]
        x = self.transformer(jnp.concatenate(parts, axis=1), n + controls.lengths, seeds)
        return EncoderOutput(
            x[:, :n], self.relevance(x[:, n])[:, 0], self.fidelity(x[:, n + 1])[:, 0]
        )

    @property
    def has_custom_head(self) -> bool:
        """Whether a subclass changes the logits, which `encode` then returns as the features."""
        names = "__call__", "project_to_logits"
        return any(getattr(type(self), name) is not getattr(UfcBert, name) for name in names)

    @nn.nowrap
    def encode(
        self,
        variables: PyTree,
        controls: ControlSequence,
        target: Array,
        seeds: Seeds | None = None,
    ) -> EncoderOutput:
        # The logits are left to `compute_logits`, so that callers compute only those they read.
        method = "__call__" if self.has_custom_head else "_encode_sequence"
        return EncoderOutput(*self.apply(variables, controls, target, seeds, method=method))

    @nn.nowrap
    def compute_logits(self, variables: PyTree, features: Array) -> Float[Array, "batch k codes"]:
        if self.has_custom_head:
            return features
        return jnp.asarray(self.apply(variables, features, method="project_to_logits"))


def make_network(config: ConfigDict, layout: SequenceSpec) -> UfcBert:
    return NETWORKS[config.ufc_bert.architecture].from_config(config, layout)
