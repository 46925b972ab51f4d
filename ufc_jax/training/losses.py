"""User-registered loss terms, and a generic step function that minimizes a loss."""

from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.parallel.sharding import all_gather_params
from ufc_jax.settings.common import LOSSES
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.optimizers import apply_gradients, make_optimizer
from ufc_jax.training.programs import InitFn, Scalars

LossFn = Callable[[PyTree, PyTree, PyTree, PRNGKeyArray], tuple[Array, Scalars]]
# `compute_extra_losses` with its first two arguments bound, so that a step needs no full config.
ExtraLossFn = Callable[..., tuple[Array | float, Scalars]]


def compute_extra_losses(
    config: ConfigDict, stage_name: str, **outputs: PyTree
) -> tuple[Array | float, Scalars]:
    """Returns the sum of the stage's `extra_losses`, and all their scalars for the log."""
    names, scalars = config[stage_name].extra_losses, Scalars()
    for name in names:
        result = LOSSES[name](config, SimpleNamespace(**outputs))
        terms = result if isinstance(result, dict) else {"loss": result}
        scalars |= {f"{name}/{key}": value for key, value in terms.items()}
    return sum((scalars[f"{name}/loss"] for name in names), 0.0), scalars


def minimise(
    stage_config: ConfigDict,
    init_params: Callable[[PRNGKeyArray], PyTree],
    loss: LossFn,
    frozen: PyTree = None,
) -> tuple[InitFn, Partial]:
    """Builds the functions that train a network on one loss.

    Args:
        stage_config: The stage's section of the config, with its `training_settings`.
        init_params: Maps a PRNG key to the initial parameters.
        loss: The function `(params, frozen, batch, key) -> (loss, scalars)`. `scalars` is a dict
            of values to log.
        frozen: Arrays that `loss` reads and that are not trained, such as pretrained weights.

    Returns:
        The `init` and `step` of a `Stage`.
    """

    def init_fn(key: PRNGKeyArray) -> TrainState:
        params = init_params(key)
        return TrainState(jnp.zeros((), int), params, make_optimizer(stage_config).init(params))

    def step_fn(
        frozen: PyTree, state: TrainState, batch: PyTree, key: Array, learning_rate: Array
    ) -> tuple[TrainState, Scalars]:
        grad_fn = jax.value_and_grad(loss, has_aux=True)
        (total, scalars), grads = grad_fn(all_gather_params(state.params), frozen, batch, key)
        params, opt_state = apply_gradients(
            stage_config, learning_rate, state.params, all_gather_params(grads), state.opt_state
        )
        return TrainState(state.step + 1, params, opt_state), scalars | {"loss": total}

    return init_fn, Partial(step_fn, frozen)
