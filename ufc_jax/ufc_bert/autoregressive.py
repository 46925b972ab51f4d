"""The baseline of Table 2: UFC-BERT's transformer, codes and controls, with causal attention."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.errors import UserError
from ufc_jax.nets.dropout import Seeds, make_row_seeds
from ufc_jax.nets.transformer import KeyValueCache
from ufc_jax.parallel.batched_inference import apply_batched, concatenate_batches, iterate_batched
from ufc_jax.parallel.sharding import map_over_devices
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.gradient_accumulation import accumulate_packed_gradients
from ufc_jax.training.loop import Stage, StageEvalResult
from ufc_jax.training.losses import ExtraLossFn, compute_extra_losses
from ufc_jax.training.mixed_precision import cast_sharded_kernels
from ufc_jax.training.optimizers import apply_gradients, make_optimizer
from ufc_jax.training.programs import Program, Scalars
from ufc_jax.ufc_bert.capacity import compute_microbatch_shape
from ufc_jax.ufc_bert.eval import TransformerEvalData
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.masking import sample_controls
from ufc_jax.ufc_bert.network import StageTwoNetwork
from ufc_jax.ufc_bert.sampling.batch_sampling import compute_max_batch_size
from ufc_jax.ufc_bert.sequence import ABSENT, PAD, ControlSequence, SequenceSpec
from ufc_jax.ufc_bert.training import TokenBatchFunction


class Autoregressive(StageTwoNetwork):
    section, causal = "autoregressive", True

    def _embed_shifted_target(
        self, controls: ControlSequence, target: Array, positions: Array | slice = slice(None)
    ) -> Array:
        """Each position reads the previous code, and its four neighbors earlier in raster order."""
        shifted = jnp.pad(target[:, :-1], ((0, 0), (1, 0)), constant_values=ABSENT)
        return self.embed_target(
            controls, shifted, self.layout.extract_windows(target)[..., :4], positions
        )

    def __call__(
        self, controls: ControlSequence, target: Int[Array, "batch n"], seeds: Seeds | None = None
    ) -> Float[Array, "batch n codes"]:
        """Returns each code's logits, given the codes before it. `seeds` enables dropout."""
        x = jnp.concatenate(
            [self.embed_controls(controls), self._embed_shifted_target(controls, target)], axis=1
        )
        # With the padding moved to the end, the causal mask also hides the padding.
        is_padding = jnp.pad(controls.tokens == PAD, ((0, 0), (0, target.shape[1])))
        order = jnp.argsort(is_padding, stable=True)
        lengths = controls.lengths + target.shape[1]
        x = self.transformer(jnp.take_along_axis(x, order[..., None], 1), lengths, seeds)
        positions = controls.lengths[:, None] + jnp.arange(target.shape[1])
        return self.project_to_logits(jnp.take_along_axis(x, positions[..., None], 1))

    def prefill_cache(self, controls: ControlSequence) -> KeyValueCache:
        length = controls.tokens.shape[1] + self.layout.target_length
        return self.transformer.fill_cache(self.embed_controls(controls), controls.lengths, length)

    def decode_step(
        self,
        controls: ControlSequence,
        cache: KeyValueCache,
        target: Int[Array, "batch n"],
        index: Int[Array, ""],
    ) -> tuple[Float[Array, "batch codes"], KeyValueCache]:
        """Returns the logits of the code at `index`, and the key-value cache up to that index."""
        x = self._embed_shifted_target(controls, target, index[None])[:, 0]
        x, cache = self.transformer.append_token(x, cache, controls.lengths + index)
        return self.project_to_logits(x[:, None])[:, 0], cache


@partial(jax.jit, static_argnums=0)
def sample_batch(
    network: Autoregressive, variables: PyTree, inputs: SamplerInputs
) -> Int[Array, "batch n"]:
    return map_over_devices(partial(_sample_on_device, network))(variables, inputs)


