"""The GAN stages' settings, with the papers' COCO sizes as defaults. See docs/config.md."""

from typing import Any, ClassVar

from ufc_jax.contracts.declaration import StageDeclaration
from ufc_jax.settings import rules
from ufc_jax.settings.common import (
    EXTRA_LOSS_SETTINGS,
    INCEPTION,
    METRIC_SETTINGS,
    training_settings,
)
from ufc_jax.settings.rules import (
    Section,
    mark_mutable,
    multiple_of,
    non_negative,
    positive,
    unit_interval,
)
from ufc_jax.text.settings import TEXT_SETTINGS
from ufc_jax.victr.settings import SCENE_SECTIONS, declare_victr_settings


def _make_training_settings(steps: int, batch_size: int, **defaults: Any) -> dict[str, Any]:
    return {
        **training_settings(steps=steps, batch_size=batch_size, betas=(0.5, 0.999), **defaults),
        **EXTRA_LOSS_SETTINGS,
        "batch_size": rules.at_least(2, batch_size),  # each example needs a negative
    }


DAMSM: Section = _make_training_settings(
    200_000, 48, learning_rate=2e-3, clip_norm=0.25, decay_share=0.9
) | {
    "pretrained": rules.private_path(),
    "network": {
        "embedding": positive(300),
        "width": multiple_of(4, 256),
        "dropout": unit_interval(0.5),
        "image_encoder": rules.one_of("inception", "small"),
    },
    "inception": mark_mutable(rules.private_path(INCEPTION)),
    "cache_features": mark_mutable(False),
    "gammas": rules.tuple_of((4.0, 5.0, 10.0), positive(1), count=3),
}


def make_gan_settings(
    *,
    steps: int,
    batch_size: int,
    width: rules.Setting,
    block_count: int = 3,
    condition_width: int = 100,
    discriminator_width: int = 96,
    text_width: int = 0,
    spectral_norm: bool = False,
    kl_weight: float = 1.0,
    damsm_weight: float = 50.0,
) -> Section:
    """Returns the `settings` of a `GanStage`. Each argument is the default of one setting.

    Args:
        steps: The number of training steps.
        batch_size: The global batch size.
        width: The `network.width` setting, with the generator's own constraint on it.
        block_count: The number of residual blocks in each refinement stage.
        condition_width: The dimension of the sampled condition vector.
        discriminator_width: The channel count of each discriminator's first layer.
        text_width: The dimension of the discriminators' sentence projection, or 0 for none.
        spectral_norm: Whether the discriminators use spectral norm instead of batch norm.
        kl_weight: The weight of the conditioning augmentation's KL divergence.
        damsm_weight: The weight of the DAMSM loss.
    """
    network = {
        "width": width,
        "blocks": positive(block_count),
        "doublings": positive(4),
        "noise": positive(100),
        "condition": positive(condition_width),
    }
    return _make_training_settings(steps, batch_size, learning_rate=2e-4, clip_norm=100.0) | {
        **declare_victr_settings(default_node_count=0),
        "network": rules.shaping(network),
        "discriminator": {
            "width": positive(discriminator_width),
            "text_width": non_negative(text_width),
            "spectral_norm": spectral_norm,
        },
        **METRIC_SETTINGS,
        "average_share": unit_interval(0.002),
        "divergence_weight": non_negative(kl_weight),
        "damsm_weight": non_negative(damsm_weight),
        "consistency_weight": non_negative(0.0),
    }


# About 150 epochs each, and 600 for StackGAN's stage I, as VICTR trains them.
STACKGAN = make_gan_settings(
    steps=310_000,
    batch_size=40,
    width=multiple_of(4, 192),
    block_count=2,
    condition_width=128,
    text_width=128,
    kl_weight=2.0,
    damsm_weight=0.0,
)
STACKGAN_FIRST: Section = rules.inherit_settings("stackgan", STACKGAN) | {
    "steps": mark_mutable(positive(390_000))
}
ATTNGAN = make_gan_settings(steps=780_000, batch_size=16, width=positive(48))
DMGAN = make_gan_settings(
    steps=520_000, batch_size=24, width=positive(64), discriminator_width=32, spectral_norm=True
)


class DamsmDeclaration(StageDeclaration):
    name, settings, is_matcher = "damsm", DAMSM, True
    shared_settings: ClassVar[Section] = {"text": TEXT_SETTINGS}


class StackGanFirstDeclaration(StageDeclaration):
    name, settings, shared_settings = "stackgan_first", STACKGAN_FIRST, SCENE_SECTIONS


class StackGanDeclaration(StageDeclaration):
    name, settings, shared_settings = "stackgan", STACKGAN, SCENE_SECTIONS


class AttnGanDeclaration(StageDeclaration):
    name, settings, shared_settings = "attngan", ATTNGAN, SCENE_SECTIONS


class DmGanDeclaration(StageDeclaration):
    name, settings, shared_settings = "dmgan", DMGAN, SCENE_SECTIONS
