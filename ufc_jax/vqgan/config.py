"""A VQGAN's architecture, and the code grid that it implies."""

import dataclasses

from jaxtyping import Array, Float

from ufc_jax.errors import UserError
from ufc_jax.settings.rules import Section, select_dataclass_fields
from ufc_jax.vqgan.quantiser import Quantiser
from ufc_jax.vqgan.settings import QUANTISERS

Pixels = Float[Array, "n height width 3"]  # in [-1, 1]


@dataclasses.dataclass(frozen=True)
class VqganConfig:
    """The `vqgan.network` settings, which docs/config.md describes. Stage records store them."""

    patch: int
    widths: tuple[int, ...]
    blocks: int
    attention_levels: tuple[int, ...]
    middle_attention: bool
    latent_width: int
    codes: int
    code_width: int
    unit_codes: bool
    quantiser: str = "vq"
    encoder: str = "convolutions"
    decoder: str = "convolutions"
    layers: int = 3  # of a transformer decoder
    # These two are not settings. Only imported networks have other values.
    groups: int = 32  # of each group norm
    pixels_from_zero: bool = False  # the weights expect pixels in [0, 1]

    @classmethod
    def from_settings(cls, section: Section) -> VqganConfig:
        return cls(**select_dataclass_fields(cls, section))

    def make_quantizer(self) -> Quantiser:
        return QUANTISERS[self.quantiser](self.codes, self.code_width, self.unit_codes)

    @property
    def stride(self) -> int:
        """The downsampling factor: each code covers `stride` x `stride` pixels."""
        return self.patch * 2 ** (len(self.widths) - 1)

    def get_grid_shape(self, width: int, height: int) -> tuple[int, int]:
        """Returns the code grid's row and column counts, for an image of this size."""
        if width % self.stride or height % self.stride:
            raise UserError(
                f"For this VQGAN, the image width and height must be multiples of {self.stride},"
                f" not {width}x{height}."
            )
        return height // self.stride, width // self.stride