def _sample_on_device(network: Autoregressive, variables: PyTree, inputs: SamplerInputs) -> Array:
    controls, length = network.pack_controls(inputs), network.layout.target_length
    keys = jax.vmap(lambda x: jax.random.split(jax.random.wrap_key_data(x), length))(inputs.keys)
    cache = network.apply(variables, controls, method="prefill_cache")

    def sample_token(i: Array, state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        codes, cache = state
        logits, cache = network.apply(variables, controls, cache, codes, i, method="decode_step")
        sampled = jax.vmap(jax.random.categorical)(keys[:, i], logits)
        return codes.at[:, i].set(jnp.where(codes[:, i] < 0, sampled, codes[:, i])), cache

    return jax.lax.fori_loop(0, length, sample_token, (inputs.preserved, cache))[0]


def sample_in_batches(
    network: Autoregressive, variables: PyTree, inputs: SamplerInputs
) -> Iterator[np.ndarray]:
    """Samples any number of examples, and yields their codes one batch at a time."""
    is_preserved = inputs.preserved >= 0
    if np.any(is_preserved[:, 1:] & ~is_preserved[:, :-1]):
        raise UserError(
            "The autoregressive model generates in raster order, so it can preserve only the top"
            " of an image that has the model's aspect ratio."
        )
    return iterate_batched(
        partial(sample_batch, network, variables),
        inputs.trim_padding(),
        compute_max_batch_size(network),
    )


def _compute_cross_entropy(
    network: Autoregressive, variables: PyTree, arguments: tuple
) -> tuple[Float[Array, " batch"], Array]:
    """Returns each example's loss per token (L_AR, section 3.1), and the logits.

    `arguments` are those of the network: the controls, the target and optional dropout seeds.
    """
    logits: PyTree = network.apply(variables, *arguments)
    return optax.softmax_cross_entropy_with_integer_labels(logits, arguments[1]).mean(1), logits


@partial(jax.jit, static_argnums=0)
def _compute_validation_losses(
    network: Autoregressive, variables: PyTree, batch: tuple[SamplerInputs, Array]
) -> Array:
    arguments = network.pack_controls(batch[0]), batch[1]
    return map_over_devices(partial(_compute_cross_entropy, network))(variables, arguments)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class AutoregressiveTrainer:
    stage_config: ConfigDict
    network: Autoregressive
    extra_loss_fn: ExtraLossFn
    caption_lengths: np.ndarray | None  # sampled from the data, to size the microbatches

    @classmethod
    def from_config(
        cls, config: ConfigDict, caption_lengths: np.ndarray | None, layout: SequenceSpec
    ) -> Self:
        network = Autoregressive.from_config(config, layout)
        extra_loss_fn = partial(compute_extra_losses, config, network.section)
        return cls(config[network.section], network, extra_loss_fn, caption_lengths)

    def init_state(self, key: PRNGKeyArray) -> TrainState:
        params = self.network.init_params(key)
        return TrainState(
            jnp.zeros((), int), params, make_optimizer(self.stage_config).init(params), {}
        )

    def compute_loss(
        self,
        params: PyTree,
        frozen: PyTree,
        arguments: tuple,
        example_weights: Array,
        capacity: int,
    ) -> tuple[Array, Scalars]:
        network, codes = self.network.with_capacity(capacity), arguments[1]
        variables = {"params": params, "frozen": frozen}
        losses, logits = _compute_cross_entropy(network, variables, arguments)
        weights = jnp.broadcast_to(example_weights[:, None] / codes.size, codes.shape)
        extra_loss, scalars = self.extra_loss_fn(
            logits=logits, codes=codes, weights=weights, params=params
        )
        loss = jnp.mean(example_weights * losses) + extra_loss
        return loss, scalars | {"loss": loss}

    def train_step(
        self,
        frozen: PyTree,
        state: TrainState,
        batch: TokenBatch,
        key: PRNGKeyArray,
        learning_rate: Array,
    ) -> tuple[TrainState, Scalars]:
        stage_config, layout, batch_size = self.stage_config, self.network.layout, len(batch.codes)
        keys = jax.random.split(key, batch_size + 1)
        shape = compute_microbatch_shape(stage_config, layout, batch_size, self.caption_lengths)

        def compute_grads(weights: tuple[PyTree, PyTree], *microbatch: PyTree) -> PyTree:
            grad_fn = jax.grad(self.compute_loss, has_aux=True)
            return grad_fn(*weights, *microbatch, *shape.capacities)

        def sample_example_controls(key: PRNGKeyArray, example: TokenBatch) -> ControlSequence:
            return sample_controls(key, example, self.network, stage_config.caption_noise)

        controls = jax.vmap(sample_example_controls)(keys[1:], batch)
        arguments = controls, batch.codes, make_row_seeds(keys[0], batch_size)
        weights = cast_sharded_kernels(state.params, self.network.dtype), frozen
        lengths = layout.target_length + controls.lengths
        grads, scalars = accumulate_packed_gradients(
            compute_grads, weights, arguments, lengths[:, None], shape
        )
        scalars["padding"] = shape.compute_padding_fraction(lengths)
        params, opt_state = apply_gradients(
            stage_config, learning_rate, state.params, grads, state.opt_state
        )
        return TrainState(state.step + 1, params, opt_state, {}), scalars


def make_program(
    config: ConfigDict, caption_lengths: np.ndarray | None, layout: SequenceSpec
) -> Program:
    trainer = AutoregressiveTrainer.from_config(config, caption_lengths, layout)
    blank_batch = trainer.network.make_blank_batch(trainer.stage_config.batch_size)
    return Program(
        trainer.init_state,
        Partial(trainer.train_step, trainer.network.make_blank_frozen()),
        blank_batch,
    )


def make_stage(
    config: ConfigDict,
    caption_lengths: np.ndarray | None,
    layout: SequenceSpec,
    eval_data: TransformerEvalData,
    batches: TokenBatchFunction,
) -> Stage:
    trainer = AutoregressiveTrainer.from_config(config, caption_lengths, layout)
    network, batch_size = trainer.network, trainer.stage_config.batch_size

    def generate_images(params: PyTree, count: int) -> np.ndarray:
        sample = partial(sample_in_batches, network, eval_data.make_variables(network, params))
        return eval_data.generate_images(layout, count, lambda x: concatenate_batches(sample(x)))

    def evaluate_checkpoint(params: PyTree) -> StageEvalResult:
        examples = eval_data.select_examples(min(512, 16 * batch_size))
        losses = apply_batched(
            partial(_compute_validation_losses, network, eval_data.make_variables(network, params)),
            (SamplerInputs.from_tokens(layout, examples), examples.codes),
            compute_max_batch_size(network),
        )
        samples = eval_data.make_comparison_grid(
            layout, generate_images(params, min(8, batch_size))
        )
        return StageEvalResult({"loss": losses.mean()} if eval_data.held_out else {}, samples)

    train_step = Partial(trainer.train_step, eval_data.frozen)
    return Stage(trainer.init_state, train_step, batches, evaluate_checkpoint, generate_images)
