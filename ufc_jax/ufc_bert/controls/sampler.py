"""The sampler and its guidance scale, as options of a request."""

from typing import TYPE_CHECKING, Any

from ufc_jax.ufc_bert.controls.base import TransformerControl
from ufc_jax.ufc_bert.sampling.samplers import SAMPLERS

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Generation


class SamplerChoice(TransformerControl):
    name, choices, stages = "sampler", SAMPLERS, ("ufc_bert",)
    help = "(default: the config's). Settings may follow a name: pnag:candidates=10,patience=0"

    @classmethod
    def resolve_values(cls, values: dict[str, Any], model: Any) -> dict[str, Any]:
        """Replaces both options with one sampler, so that a PNG records all of its settings."""
        sampler = model.resolve_sampler(values.get(cls.name), values.pop(Guidance.name, None))
        return values | {cls.name: sampler}

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> None:
        generation.sampler = value


class Guidance(TransformerControl):
    help, parse, stages = "the scale (default: the sampler's)", float, ("ufc_bert",)


SAMPLER_CONTROLS = (SamplerChoice, Guidance)
