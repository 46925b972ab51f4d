"""The settings of stage two and its baseline. docs/config.md describes each."""

from typing import Any, ClassVar

from ufc_jax.contracts.declaration import StageDeclaration
from ufc_jax.settings import rules
from ufc_jax.settings.common import (
    EXTRA_LOSS_SETTINGS,
    MEMORY_SETTINGS,
    METRIC_SETTINGS,
    training_settings,
)
from ufc_jax.settings.registry import Registry
from ufc_jax.settings.rules import Section, non_negative, positive, shaping, unit_interval
from ufc_jax.ufc_bert.sampling.samplers import SAMPLER_SETTINGS
from ufc_jax.victr.settings import SCENE_SECTIONS, declare_victr_settings

MAX_REFERENCES = 3

CONDITIONS: Registry[Any] = Registry("condition", {})
NETWORKS: Registry[Any] = Registry("network", {"transformer": "ufc_jax.ufc_bert.network:UfcBert"})

TRANSFORMER_SETTINGS = {
    **training_settings(
        steps=500_000, batch_size=512, learning_rate=1e-4, warmup_steps=5_000, weight_decay=0.01
    ),
    **MEMORY_SETTINGS,
    **METRIC_SETTINGS,
    **EXTRA_LOSS_SETTINGS,
    **declare_victr_settings(default_node_count=8),
    "network": {
        **shaping({"layers": positive(24), "width": positive(1024), "heads": positive(16)}),
        "dropout": unit_interval(0.1),
    },
    "average_share": unit_interval(0.02),
    "code_vectors": shaping(False),
    "conditions": shaping(rules.registry_key(CONDITIONS, ())),
    "control_length": rules.mark_mutable(positive(256)),
    "caption_noise": unit_interval(0.05),
}
ESTIMATOR_SETTINGS = {
    "relevance_weight": non_negative(0.5),
    "fidelity_weight": non_negative(0.5),
    "fidelity_start": rules.start_fraction(0.1),
    "negative_share": unit_interval(0.25),
    "hard_negatives": unit_interval(0.75),
    "negative_iterations": positive(4),
    "negative_refresh": positive(16),
    "negative_keep": SAMPLER_SETTINGS["keep"],
    "negative_temperature": positive(1.4),
}


class UfcBertDeclaration(StageDeclaration):
    name = "ufc_bert"
    settings: ClassVar[Section] = {
        **TRANSFORMER_SETTINGS,
        **ESTIMATOR_SETTINGS,
        "architecture": shaping(rules.registry_key(NETWORKS, "transformer")),
    }
    shared_settings: ClassVar[Section] = {
        **SCENE_SECTIONS,
        "sampler": rules.mark_mutable(SAMPLER_SETTINGS),
    }


class AutoregressiveDeclaration(StageDeclaration):
    name, shared_settings = "autoregressive", SCENE_SECTIONS
    # Each setting defaults to UFC-BERT's value, so that both have the same training budget.
    settings: ClassVar[Section] = rules.inherit_settings(
        UfcBertDeclaration.name, TRANSFORMER_SETTINGS
    ) | {
        "enabled": rules.mark_mutable(False),
        "init_from": rules.private_path(),
    }
