"""The settings of VICTR's stage, and of the generators that read scene graphs."""

from typing import ClassVar

from ufc_jax.contracts.declaration import StageDeclaration
from ufc_jax.settings.common import make_loop_settings
from ufc_jax.settings.rules import (
    Section,
    Setting,
    mark_mutable,
    positive,
    private_path,
    shaping,
    unit_interval,
)
from ufc_jax.text.settings import TEXT_SETTINGS

MAX_OBJECTS = 16  # per encoded scene
SCENE_SECTIONS: Section = {"text": TEXT_SETTINGS | {"richest_caption": False}}


def declare_victr_settings(default_node_count: int) -> Section:
    """Returns the VICTR settings for a generator's config section."""
    rule = f"from 0 to {MAX_OBJECTS}", lambda x: 0 <= x <= MAX_OBJECTS
    count = Setting(default_node_count, *rule, enabled_by="victr")
    return shaping({"victr": False, "victr_nodes": count, "victr_roles": True})


class VictrDeclaration(StageDeclaration):
    name, alias = "victr", "none"
    settings: ClassVar[Section] = make_loop_settings(
        200, 0.02, log_every=50, review_every=200, checkpoint_every=100
    ) | {
        "annotations": mark_mutable(private_path()),
        "pretrained": private_path(),
        "min_caption_count": positive(2),
        "dropout": unit_interval(0.5),
        "held_out": unit_interval(0.0),
    }
