"""Trains the seven GCNs to predict each object's super-class (sections 3.2 and 3.3)."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.data.splits import is_held_out
from ufc_jax.parallel.sharding import AnyArray
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.loop import Stage, StageEvalResult
from ufc_jax.training.programs import Scalars
from ufc_jax.victr.classes import SUPER_CLASSES, get_super_class
from ufc_jax.victr.embedding import Victr
from ufc_jax.victr.gcn import HIDDEN_WIDTHS, Gcn
from ufc_jax.victr.graphs import OBJECT, Adjacency, EdgeCounts, build_adjacency, index_nodes
from ufc_jax.victr.plot import plot_embeddings


class NodeClassificationTask(NamedTuple):
    adjacency: Adjacency
    labels: AnyArray  # [nodes]: a super-class index, or -1
    train_mask: AnyArray  # [nodes]: labeled and not held out

    @classmethod
    def from_counts(cls, counts: EdgeCounts, held_out_fraction: float) -> NodeClassificationTask:
        nodes, class_ids = index_nodes(counts), {name: i for i, name in enumerate(SUPER_CLASSES)}
        classes = [get_super_class(word) if kind == OBJECT else None for kind, word in nodes]
        labels = np.array([class_ids.get(name or "", -1) for name in classes])
        held_out_mask = np.array([is_held_out(word, held_out_fraction) for _, word in nodes])
        return cls(build_adjacency(counts), labels, (labels >= 0) & ~held_out_mask)


def _build_gcn(name: str, task: NodeClassificationTask, dropout: float = 0.0) -> Gcn:
    return Gcn(len(task.labels), HIDDEN_WIDTHS[name], dropout)


def _compute_loss(
    gcn: Gcn, params: PyTree, task: NodeClassificationTask, key: PRNGKeyArray
) -> Array:
    outputs: PyTree = gcn.apply({"params": params}, task.adjacency, rngs={"dropout": key})
    losses = optax.softmax_cross_entropy_with_integer_labels(outputs[1], task.labels.clip(0))
    return jnp.sum(losses * task.train_mask) / jnp.maximum(task.train_mask.sum(), 1)


def _train_step(
    stage_config: ConfigDict,
    tasks: dict[str, NodeClassificationTask],
    state: TrainState,
    _: None,
    key: PRNGKeyArray,
    learning_rate: Array,
) -> tuple[TrainState, Scalars]:
    """Runs one epoch of every GCN. They share no parameters, so summing the losses is exact."""
    dropout_keys = jax.random.split(key, len(tasks))

    def compute_total_loss(params: PyTree) -> tuple[PyTree, Scalars]:
        losses = {
            name: _compute_loss(
                _build_gcn(name, task, stage_config.dropout), params[name], task, key
            )
            for (name, task), key in zip(tasks.items(), dropout_keys, strict=True)
        }
        return sum(losses.values()), losses

    (total, losses), grads = jax.value_and_grad(compute_total_loss, has_aux=True)(state.params)
    updates, opt_state = optax.adam(learning_rate).update(grads, state.opt_state)
    params = optax.apply_updates(state.params, updates)
    return TrainState(state.step + 1, params, opt_state), losses | {"loss": total}


def _compute_accuracies(
    name: str, task: NodeClassificationTask, params: PyTree
) -> dict[str, float]:
    """Returns the held-out accuracy of the GCN and of the majority-class baseline."""
    test_mask = (task.labels >= 0) & ~task.train_mask
    if not test_mask.any() or not task.train_mask.any():
        return {}
    logits = jax.jit(_build_gcn(name, task).apply)({"params": params[name]}, task.adjacency)[1]
    predictions = {
        "accuracy": np.argmax(logits, 1),
        "majority": np.bincount(task.labels[task.train_mask]).argmax(),
    }
    return {
        f"{name} {key}": np.mean((prediction == task.labels)[test_mask])
        for key, prediction in predictions.items()
    }


def build_gcn_stage(stage_config: ConfigDict, counts: dict[str, EdgeCounts]) -> Stage:
    tasks = {
        name: NodeClassificationTask.from_counts(edges, stage_config.held_out)
        for name, edges in counts.items()
        if edges
    }

    def init_state(key: PRNGKeyArray) -> TrainState:
        params = {
            name: _build_gcn(name, task).init(task_key, task.adjacency)["params"]
            for (name, task), task_key in zip(
                tasks.items(), jax.random.split(key, len(tasks)), strict=True
            )
        }
        return TrainState(
            jnp.zeros((), int), params, optax.adam(stage_config.learning_rate).init(params)
        )

    def evaluate_params(params: PyTree) -> StageEvalResult:
        accuracies = [_compute_accuracies(name, task, params) for name, task in tasks.items()]
        plot = plot_embeddings(
            Victr(counts, params), partial(is_held_out, fraction=stage_config.held_out)
        )
        return StageEvalResult(
            {key: value for metrics in accuracies for key, value in metrics.items()}, plot
        )

    return Stage(
        init_state, Partial(partial(_train_step, stage_config), tasks), None, evaluate_params
    )
