"""The AdamW and Muon optimizers."""

import jax
import optax
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict
from optax.contrib import MuonDimensionNumbers


def _make_kernel_mask(params: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _get_muon_dimensions(params: PyTree) -> PyTree:
    """Treats each kernel as a matrix from its leading axes to its last. Adam updates the rest."""

    def get_dimensions(is_kernel: bool, array: Array) -> MuonDimensionNumbers | None:
        if not is_kernel or not hasattr(array, "ndim"):  # Optax also passes masked-out leaves
            return None
        return MuonDimensionNumbers(tuple(range(array.ndim - 1)), array.ndim - 1)

    return jax.tree.map(get_dimensions, _make_kernel_mask(params), params)


def make_optimizer(stage_config: ConfigDict) -> optax.GradientTransformation:
    """Returns the optimizer with gradient clipping and a learning rate of 1.

    `apply_gradients` scales its updates, so a network that starts training late, such as a
    discriminator, follows the stage's schedule and not its own step count.
    """
    (beta1, beta2), weight_decay = stage_config.betas, stage_config.weight_decay
    if stage_config.optimiser == "muon":
        optimizer = optax.contrib.muon(
            1.0,
            weight_decay=weight_decay,
            adam_b1=beta1,
            adam_b2=beta2,
            muon_weight_dimension_numbers=_get_muon_dimensions,
            consistent_rms=0.2,  # matches Adam's update size, so one learning rate suits both
        )
    else:
        optimizer = optax.adamw(
            1.0, beta1, beta2, weight_decay=weight_decay, mask=_make_kernel_mask
        )
    return optax.chain(optax.clip_by_global_norm(stage_config.clip_norm), optimizer)


def apply_gradients(
    stage_config: ConfigDict,
    learning_rate: Array,
    params: PyTree,
    grads: PyTree,
    opt_state: optax.OptState,
) -> tuple[PyTree, optax.OptState]:
    """Returns the new parameters and optimizer state."""
    updates, opt_state = make_optimizer(stage_config).update(grads, opt_state, params)
    return jax.tree.map(lambda x, update: x + learning_rate * update, params, updates), opt_state
