"""The negative prompt, which replaces the unconditional pass of classifier-free guidance."""

from typing import TYPE_CHECKING, Any

from ufc_jax.errors import UserError
from ufc_jax.ufc_bert.controls.base import TransformerControl

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Generation
    from ufc_jax.ufc_bert.inputs import SamplerInputs


class NegativePrompt(TransformerControl):
    name, help, aliases = "negative", "what to steer away from", ("negative_prompt",)
    is_prompt, stages = True, ("ufc_bert",)

    @classmethod
    def resolve_values(cls, values: dict[str, Any], model: Any) -> dict[str, Any]:
        if cls.name in values and not values["sampler"].guidance:
            raise UserError('A negative prompt needs a sampler with guidance, such as "guided".')
        return values

    @classmethod
    def prepare_inputs(
        cls, value: str, generation: Generation, inputs: SamplerInputs
    ) -> SamplerInputs:
        tokens = generation.model.tokens([value], len(inputs.keys))
        negative = inputs.from_tokens(generation.model.layout, tokens, inputs.keys)
        return inputs._replace(negative=negative)
