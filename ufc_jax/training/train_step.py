"""The jitted training step that wraps every stage's step function, and the EMA update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu.metrics import Average
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Int, PyTree

from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.schedule import LearningRateSchedule


class StepConstants(NamedTuple):
    """A stage's hyperparameters. They are inputs of the step, so new values need no compilation."""

    seed: ArrayLike = np.uint32(0)
    ema_fraction: ArrayLike = np.float32(0)
    schedule: LearningRateSchedule = LearningRateSchedule()


def update_ema(ema: PyTree, params: PyTree, step: Array, ema_fraction: ArrayLike) -> PyTree:
    """Updates a moving average whose window is `ema_fraction` of the steps so far."""
    return optax.incremental_update(params, ema, 1 / (1 + ema_fraction * step))


def train_step(
    step_fn: Partial,
    state: TrainState,
    batch: PyTree,
    stop_signals: Int[Array, " devices"],
    constants: StepConstants,
) -> tuple[TrainState, dict[str, Average], Array]:
    """Runs `step_fn` with this step's PRNG key and learning rate, then updates the EMA.

    Returns:
        The new state, the metrics, and the maximum of `stop_signals`. Reducing the signals inside
        the step lets all hosts stop at the same step without a blocking collective.
    """
    key = jax.random.fold_in(jax.random.key(constants.seed), state.step)
    learning_rate = constants.schedule.get_learning_rate(state.step)
    new_state, scalars = step_fn(state, batch, key, learning_rate)
    scalars = scalars | {"learning_rate": learning_rate}
    if state.ema is not None:
        ema = update_ema(state.ema, new_state.params, state.step, constants.ema_fraction)
        new_state = new_state._replace(ema=ema)
    metrics = {name: Average.from_model_output(jnp.float32(x)) for name, x in scalars.items()}
    return new_state, metrics, stop_signals.max()
