"""The VQGAN's perceptual losses: the paper's LPIPS, and a much cheaper ResNet-18 feature loss."""

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from ufc_jax.nets.layers import get_activation_dtype
from ufc_jax.nets.lpips import LpipsLevel, compute_lpips, load_lpips, make_zero_lpips
from ufc_jax.nets.resnet import (
    ResnetWeights,
    compute_resnet_features,
    load_resnet,
    make_zero_resnet,
)
from ufc_jax.vqgan.config import Pixels

STEM_STRIDE = 4


def compute_lpips_loss(
    vgg: list[LpipsLevel], step: Int[Array, ""], fake: Pixels, real: Pixels, dtype: str
) -> Float[Array, " n"]:
    return compute_lpips(vgg, fake, real, dtype)


def compute_resnet_loss(
    resnet: ResnetWeights, step: Int[Array, ""], fake: Pixels, real: Pixels, dtype: str
) -> Float[Array, " n"]:
    """Returns the relative L1 error of the features, averaged over the ResNet's levels."""
    # The shift varies by step, because checkerboard artifacts can alias with the stem's stride.
    shift = jnp.stack([step, step // STEM_STRIDE]) % STEM_STRIDE
    fake_features, real_features = (
        compute_resnet_features(resnet, jnp.roll(x, shift, (1, 2)), get_activation_dtype(dtype))
        for x in (fake, real)
    )

    def compute_l1_norm(features: Array) -> Array:
        return jnp.abs(features).mean((1, 2, 3), jnp.float32)

    pairs = zip(fake_features, real_features, strict=True)
    errors = [compute_l1_norm(x - y) / (compute_l1_norm(y) + 1e-6) for x, y in pairs]
    return jnp.stack(errors).mean(0)


def make_perceptual_loss(
    stage_config: ConfigDict, abstract_weights: bool = False
) -> Partial | None:
    """Returns the configured loss, bound to its weights. With `abstract_weights`, they are zero."""
    if not stage_config.perceptual_weight:
        return None
    if stage_config.perceptual == "resnet":
        return Partial(
            compute_resnet_loss,
            make_zero_resnet() if abstract_weights else load_resnet(stage_config.resnet),
        )
    return Partial(
        compute_lpips_loss, make_zero_lpips() if abstract_weights else load_lpips(stage_config.vgg)
    )
