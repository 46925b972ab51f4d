"""The base class of the generator stages that can use VICTR."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from ml_collections import ConfigDict

from ufc_jax.contracts.stage import StageSpec
from ufc_jax.settings.rules import Section
from ufc_jax.storage.opening import open_run
from ufc_jax.storage.runs import Run
from ufc_jax.text.stage import TextStage
from ufc_jax.victr.embedding import Victr
from ufc_jax.victr.parser import parsing
from ufc_jax.victr.scene_reader import SceneReader
from ufc_jax.victr.settings import SCENE_SECTIONS
from ufc_jax.victr.stage import SCENE_CACHE_DIRNAME, VictrStage


def get_node_count(section: ConfigDict) -> int:
    """Returns the maximum number of object tokens, given a generator's config section."""
    return section.victr_nodes if section.victr else 0


class SceneStage(TextStage):
    """A generator stage whose section includes the settings of `declare_victr_settings`."""

    shared_settings: ClassVar[Section] = SCENE_SECTIONS

    @classmethod
    def needs(cls, config: ConfigDict) -> list[type[StageSpec]]:
        return [VictrStage] if config[cls.name].victr else []

    @classmethod
    def get_title(cls, config: ConfigDict) -> str:
        return f"{cls.title} with VICTR" if config[cls.name].victr else cls.title

    @classmethod
    def read_victr(cls, run: Run) -> Victr | None:
        return VictrStage.load(run) if run.config[cls.name].victr else None

    @classmethod
    def load_reader(cls, run: Run) -> SceneReader:
        return SceneReader(cls.load_tokenizer(run), run.config.text.length, cls.read_victr(run))

    @cached_property
    def reader(self) -> SceneReader:
        text_config, victr = self.config.text, self.read_victr(self.job.run)
        cache_directory = self.job.workdir / SCENE_CACHE_DIRNAME
        return SceneReader(
            self.tokenizer, text_config.length, victr, text_config.richest_caption, cache_directory
        )

    def check(self) -> Iterator[str]:
        yield from super().check()
        if self.config.text.richest_caption or self.s.victr:
            parsing.parse_scene("")  # raises early if spaCy's model is missing
        if self.origin and self.s.victr:
            if path := self.config.victr.pretrained:
                victr = VictrStage.load(open_run(path))
                self.origin.check_sources(self.name, {"victr": victr.fingerprint})
            else:
                yield self.describe_missing_origin("graphs", "victr.pretrained")
