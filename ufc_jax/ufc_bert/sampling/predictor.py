"""The network's interface for samplers: a batch of targets under one example's controls."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ufc_jax.nets.attention import round_capacity
from ufc_jax.ufc_bert.network import EncoderOutput, UfcBert
from ufc_jax.ufc_bert.sequence import ControlSequence, stack_controls

Targets = Int[Array, "B n"]


def apply_classifier_free_guidance(
    logits: Array, negative_logits: Array, scale: ArrayLike
) -> Array:
    """Extrapolates away from the logits under the negative prompt, or under no controls."""
    return logits + scale * (logits - negative_logits)


def _fold_vmap(function: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
    """Wraps `function(variables, batch)` so that `jax.vmap` folds its axis into the batch axis.

    Packing needs the batch in one call, and cuDNN's batching rule fails on unmapped arguments.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def apply_vmap_rule(
        size: int, in_batched: PyTree, variables: PyTree, batch: PyTree
    ) -> tuple[PyTree, PyTree]:
        def fold_axis(x: Array, is_mapped: bool) -> Array:
            return jax.lax.collapse(x if is_mapped else jax.lax.broadcast(x, (size,)), 0, 2)

        outputs = wrapped(variables, jax.tree.map(fold_axis, batch, in_batched[1]))
        outputs = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wrapped


@dataclasses.dataclass(frozen=True)
class Predictor:
    """The network, bound to one example's controls.

    `negative_controls` are the input of classifier-free guidance's second pass: the negative
    prompt, or no controls at all.
    """

    network: UfcBert
    variables: PyTree
    controls: ControlSequence
    negative_controls: ControlSequence

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.network.layout.grid

    def _encode_packed(
        self, controls: ControlSequence, targets: Targets, mean_length: float
    ) -> EncoderOutput:
        """`mean_length` is an upper bound on the mean length of the control sequences."""

        def encode_batch(variables: PyTree, batch: tuple[ControlSequence, Array]) -> EncoderOutput:
            controls, targets = batch
            sequence_length = targets.shape[1] + controls.tokens.shape[1]
            capacity = round_capacity(targets.size + len(targets) * mean_length, sequence_length)
            return self.network.with_capacity(capacity).encode(variables, controls, targets)

        return _fold_vmap(encode_batch)(self.variables, (controls, targets))

    def _encode_with_shared_controls(
        self, controls: ControlSequence, targets: Targets
    ) -> EncoderOutput:
        repeated = jax.tree.map(lambda x: jax.lax.broadcast(x, (len(targets),)), controls)
        return self._encode_packed(repeated, targets, len(controls.tokens))

    def encode(self, targets: Targets) -> EncoderOutput:
        return self._encode_with_shared_controls(self.controls, targets)

    def encode_negative(self, targets: Targets) -> EncoderOutput:
        return self._encode_with_shared_controls(self.negative_controls, targets)

    def encode_with_negative(self, targets: Targets) -> tuple[EncoderOutput, EncoderOutput]:
        """Runs both passes of classifier-free guidance as one batch."""
        count, stacked = len(targets), stack_controls(self.controls, self.negative_controls)
        repeated = jax.tree.map(lambda x: x.repeat(count, axis=0), stacked)
        mean_length = (len(self.controls.tokens) + len(self.negative_controls.tokens)) / 2
        joint = self._encode_packed(repeated, jnp.tile(targets, (2, 1)), mean_length)
        return jax.tree.map(lambda x: x[:count], joint), jax.tree.map(lambda x: x[count:], joint)

    def compute_logits(self, features: Float[Array, "B n width"]) -> Float[Array, "B n codes"]:
        return _fold_vmap(self.network.compute_logits)(self.variables, features)
