"""The source image, which other controls inpaint, edit or extend."""

from typing import TYPE_CHECKING, Any

from etils import epy

from ufc_jax.errors import UserError
from ufc_jax.ufc_bert.controls.base import TransformerControl

with epy.lazy_imports():
    import numpy as np
    from PIL import Image

    from ufc_jax.data import images

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Generation
    from ufc_jax.ufc_bert.inputs import SamplerInputs


class SourceImage(TransformerControl):
    """Sets `generation.image`, and inpaints it wherever other controls set `generation.repaint`."""

    name, is_picture, widget_type = "image", True, "canvas"
    help = "an image to inpaint, edit or extend"

    @classmethod
    def resolve_values(cls, values: dict[str, Any], model: Any) -> dict[str, Any]:
        operations = [name for name, x in model.controls.items() if cls.name in x.requires]
        if cls.name in values and values.keys().isdisjoint(operations):
            raise UserError(f"image requires one of: {', '.join(operations)}.")
        return values

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> Image.Image:
        generation.image = images.open_image(value)
        return generation.image

    @classmethod
    def prepare_inputs(
        cls, value: Any, generation: Generation, inputs: SamplerInputs
    ) -> SamplerInputs:
        if not generation.inpainting:
            return inputs
        return inputs.with_preserved(generation.inpainting.encode_preserved(generation.model.vqgan))

    @classmethod
    def postprocess_image(
        cls, value: Any, generation: Generation, image: Image.Image, preserved: np.ndarray
    ) -> Image.Image:
        return (
            generation.inpainting.blend_and_paste(np.asarray(image))
            if generation.inpainting
            else image
        )
