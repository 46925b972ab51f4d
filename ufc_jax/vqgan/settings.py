"""The VQGAN stage's settings. See docs/config.md."""

from typing import TYPE_CHECKING, ClassVar

from ufc_jax.contracts.declaration import StageDeclaration
from ufc_jax.settings import rules
from ufc_jax.settings.common import (
    EXTRA_LOSS_SETTINGS,
    MEMORY_SETTINGS,
    METRIC_SETTINGS,
    VGG,
    training_settings,
)
from ufc_jax.settings.registry import Registry
from ufc_jax.settings.rules import multiple_of, non_negative, positive

if TYPE_CHECKING:
    from ufc_jax.vqgan.quantiser import Quantiser

RESNET_SOURCE = "hf://timm/resnet18.a1_in1k"
PIXEL_RANGES = ("-1,1", "0,1")
QUANTISERS: Registry[type[Quantiser]] = Registry(
    "quantiser",
    {
        "vq": "ufc_jax.vqgan.quantiser:VectorQuantizer",
        "fsq": "ufc_jax.vqgan.fsq:FiniteScalarQuantizer",
    },
)


class VqganDeclaration(StageDeclaration):
    name = "vqgan"
    settings: ClassVar[rules.Section] = {
        **training_settings(
            steps=200_000, batch_size=64, learning_rate=1e-4, warmup_steps=1_000, betas=(0.5, 0.9)
        ),
        **MEMORY_SETTINGS,
        **METRIC_SETTINGS,
        **EXTRA_LOSS_SETTINGS,
        "pretrained": rules.private_path(),
        "pixel_range": rules.one_of("", *PIXEL_RANGES),
        "network": {
            "encoder": rules.one_of("patches", "convolutions"),
            "decoder": rules.one_of("convolutions", "transformer"),
            "layers": positive(3),
            "patch": positive(1),
            "widths": rules.tuple_of((128, 128, 256, 256, 512), multiple_of(32, 32)),
            "blocks": positive(2),
            "attention_levels": (4,),
            "middle_attention": True,
            "latent_width": positive(256),
            "quantiser": rules.registry_key(QUANTISERS, "vq"),
            "codes": positive(1024),
            "code_width": positive(256),
            "unit_codes": False,
        },
        "discriminator": {"width": multiple_of(16, 64), "layers": positive(3)},
        "commitment_weight": non_negative(0.25),
        "l2_weight": non_negative(0.0),
        "perceptual": rules.one_of("resnet", "lpips"),
        "perceptual_weight": non_negative(1.0),
        "perceptual_start": rules.start_fraction(0.0),
        "adversarial_weight": non_negative(0.8),
        "adversarial_start": rules.start_fraction(0.25),
        "vgg": rules.mark_mutable(rules.private_path(VGG)),
        "resnet": rules.mark_mutable(rules.private_path(RESNET_SOURCE)),
    }
