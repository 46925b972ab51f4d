"""The paper's preservation control: the region to repaint, as a mask or as boxes to keep."""

from typing import TYPE_CHECKING, Any

from etils import epy

from ufc_jax.contracts.control import Metrics
from ufc_jax.ufc_bert.controls.base import BOX_FORMAT, TransformerControl, parse_box

with epy.lazy_imports():
    import numpy as np
    from PIL import Image

    from ufc_jax import metrics
    from ufc_jax.contracts import probe as probing
    from ufc_jax.data import images
    from ufc_jax.nets import lpips
    from ufc_jax.ufc_bert import hook_types, mask_reading

if TYPE_CHECKING:
    from ufc_jax.ufc_bert.hook_types import Demo, DemoExample, Generation


def make_mask_outside(boxes: list[images.Box], size: images.Size) -> Image.Image:
    mask = Image.new("1", size, 255)
    for box in boxes:
        mask.paste(0, images.check_box(box, size))
    return mask


class Mask(TransformerControl):
    help = "an image that is white where --image is to be repainted"
    is_picture, widget_type, aligned_with = True, "canvas", "image"
    requires, conflicts_with = ("image",), ("keep",)
    metric_columns = (("seam", "Seam, gray levels", 1, 1),)

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> None:
        generation.repaint = mask_reading.read_mask(value, generation.image)

    @classmethod
    def evaluate_control(cls, probe: probing.ControlProbe) -> dict[str, Metrics]:
        """Repaints the bottom half with no prompt, which would describe the same content."""
        real, (_, height, width, _) = probe.real_images, probe.real_images.shape
        half = height // 2
        mask = make_mask_outside([(0, 0, width, half)], (width, height))
        generated = probe.generate([{"image": image, "mask": mask} for image in real])
        repeats = -(-lpips.MIN_LPIPS_SIZE // half)
        scores = probe.compare_images(*(x[:, half:].repeat(repeats, 1) for x in (real, generated)))
        seam = metrics.seam(np.concatenate([real[:, :half], generated[:, half:]], axis=1), half)
        return {"Preservation": probe.average_scores(**scores, seam=seam)}

    @classmethod
    def make_demo(cls, model: Any, example: DemoExample, other: DemoExample) -> Demo:
        image = example.image
        mask = make_mask_outside([(0, 0, image.width, image.height // 2)], image.size)
        shown = Image.composite(Image.new("RGB", image.size, hook_types.UNKNOWN_COLOR), image, mask)
        return hook_types.Demo(
            "A preserved region", "", {"image": image, "mask": mask}, [(shown, "keep")]
        )


class Keep(TransformerControl):
    help, parse = f"boxes of --image to preserve, each {BOX_FORMAT}", parse_box
    max_count, widget_type, requires = 1000, "canvas", ("image",)

    @classmethod
    def load_value(cls, value: Any, generation: Generation) -> None:
        generation.repaint = make_mask_outside(value, generation.image.size)
