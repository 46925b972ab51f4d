"""The training stages of UFC-BERT and its autoregressive baseline."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import flax.linen as nn
import jax
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ufc_jax.contracts.stage import StageSpec
from ufc_jax.storage.files import Record
from ufc_jax.storage.runs import Run
from ufc_jax.text.dataset import ImageTextDataset
from ufc_jax.text.stage import resize_embeddings
from ufc_jax.training.loop import Stage
from ufc_jax.training.programs import Program
from ufc_jax.ufc_bert import autoregressive, training
from ufc_jax.ufc_bert.controls.builtin import list_enabled_controls
from ufc_jax.ufc_bert.eval import TransformerEvalData
from ufc_jax.ufc_bert.host_inputs import make_batch_function
from ufc_jax.ufc_bert.model import AutoregressiveModel, StageTwoModel, UfcBertModel
from ufc_jax.ufc_bert.network import make_frozen_collection
from ufc_jax.ufc_bert.sequence import SequenceSpec, make_sequence_spec
from ufc_jax.ufc_bert.settings import AutoregressiveDeclaration, UfcBertDeclaration
from ufc_jax.victr.generator_stage import SceneStage, get_node_count
from ufc_jax.vqgan.stage import VqganStage


class StageTwoSpec(SceneStage):
    model: ClassVar[type[StageTwoModel]]

    @classmethod
    def get_required_columns(cls, config: ConfigDict) -> tuple[str, ...]:
        controls = list_enabled_controls(config, cls.name)
        return tuple(column for control in controls for column in control.required_columns)

    @classmethod
    def needs(cls, config: ConfigDict) -> list[type[StageSpec]]:
        return [*super().needs(config), VqganStage]

    @classmethod
    def get_reuse_keys(cls) -> list[str]:
        return ["vqgan.pretrained", *super().get_reuse_keys()]

    @cached_property
    def vqgan_stage(self) -> VqganStage:
        return self.job.stage(VqganStage)

    def make_sequence_spec(self, vocab_size: int) -> SequenceSpec:
        text_sizes = vocab_size, self.text_width, get_node_count(self.s)
        return make_sequence_spec(self.config, self.vqgan_stage.network_config, *text_sizes)

    def check(self) -> Iterator[str]:
        width, heads = self.s.network.width, self.s.network.heads
        if width % heads:
            yield f"{self.name}.network.width={width} must be a multiple of network.heads={heads}."
        yield from super().check()
        if self.origin and not self.vqgan_stage.origin_path:
            problem = self.describe_missing_origin("codes", "vqgan.pretrained")
            yield f"{problem} Or set vqgan.init_from, to fine-tune the VQGAN too."
        elif self.origin and (vqgan := self.vqgan_stage.origin_vqgan):
            self.origin.check_sources(self.name, {"vqgan": vqgan.fingerprint})

    def record(self) -> Record:
        sources = {"vqgan": self.vqgan_stage.trained.fingerprint} | self.reader.fingerprints
        record = {"sources": sources}
        for control in list_enabled_controls(self.config, self.name):
            record |= control.make_record(self.job.corpus.dataset)
        return record

    def load_initial_params(self) -> PyTree:
        if not self.origin:
            return None
        origin_fingerprint = self.job.run.get_record("vqgan")["sources"]["origin"]
        self.origin.check_sources(self.name, {"vqgan": origin_fingerprint})
        params = super().load_initial_params()
        tables, layout = params["embeddings"], self.make_sequence_spec(len(self.tokenizer))
        resized = {"tokens": resize_embeddings(tables["tokens"], layout.first_node_token)}
        resized["text_positions"] = resize_embeddings(tables["text_positions"], layout.text_length)
        params = self._replace_control_params(params, layout, self.origin.config)
        return params | {"embeddings": tables | resized}

    def _replace_control_params(
        self, params: PyTree, layout: SequenceSpec, stored: ConfigDict
    ) -> PyTree:
        """Drops the controls that only the `stored` config has, and initializes the new ones."""
        network = self.model.make_network(self.config, layout)
        stored_controls = {*list_enabled_controls(stored, self.name)}
        removed = [x.make_module(network) for x in stored_controls - {*network.control_types}]
        params = {key: x for key, x in params.items() if key not in (m.name for m in removed if m)}
        for control in {*network.control_types} - stored_controls:
            module, blank = control.make_module(network), control.make_blank_input(layout)
            if module is None or blank is None:
                continue
            initialize = jax.jit(nn.init(control.embed, module))
            variables = initialize(jax.random.key(self.config.seed), blank[None])
            params[module.name] = jax.device_get(variables["params"])
        return params

    def load_training_data(
        self,
    ) -> tuple[SequenceSpec, TransformerEvalData, training.TokenBatchFunction]:
        vqgan, batch_size = self.vqgan_stage.trained, self.s.batch_size
        train, held_out = self.open_token_caches(
            self.vqgan_stage.encode_images, self.vqgan_stage.codes_cache_key
        )
        batches = train.make_batch_function(self.config.seed, batch_size)
        layout = self.make_sequence_spec(len(self.tokenizer))
        controls = list_enabled_controls(self.config, self.name)
        if host_controls := [x for x in controls if x.make_blank_input(layout) is not None]:
            examples = ImageTextDataset(self.config.data, self.job.get_split("train"), train)
            batches = make_batch_function(host_controls, examples, self.config, batch_size)
        frozen = make_frozen_collection(layout, vqgan, self.reader.victr)
        return layout, TransformerEvalData(vqgan, frozen, train, held_out), batches


class UfcBertStage(UfcBertDeclaration, StageTwoSpec):
    title, model = "UFC-BERT", UfcBertModel

    def program(self, config: ConfigDict) -> Program:
        return training.make_program(
            config, self.caption_lengths, self.make_sequence_spec(self.max_vocab_size)
        )

    def build(self) -> Stage:
        return training.make_stage(self.config, self.caption_lengths, *self.load_training_data())

    @classmethod
    def load(cls, run: Run) -> UfcBertModel:
        return UfcBertModel(run, cls, AutoregressiveStage)


class AutoregressiveStage(AutoregressiveDeclaration, StageTwoSpec):
    title, model = "The autoregressive model", AutoregressiveModel

    @classmethod
    def is_enabled(cls, config: ConfigDict) -> bool:
        return config.generator == UfcBertStage.name and config[cls.name].enabled

    def program(self, config: ConfigDict) -> Program:
        return autoregressive.make_program(
            config, self.caption_lengths, self.make_sequence_spec(self.max_vocab_size)
        )

    def build(self) -> Stage:
        return autoregressive.make_stage(
            self.config, self.caption_lengths, *self.load_training_data()
        )
