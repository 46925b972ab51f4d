"""Stage two: masked sequence modeling with relevance and fidelity estimation (section 3.4)."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from ml_collections import ConfigDict

from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.nets.dropout import Seeds, make_row_seeds
from ufc_jax.nets.packing import Selection
from ufc_jax.settings.rules import select_dataclass_fields
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.gradient_accumulation import (
    MicrobatchShape,
    accumulate_gradients,
    accumulate_packed_gradients,
)
from ufc_jax.training.loop import Stage
from ufc_jax.training.losses import ExtraLossFn, compute_extra_losses
from ufc_jax.training.mixed_precision import cast_sharded_kernels
from ufc_jax.training.optimizers import apply_gradients, make_optimizer
from ufc_jax.training.programs import Program, Scalars
from ufc_jax.training.schedule import get_start_step
from ufc_jax.ufc_bert.capacity import compute_microbatch_shape, estimate_logit_capacity
from ufc_jax.ufc_bert.eval import TransformerEvalData, evaluate_checkpoint, generate_held_out_images
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.masking import sample_controls, sample_mask
from ufc_jax.ufc_bert.network import Prediction, UfcBert, make_network
from ufc_jax.ufc_bert.sampling.batch_sampling import sample_on_device
from ufc_jax.ufc_bert.sampling.pnag import get_chosen_codes
from ufc_jax.ufc_bert.sampling.samplers import Sampler, make_negatives_sampler
from ufc_jax.ufc_bert.sequence import ABSENT, ControlSequence, SequenceSpec, has_control, has_text

TokenBatchFunction = Callable[[int, np.ndarray], TokenBatch]


class LabeledBatch(NamedTuple):
    """Positive and negative examples. Each loss is a weighted mean over the rows."""

    controls: ControlSequence
    codes: Int[Array, "rows n"]
    mask: Bool[Array, "rows n"]
    msm: Float[Array, " rows"]  # the loss weight of each masked token in the row
    relevance: Float[Array, " rows"]  # the loss weight, signed by the label
    fidelity: Float[Array, " rows"]
    seeds: Seeds | None = None  # of dropout

    def scale_losses(self, factors: Array | int) -> LabeledBatch:
        return self._replace(
            msm=factors * self.msm,
            relevance=factors * self.relevance,
            fidelity=factors * self.fidelity,
        )


def _interleave_negatives(batch: LabeledBatch, real_count: int) -> LabeledBatch:
    """Spreads the first `real_count` rows evenly, so that all microbatches need equal capacity."""
    counts = real_count, len(batch.codes) - real_count
    order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in counts]), kind="stable")
    return jax.tree.map(lambda x: x[order], batch)


def _compute_class_weights(is_member: Bool[Array, " rows"]) -> Float[Array, " rows"]:
    """Returns weights that give a class half of a binary loss, regardless of its size."""
    return 0.5 * is_member / jnp.maximum(is_member.sum(), 1)


def _compute_estimator_loss(logits: Array, signed_weights: Array) -> Array:
    return jnp.mean(jnp.abs(signed_weights) * jax.nn.softplus(-jnp.sign(signed_weights) * logits))


def find_nearest_captions(
    text: Int[Array, "rows n"], is_eligible: Bool[Array, " rows"], count: int
) -> Int[Array, " count"]:
    """For each of the first `count` rows, finds the most similar eligible, unequal caption."""
    queries = text[:count, None]
    shared_count = ((queries[..., None] == text[:, None]).any(-1) & (queries >= 0)).sum(-1)
    overlap = shared_count / jnp.maximum((queries >= 0).sum(-1) + (text >= 0).sum(-1), 1)
    return jnp.argmax(jnp.where(is_eligible & (queries != text).any(-1), overlap, -1), axis=1)


def select_swap_partners(
    text: Int[Array, "rows n"], is_eligible: Bool[Array, " rows"], count: int, hard_fraction: float
) -> Int[Array, " count"]:
    """Selects whose controls each relevance negative takes: the nearest caption or the next row."""
    hard_count = round(hard_fraction * count)
    next_rows = (jnp.arange(hard_count, count) + 1) % len(text)
    return jnp.concatenate([find_nearest_captions(text, is_eligible, hard_count), next_rows])


@dataclasses.dataclass(frozen=True, eq=False)
class UfcBertTrainer:
    stage_config: ConfigDict
    network: UfcBert
    extra_loss_fn: ExtraLossFn
    caption_lengths: np.ndarray | None  # a sample from the dataset

    @classmethod
    def from_config(
        cls, config: ConfigDict, network: UfcBert, caption_lengths: np.ndarray | None = None
    ) -> Self:
        extra_loss_fn = partial(compute_extra_losses, config, network.section)
        return cls(config[network.section], network, extra_loss_fn, caption_lengths)

    @property
    def negative_count(self) -> int:
        """The number of negatives for each estimator in each step."""
        return max(round(self.stage_config.negative_share * self.stage_config.batch_size), 1)

    def init_state(self, key: PRNGKeyArray) -> TrainState:
        params = self.network.init_params(key)
        bank = self.network.make_blank_batch(self.stage_config.batch_size)
        aux = {"bank": jax.tree.map(jnp.asarray, bank._asdict())}
        opt_state = make_optimizer(self.stage_config).init(params)
        return TrainState(jnp.zeros((), int), params, opt_state, aux)

    def make_labeled_batch(
        self, key: PRNGKeyArray, real: TokenBatch, generated: TokenBatch | None
    ) -> LabeledBatch:
        """Concatenates the real examples, copies with swapped controls, and `generated` ones."""
        config, layout, n = self.stage_config, self.network.layout, self.negative_count
        mask_keys, control_keys = jax.random.split(key, (2, len(real.codes)))
        sample = partial(sample_controls, network=self.network, noise=config.caption_noise)
        mask = jax.vmap(lambda key: sample_mask(key, layout.grid)[0])(mask_keys)
        controls, is_visible = jax.vmap(sample)(control_keys, real), ~mask.all(1)
        msm = jnp.ones(len(mask)) / jnp.maximum(mask.sum(), 1)
        relevance = _compute_class_weights(is_visible & has_control(controls))
        fidelity = _compute_class_weights(is_visible & (generated is not None))
        groups = [LabeledBatch(controls, real.codes, mask, msm, relevance, fidelity)]

        # Negatives reuse `mask[:n]`. Otherwise the estimators could classify by mask ratio alone.
        is_eligible = has_text(controls, layout)
        partners = select_swap_partners(real.text, is_eligible, n, config.hard_negatives)
        swapped, partner = jax.tree.map(lambda x: x[partners], (controls, real))
        is_same_caption = (partner.text == real.text[:n]).all(1) & (partner.text[:, 0] >= 0)
        is_same_image = (partner.codes == real.codes[:n]).all(1)
        is_mismatch = is_visible[:n] & has_control(swapped) & ~is_same_caption & ~is_same_image
        zeros, relevance = jnp.zeros(n), -_compute_class_weights(is_mismatch)
        groups.append(LabeledBatch(swapped, real.codes[:n], mask[:n], zeros, relevance, zeros))
        if generated:
            controls = jax.vmap(sample)(control_keys[:n], generated)
            fidelity = -_compute_class_weights(is_visible[:n])
            groups.append(LabeledBatch(controls, generated.codes, mask[:n], zeros, zeros, fidelity))
        # Rows of zero weight pad the batch to a multiple of the device count.
        row_count = sum(len(group.codes) for group in groups)
        padding = -row_count % max(jax.sharding.get_abstract_mesh().size, 1)
        groups.append(jax.tree.map(lambda x: jnp.zeros_like(x[:padding]), groups[0]))
        batch = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *groups)
        return batch.scale_losses(row_count + padding)

    def compute_loss(
        self, params: PyTree, frozen: PyTree, batch: LabeledBatch, shape: MicrobatchShape
    ) -> tuple[Array, Scalars]:
        """Computes the paper's equation 2 for a microbatch."""
        config, (token_capacity, logit_capacity) = self.stage_config, shape.capacities
        network = self.network.with_capacity(token_capacity)
        variables = {"params": params, "frozen": frozen}
        target = jnp.where(batch.mask, ABSENT, batch.codes)
        encoded = network.encode(variables, batch.controls, target, batch.seeds)
        features, codes = encoded.features, batch.codes
        weights = batch.mask * batch.msm[:, None] / len(batch.msm)
        if not config.extra_losses and logit_capacity < codes.size:  # those may read any logit
            selection = Selection.create(weights.ravel() > 0, logit_capacity)
            flattened = (jax.lax.collapse(x, 0, 2) for x in (features, codes, weights))
            features, codes, weights = (selection.compact(x)[None] for x in flattened)
        logits = network.compute_logits(variables, features)
        msm = jnp.sum(weights * optax.softmax_cross_entropy_with_integer_labels(logits, codes))
        relevance = _compute_estimator_loss(encoded.relevance, batch.relevance)
        fidelity = _compute_estimator_loss(encoded.fidelity, batch.fidelity)
        estimator_loss = config.relevance_weight * relevance + config.fidelity_weight * fidelity
        outputs = Prediction(logits, encoded.relevance, encoded.fidelity)._asdict()
        extra, scalars = self.extra_loss_fn(**outputs, codes=codes, weights=weights, params=params)
        loss = msm + estimator_loss + extra
        return loss, dict(scalars, msm=msm, relevance=relevance, fidelity=fidelity, loss=loss)

    def compute_microbatch_shape(self, row_count: int) -> MicrobatchShape:
        """Returns a shape with two capacities: for tokens, and for logits."""
        config, layout = self.stage_config, self.network.layout
        shape = compute_microbatch_shape(config, layout, row_count, self.caption_lengths)
        real_count = shape.row_count * config.batch_size / row_count
        logit_capacity = estimate_logit_capacity(layout, real_count)
        return shape._replace(capacities=(*shape.capacities, logit_capacity))

    def compute_gradients(
        self, variables: PyTree, batch: LabeledBatch, shape: MicrobatchShape
    ) -> tuple[PyTree, Scalars]:
        def grad_fn(variables: PyTree, microbatch: LabeledBatch, row_weights: Array) -> PyTree:
            arguments = variables["frozen"], microbatch.scale_losses(row_weights), shape
            return jax.grad(self.compute_loss, has_aux=True)(variables["params"], *arguments)

        batch = _interleave_negatives(batch, self.stage_config.batch_size)
        lengths = self.network.layout.target_length + batch.controls.lengths
        sizes = jnp.stack([lengths, batch.mask.sum(1) * (batch.msm > 0)], axis=1)
        grads, scalars = accumulate_packed_gradients(grad_fn, variables, batch, sizes, shape)
        return grads, scalars | {"padding": shape.compute_padding_fraction(lengths)}

    def _refresh_bank(
        self, variables: PyTree, state: TrainState, real: TokenBatch, key: PRNGKeyArray
    ) -> TokenBatch:
        """Returns the bank of fidelity negatives, regenerated every `negative_refresh` steps."""
        config, bank = self.stage_config, TokenBatch(**state.aux["bank"])

        def sample_codes(variables: PyTree, inputs: SamplerInputs) -> tuple[None, Array]:
            sampler = make_negatives_sampler(config)
            trace = sample_on_device(self.network, sampler, variables, inputs)
            return None, get_chosen_codes(trace)

        def generate_bank() -> TokenBatch:
            keys = jax.random.key_data(jax.random.split(key, len(real.text)))
            inputs = SamplerInputs.from_tokens(self.network.layout, real, keys)
            _, codes = accumulate_gradients(sample_codes, variables, inputs, config.accumulate or 1)
            return real._replace(codes=codes)

        is_stale = (state.step % config.negative_refresh == 0) | (bank.codes[0, 0] == ABSENT)
        return jax.lax.cond(is_stale, generate_bank, lambda: bank)

    def train_step(
        self,
        with_fidelity: bool,
        frozen: PyTree,
        state: TrainState,
        real: TokenBatch,
        key: Array,
        learning_rate: Array,
    ) -> tuple[TrainState, Scalars]:
        config, aux, generated, n = self.stage_config, state.aux, None, self.negative_count
        bank_key, batch_key, dropout_key = jax.random.split(key, 3)
        params = cast_sharded_kernels(state.params, self.network.dtype)
        variables = {"params": params, "frozen": frozen}
        if with_fidelity:
            bank = self._refresh_bank(variables, state, real, bank_key)
            indices = (state.step * n + jnp.arange(n)) % config.batch_size
            generated, aux = jax.tree.map(lambda x: x[indices], bank), {"bank": bank._asdict()}

        batch = self.make_labeled_batch(batch_key, real, generated)
        batch = batch._replace(seeds=make_row_seeds(dropout_key, len(batch.codes)))
        shape = self.compute_microbatch_shape(len(batch.codes))
        grads, scalars = self.compute_gradients(variables, batch, shape)
        updated = apply_gradients(config, learning_rate, state.params, grads, state.opt_state)
        scalars["gradient_norm"] = optax.tree.norm(grads)
        return TrainState(state.step + 1, *updated, aux), scalars

    def make_step_selector(self, frozen: PyTree) -> Callable[[int], Partial]:
        """Returns the function from a step's index to `train_step`, with or without fidelity."""
        config = self.stage_config
        steps = [Partial(partial(self.train_step, x), frozen) for x in (False, True)]
        start_step = get_start_step(config, config.fidelity_start)
        return lambda step: steps[config.fidelity_weight > 0 and step >= start_step]


def make_program(
    config: ConfigDict, caption_lengths: np.ndarray | None, layout: SequenceSpec
) -> Program:
    network, stage_config = make_network(config, layout), config.ufc_bert
    trainer = UfcBertTrainer.from_config(config, network, caption_lengths)
    last_step = trainer.make_step_selector(network.make_blank_frozen())(stage_config.steps - 1)
    return Program(trainer.init_state, last_step, network.make_blank_batch(stage_config.batch_size))


def make_stage(
    config: ConfigDict,
    caption_lengths: np.ndarray | None,
    layout: SequenceSpec,
    eval_data: TransformerEvalData,
    batches: TokenBatchFunction,
) -> Stage:
    network = make_network(config, layout)
    trainer = UfcBertTrainer.from_config(config, network, caption_lengths)
    sampler = Sampler(**select_dataclass_fields(Sampler, config.sampler))
    evaluate = partial(evaluate_checkpoint, config.ufc_bert, network, sampler, eval_data)
    generate = partial(generate_held_out_images, network, sampler, eval_data)
    select_step = trainer.make_step_selector(eval_data.frozen)
    return Stage(trainer.init_state, select_step, batches, evaluate, generate)
