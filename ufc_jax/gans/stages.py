"""The stages that validate, train and load DAMSM and the GANs."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import ClassVar

import jax
from jaxtyping import PyTree
from ml_collections import ConfigDict

from ufc_jax.contracts.stage import StageSpec, describe_differences
from ufc_jax.errors import UserError
from ufc_jax.gans import settings
from ufc_jax.gans.attngan import AttnGanGenerator
from ufc_jax.gans.damsm import SMALL_ENCODER_LAYER_COUNT, Damsm
from ufc_jax.gans.damsm_training import DamsmTrainer
from ufc_jax.gans.dmgan import DmGanGenerator
from ufc_jax.gans.gan import FrozenWeights, Gan, GanGenerator, UpstreamModels
from ufc_jax.gans.inception_cache import cache_inception_features
from ufc_jax.gans.layers import GeneratorConfig
from ufc_jax.gans.matcher import DamsmMatcher
from ufc_jax.gans.model import GanModel
from ufc_jax.gans.stackgan import StageOneGenerator, StageTwoGenerator
from ufc_jax.gans.training import GanTrainer
from ufc_jax.nets.inception import InceptionWeights, load_inception
from ufc_jax.settings.common import get_resize_options
from ufc_jax.settings.rules import flatten_config, select_dataclass_fields
from ufc_jax.storage.files import Record, compute_weights_fingerprint
from ufc_jax.storage.opening import open_run
from ufc_jax.storage.runs import Run
from ufc_jax.text.reader import AnyTokenizer
from ufc_jax.text.stage import SPLITS, TextStage
from ufc_jax.training.loop import Stage
from ufc_jax.training.losses import compute_extra_losses
from ufc_jax.training.programs import Program
from ufc_jax.victr.embedding import EmbeddingTables
from ufc_jax.victr.generator_stage import SceneStage, get_node_count


def _check_image_size(stage: StageSpec, stride: int) -> Iterator[str]:
    width, height = stage.config.data.width, stage.config.data.height
    if width % stride or height % stride:
        yield (
            f"data.width and data.height must be multiples of {stride} for this network,"
            f" not {width} and {height}."
        )


class DamsmStage(settings.DamsmDeclaration, TextStage):
    """Trains the text and image encoders that the GANs and R-precision use."""

    title = "DAMSM"
    usage = 'report = ufc_jax.evaluate("A_GENERATOR", damsm=PATH)'

    @cached_property
    def architecture(self) -> Record:
        """The `network` settings and the image `size`. A pretrained DAMSM keeps its stored ones."""
        run = self.origin if self.is_new else self.job.run
        if run and self.s.pretrained:
            return {key: run.get_record(self.name)[key] for key in ("network", "size")}
        return {
            "network": self.s.network.to_dict(),
            "size": get_resize_options(self.config.data)[0],
        }

    @cached_property
    def inception(self) -> InceptionWeights:
        uses_inception = self.architecture["network"]["image_encoder"] == "inception"
        return load_inception(self.s.inception) if uses_inception else {}

    def check(self) -> Iterator[str]:
        if self.origin and self.steps:
            stored = self.origin.get_record(self.name)["network"]
            current = {key: value for key, value in self.s.network.items() if key != "dropout"}
            yield from describe_differences(self.origin_path, stored, current, "damsm.network.")
        yield from self.check_encoder()
        if self.steps and self.s.network.image_encoder == "small":
            yield from _check_image_size(self, 2**SMALL_ENCODER_LAYER_COUNT)

    def fetch_pretrained(self) -> None:
        super().fetch_pretrained()
        if self.steps:
            _ = self.inception

    def make_trainer(self, config: ConfigDict) -> DamsmTrainer:
        return DamsmTrainer(
            config[self.name],
            Damsm.from_record(
                self.architecture, self.max_vocab_size, self.text_width, config.precision
            ),
            config.text.length,
            partial(compute_extra_losses, config, self.name),
        )

    def program(self, config: ConfigDict) -> Program:
        return self.make_trainer(config).make_program(
            {} if self.s.cache_features else self.inception
        )

    def record(self) -> Record:
        if not len(self.tokenizer):
            raise UserError("The data has no captions, and the GANs need them.")
        if self.origin and self.s.pretrained:
            return {"sources": self.origin.get_record(self.name)["sources"], **self.architecture}
        inception = compute_weights_fingerprint(self.inception) if self.inception else ""
        return {"sources": self.reader.fingerprints | {"inception": inception}, **self.architecture}

    def load_initial_params(self) -> PyTree:
        def extend_param(path: jax.tree_util.KeyPath, param: PyTree) -> PyTree:
            return self.extend_embeddings(param) if path[-1].key == "embedding" else param

        return jax.tree.map_with_path(extend_param, super().load_initial_params())

    def build(self) -> Stage:
        datasets, inception = self.examples(), self.inception
        if inception and self.s.cache_features:
            cache_key = self.job.make_cache_key(compute_weights_fingerprint(inception))
            datasets = [
                cache_inception_features(
                    self.job.workdir / "features" / cache_key / split, dataset, inception
                )
                for split, dataset in zip(SPLITS, datasets, strict=True)
            ]
            inception = {}
        return self.make_trainer(self.config).make_stage(inception, self.config.seed, *datasets)

    @classmethod
    def load(cls, run: Run) -> DamsmMatcher:
        record, reader = run.get_record(cls.name), cls.load_reader(run)
        return DamsmMatcher(
            Damsm.from_record(
                record, len(reader.tokenizer), reader.feature_width, run.config.precision
            ),
            run.params(cls.name),
            reader,
            run.config.damsm.inception,
            record["sources"]["inception"],
        )


class GanStage(SceneStage):
    """Trains a generator against its discriminators, conditioned on a frozen DAMSM.

    Besides `name` and `title`, a subclass sets `generator` and `settings`.

    Attributes:
        generator: The generator's module class.
        settings: The result of `ufc_jax.gans.settings.make_gan_settings`.
        stage_one: The stage whose images this one refines, if any.
    """

    model: ClassVar[type[GanModel]] = GanModel
    generator: ClassVar[type[GanGenerator]]
    stage_one: ClassVar[type[GanStage] | None] = None

    @classmethod
    def needs(cls, config: ConfigDict) -> list[type[StageSpec]]:
        return [*super().needs(config), DamsmStage, *([cls.stage_one] if cls.stage_one else [])]

    @classmethod
    def get_reuse_keys(cls) -> list[str]:
        return ["damsm.pretrained", *super().get_reuse_keys()]

    @classmethod
    def load_tokenizer(cls, run: Run) -> AnyTokenizer:
        return DamsmStage.load_tokenizer(run)

    @cached_property
    def tokenizer(self) -> AnyTokenizer:
        return self.load_tokenizer(self.job.run)

    def check_encoder(self) -> Iterator[str]:
        return iter(())  # the text encoder belongs to `DamsmStage`, which validates it

    @classmethod
    def _load_upstream(cls, run: Run) -> UpstreamModels:
        return UpstreamModels(
            DamsmStage.load(run), cls.stage_one and run.params(cls.stage_one.name)
        )

    @cached_property
    def upstream(self) -> UpstreamModels:
        """The trained DAMSM, and any StackGAN stage I."""
        return self._load_upstream(self.job.run)

    @classmethod
    def _make_gan(cls, config: ConfigDict, damsm: Damsm) -> Gan:
        stage_config = config[cls.name]
        generator_config = GeneratorConfig(
            size=(config.data.width, config.data.height),
            roles=stage_config.victr_roles,
            dtype=config.precision,
            **select_dataclass_fields(GeneratorConfig, stage_config.network),
        )
        return Gan(cls.generator(generator_config), damsm, get_node_count(stage_config))

    def make_trainer(self, config: ConfigDict, damsm: Damsm) -> GanTrainer:
        """Returns the trainer for this stage's section of `config`, with text encoder `damsm`."""
        return GanTrainer(
            config[self.name],
            self._make_gan(config, damsm),
            config.text.length,
            config.damsm.gammas,
            partial(compute_extra_losses, config, self.name),
        )

    def check(self) -> Iterator[str]:
        yield from _check_image_size(self, 4 << self.s.network.doublings)
        if value := self.config.data.guide:
            yield f"{self.title} takes only text, but data.guide={value}. Leave data.guide empty."
        if self.stage_one:
            declared, values = self.get_declared_settings().items(), flatten_config(self.s)
            keys = [key.partition(".")[2] for key, setting in declared if setting.affects_shapes]
            expected = flatten_config(self.config[self.stage_one.name])
            yield from describe_differences("Stage I", expected, {key: values[key] for key in keys})
        yield from super().check()
        if self.origin and (path := self.config.damsm.pretrained):
            matcher = DamsmStage.load(open_run(path))
            self.origin.check_sources(self.name, {"damsm": matcher.fingerprint})
        elif self.origin:
            yield self.describe_missing_origin("encoders", "damsm.pretrained")

    def make_abstract_trainer(self, config: ConfigDict) -> tuple[GanTrainer, FrozenWeights]:
        """Returns the trainer for `config` and its frozen weights' shapes, without any data."""
        damsm_trainer, key = self.job.stage(DamsmStage).make_trainer(config), jax.random.key(0)
        stage_one = self.job.stage(self.stage_one).program(config) if self.stage_one else None
        frozen = FrozenWeights(
            jax.eval_shape(damsm_trainer.init_params, key),
            EmbeddingTables.zeros() if self.s.victr else None,
            stage_one and jax.eval_shape(stage_one.init, key).params,
        )
        return self.make_trainer(config, damsm_trainer.network), frozen

    def program(self, config: ConfigDict) -> Program:
        trainer, frozen = self.make_abstract_trainer(config)
        inception = self.job.stage(DamsmStage).inception if self.s.damsm_weight else {}
        return trainer.make_program(frozen, inception)

    def record(self) -> Record:
        return {"sources": self.upstream.fingerprints | self.reader.fingerprints}

    def build(self) -> Stage:
        trainer = self.make_trainer(self.config, self.upstream.damsm.network)
        frozen = self.upstream.get_frozen_weights(self.reader.victr, trainer.gan.node_count)
        inception = self.upstream.damsm.inception if self.s.damsm_weight else {}
        return trainer.make_stage(frozen, inception, self.config.seed, *self.examples())

    @classmethod
    def load(cls, run: Run) -> GanModel:
        upstream = cls._load_upstream(run)
        return cls.model(run, cls, cls._make_gan(run.config, upstream.damsm.network), upstream)


class StackGanFirstStage(settings.StackGanFirstDeclaration, GanStage):
    title, generator = "StackGAN's stage I", StageOneGenerator


class StackGanStage(settings.StackGanDeclaration, GanStage):
    title, generator, stage_one = "StackGAN", StageTwoGenerator, StackGanFirstStage


class AttnGanStage(settings.AttnGanDeclaration, GanStage):
    title, generator = "AttnGAN", AttnGanGenerator


class DmGanStage(settings.DmGanDeclaration, GanStage):
    title, generator = "DM-GAN", DmGanGenerator
