"""The part of a stage that configs and flags need, importable without JAX."""

from typing import ClassVar

from ml_collections import ConfigDict

from ufc_jax.settings.rules import Section, Setting, flatten_config, replace_attributes


class StageDeclaration:
    """The base class of `StageSpec`. A built-in stage subclasses it in its package's settings.py.

    Attributes:
        name: The stage's directory, its section of the config, and its value of `generator`.
        title: The model's display name.
        alias: Another value of `generator` that selects this stage.
        settings: The declarations of its section of the config.
        shared_settings: The declarations of other sections that it reads.
        is_matcher: Whether `load` returns an `ImageTextMatcher`, which `evaluate` has a flag for.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    alias: ClassVar[str] = ""
    settings: ClassVar[Section]
    shared_settings: ClassVar[Section] = {}
    is_matcher: ClassVar[bool] = False

    @classmethod
    def get_declared_settings(cls) -> dict[str, Setting]:
        return flatten_config(replace_attributes({cls.name: cls.settings, **cls.shared_settings}))

    @classmethod
    def get_title(cls, config: ConfigDict) -> str:
        return cls.title
