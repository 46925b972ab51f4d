"""Inpainting: from an image and a mask to the preserved codes, and from pixels to the result."""

import dataclasses

import numpy as np
from einops import reduce
from PIL import Image

from ufc_jax.data.images import Box, Size, get_padded_box
from ufc_jax.ufc_bert.sequence import ABSENT
from ufc_jax.vqgan.codec import Vqgan

BLEND_WIDTH = 3  # the distance over which generated colors fade in, in the model's pixels


def fill_hidden(pixels: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replaces each hidden pixel with the nearest visible one. Also returns their distance."""
    from scipy.ndimage import distance_transform_edt  # slow to import

    if hidden.all():
        return pixels, np.full(hidden.shape, np.inf)
    distance, nearest = distance_transform_edt(hidden, return_indices=True)
    return pixels[..., *nearest, :], distance


def blend_seam(generated: np.ndarray, filled: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Fades in `generated` on the hidden side of the seam only."""
    weight = np.minimum(distance / BLEND_WIDTH, 1)[..., None]
    return np.round(weight * generated + (1 - weight) * filled).astype(np.uint8)


def find_hidden_tokens(hidden: np.ndarray, stride: int) -> np.ndarray:
    """Returns, for each token, whether any of its pixels is hidden."""
    return reduce(hidden, "(h p) (w q) -> (h w)", "max", p=stride, q=stride)


def encode_preserved(filled: np.ndarray, hidden: np.ndarray, vqgan: Vqgan) -> np.ndarray:
    """Encodes a batch of images. A code is ABSENT if any of its pixels is hidden."""
    codes = vqgan.encode(filled).reshape(len(filled), -1)
    return np.where(find_hidden_tokens(hidden, vqgan.config.stride), ABSENT, codes)


@dataclasses.dataclass(frozen=True)
class InpaintingCanvas:
    """An image to inpaint. No field depends on the original values of the repainted pixels."""

    image: Image.Image
    repaint: Image.Image
    box: Box  # the image's position on the canvas
    filled: np.ndarray  # the canvas, with each hidden pixel set to the nearest visible one
    distance: np.ndarray  # from each canvas pixel to the nearest visible one

    @classmethod
    def from_image(
        cls, image: Image.Image, repaint: Image.Image, size: Size, resize_mode: str
    ) -> InpaintingCanvas:
        image, box = image.copy(), get_padded_box(image.size, size)
        image.paste(0, mask=repaint)
        box_size = box[2] - box[0], box[3] - box[1]

        # Pillow weights colors by alpha, so the black does not bleed into preserved pixels.
        transparent = image.convert("RGBA")
        transparent.paste(0, mask=repaint)
        canvas = Image.new("RGB", size, "white")
        canvas.paste(transparent.resize(box_size, Image.Resampling.LANCZOS).convert("RGB"), box)
        # A model that was trained on crops has never seen margins, so it may generate them.
        unknown = Image.new("F", size, float(resize_mode == "crop"))
        unknown.paste(repaint.convert("F").resize(box_size, Image.Resampling.BOX), box)
        return cls(image, repaint, box, *fill_hidden(np.asarray(canvas), np.asarray(unknown) > 0))

    @property
    def hidden(self) -> np.ndarray:
        return self.distance > 0

    def encode_preserved(self, vqgan: Vqgan) -> np.ndarray:
        return encode_preserved(self.filled[None], self.hidden, vqgan)[0]

    def paste_repainted(self, canvas: np.ndarray) -> Image.Image:
        """Returns the source image at its own size, with the repainted pixels from `canvas`."""
        generated = Image.fromarray(canvas).crop(self.box)
        generated = generated.resize(self.image.size, Image.Resampling.LANCZOS)
        return Image.composite(generated, self.image, self.repaint)

    def blend_and_paste(self, generated: np.ndarray) -> Image.Image:
        return self.paste_repainted(blend_seam(generated, self.filled, self.distance))
