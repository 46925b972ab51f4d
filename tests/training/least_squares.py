"""A stage whose results can be computed by hand: least squares with noisy gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from ml_collections import ConfigDict
from PIL import Image

from tests.helpers import make_smoke_config
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.storage.checkpoints import TrainState, read_params
from ufc_jax.training.hooks.base import TrainingContext
from ufc_jax.training.hooks.defaults import make_hooks
from ufc_jax.training.loop import Stage, StageEvalResult, train_and_evaluate


@Partial
def step_fn(state, batch, key, learning_rate):
    w = state.params["w"]
    w = w - 0.3 * (w - batch.mean()) + 0.01 * jax.random.normal(key, w.shape)
    return TrainState(state.step + 1, {"w": w}, state.opt_state), {"loss": batch.mean()}


def make_context(directory, hooks, **settings):
    stage_config = ConfigDict(make_smoke_config().vqgan.to_dict() | settings)
    return TrainingContext("toy", stage_config, directory, make_mesh(0), 0, hooks)


def train_least_squares(
    directory,
    steps=40,
    on_step=lambda _: None,
    get_target=lambda step_index: step_index,
    compute_metrics=lambda _: {"metric": 1},
    loss_may_grow=True,
    user_hooks=(),
    profile=False,
    **settings,
):
    """Returns the saved parameters. Each step's batch and loss equal `get_target(step_index)`."""

    def get_step_fn(step_index):
        on_step(step_index)
        return step_fn

    stage = Stage(
        init=lambda _: TrainState(jnp.zeros((), int), {"w": jnp.zeros((200, 200))}, {}),
        step=get_step_fn,
        batch=lambda step_index, indices: np.full(8, get_target(step_index), np.float32)[indices],
        evaluate=lambda x: StageEvalResult(compute_metrics(x["w"]), Image.new("RGB", (4, 4))),
        loss_may_grow=loss_may_grow,
    )
    hooks = make_hooks(stage, user_hooks, profile)
    train_and_evaluate(stage, make_context(directory, hooks, steps=steps, **settings))
    return read_params(directory)["w"]
