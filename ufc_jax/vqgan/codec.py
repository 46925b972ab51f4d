"""A trained VQGAN, which converts uint8 images to codes and back."""

from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpy.typing import ArrayLike

from ufc_jax.errors import UserError
from ufc_jax.nets.layers import to_bytes, to_unit_range
from ufc_jax.parallel.batched_inference import apply_batched, replicate_on_local_devices
from ufc_jax.storage.files import compute_weights_fingerprint
from ufc_jax.vqgan.network import Autoencoder
from ufc_jax.vqgan.quantiser import Quantiser

DEVICE_BATCH_PIXELS = 2**18


@partial(jax.jit, static_argnums=0)
def encode_batch(network: Autoencoder, params: PyTree, images: Array) -> Array:
    return network.bind({"params": params}).encode(to_unit_range(images))


@partial(jax.jit, static_argnums=0)
def decode_batch(network: Autoencoder, params: PyTree, codes: Array) -> Array:
    return to_bytes(network.bind({"params": params}).decode(codes))


@partial(jax.jit, static_argnums=0)
def _compute_codebook(quantizer: Quantiser, params: PyTree) -> Array:
    return quantizer.bind({"params": params}).look_up(jnp.arange(quantizer.codes)[None, None])[0, 0]


class Vqgan:
    """A trained VQGAN, as in `model.vqgan` and the result of `ufc_jax.load_vqgan`.

    Args:
        network: The autoencoder module.
        params: The autoencoder's parameters.
        trained_size: The width and height of the training images, if they are known.
    """

    def __init__(
        self, network: Autoencoder, params: PyTree, trained_size: tuple[int, int] | None = None
    ) -> None:
        self.network, self.config, self.trained_size = network, network.config, trained_size
        self.params = replicate_on_local_devices(params)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the pixel range."""
        return compute_weights_fingerprint(
            self.params, b"from zero" if self.config.pixels_from_zero else b""
        )

    @property
    def code_vectors(self) -> np.ndarray:
        """The codebook [codes, code_width], standardized to mean 0 and variance 1."""
        vectors = np.asarray(
            _compute_codebook(self.config.make_quantizer(), self.params.get("quantiser", {}))
        )
        return (vectors - vectors.mean(0)) / vectors.std()

    def check_size(self, width: int, height: int) -> None:
        """Raises `UserError` unless the decoder supports images of `width` x `height` pixels."""
        # The transformer decoder's position embeddings are valid only on its training grid.
        trained_size = self.trained_size or (width, height)
        if self.config.decoder == "transformer" and trained_size != (width, height):
            raise UserError(
                f"This VQGAN's transformer decoder was trained at"
                f" {trained_size[0]}x{trained_size[1]}, and cannot decode {width}x{height}."
                " To train it at that size, use vqgan.init_from."
            )

    def encode(self, images: ArrayLike) -> np.ndarray:
        """Encodes images as grids of codes.

        Args:
            images: uint8 [n, height, width, 3]. Both sides must be multiples of the stride.

        Returns:
            int32 codes [n, height / stride, width / stride].

        Raises:
            UserError: If `images` has another dtype or shape.
        """
        images = np.asarray(images)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3:
            raise UserError(
                f"images must be uint8 [n, height, width, 3], not {images.dtype} {images.shape}."
            )
        self.config.get_grid_shape(images.shape[2], images.shape[1])  # validates the size
        batch_size = DEVICE_BATCH_PIXELS // (images.shape[1] * images.shape[2])
        return apply_batched(partial(encode_batch, self.network, self.params), images, batch_size)

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """Decodes grids of codes to images.

        Args:
            codes: Integers [n, h, w], each less than the codebook size.

        Returns:
            uint8 images [n, h * stride, w * stride, 3].

        Raises:
            UserError: If `codes` has another dtype or shape, or a value that is out of range.
        """
        codes = np.asarray(codes)
        if codes.dtype.kind not in "iu" or codes.ndim != 3:
            raise UserError(f"codes must be integers [n, h, w], not {codes.dtype} {codes.shape}.")
        if np.any((codes < 0) | (codes >= self.config.codes)):
            raise UserError(
                f"codes must be between 0 and {self.config.codes - 1},"
                f" but range from {codes.min()} to {codes.max()}."
            )
        height, width = (side * self.config.stride for side in codes.shape[1:])
        self.check_size(width, height)
        decode = partial(decode_batch, self.network, self.params)
        return apply_batched(
            decode, codes.astype(np.int32), DEVICE_BATCH_PIXELS // (width * height)
        )
