"""Evaluation during training: the held-out loss, and each estimator's AUC by mask ratio."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, PyTree
from ml_collections import ConfigDict
from PIL import Image

from ufc_jax.data.dataset import select_evenly_spaced
from ufc_jax.data.token_cache import TokenBatch, TokenCache
from ufc_jax.parallel.batched_inference import apply_batched, replicate_on_local_devices
from ufc_jax.parallel.sharding import map_over_devices
from ufc_jax.training.loop import StageEvalResult
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import StageTwoNetwork, UfcBert
from ufc_jax.ufc_bert.sampling.batch_sampling import compute_max_batch_size, sample_all
from ufc_jax.ufc_bert.sampling.pnag import get_chosen_codes
from ufc_jax.ufc_bert.sampling.samplers import Sampler, make_negatives_sampler
from ufc_jax.ufc_bert.sequence import ABSENT, TEXT, SequenceSpec
from ufc_jax.visualization.image_grid import tile_images
from ufc_jax.vqgan.codec import Vqgan

MASKED_PERCENT = (20, 50, 80)


class TransformerEvalData(NamedTuple):
    """The inputs of either transformer's evaluation, apart from its parameters."""

    vqgan: Vqgan
    frozen: PyTree
    train: TokenCache
    held_out: TokenCache

    def select_examples(self, count: int) -> TokenBatch:
        cache = self.held_out or self.train
        return cache.read_batch(select_evenly_spaced(range(len(cache)), count))

    def make_variables(self, network: StageTwoNetwork, params: PyTree) -> PyTree:
        return replicate_on_local_devices(network.make_variables(params, self.frozen))

    def generate_images(
        self, layout: SequenceSpec, count: int, sample_codes: Callable[[SamplerInputs], PyTree]
    ) -> np.ndarray:
        codes = sample_codes(SamplerInputs.from_tokens(layout, self.select_examples(count)))
        return self.vqgan.decode(codes.reshape(-1, *layout.grid))

    def make_comparison_grid(self, layout: SequenceSpec, generated: np.ndarray) -> Image.Image:
        """Shows reconstructed real images above those `generated` from their captions."""
        real_codes = self.select_examples(len(generated)).codes
        return tile_images([self.vqgan.decode(real_codes.reshape(-1, *layout.grid)), generated])


def compute_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Returns the probability that a positive scores higher than a negative."""
    return float(np.sign(positives[:, None] - negatives).mean() + 1) / 2


@partial(jax.jit, static_argnums=0)
def _score_batch(
    network: UfcBert, variables: PyTree, batch: tuple[SamplerInputs, Array]
) -> tuple[Array, ...]:
    inputs, codes = batch
    apply = map_over_devices(lambda variables, arguments: network.apply(variables, *arguments))
    logits, *estimates = apply(variables, (network.pack_controls(inputs), inputs.preserved))
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, codes)
    return cross_entropy.mean(1, where=inputs.preserved < 0), *estimates


def score_examples(
    network: UfcBert, variables: PyTree, inputs: SamplerInputs, codes: PyTree
) -> list[np.ndarray]:
    """Returns each row's loss on its masked `codes`, and its relevance and fidelity logits."""
    score_batch = partial(_score_batch, network, variables)
    return apply_batched(score_batch, (inputs, codes), compute_max_batch_size(network))


def _sample_codes(
    network: UfcBert, sampler: Sampler, variables: PyTree, inputs: SamplerInputs
) -> PyTree:
    return get_chosen_codes(sample_all(network, sampler, variables, inputs))


def _compute_metrics(
    stage_config: ConfigDict, network: UfcBert, variables: PyTree, real: TokenBatch
) -> dict[str, float]:
    """Uses text as the only control, and generates the negatives as training does."""
    layout, rng = network.layout, np.random.default_rng(0)
    inputs = SamplerInputs.from_tokens(layout, real)
    generated = _sample_codes(network, make_negatives_sampler(stage_config), variables, inputs)
    # The shift is large because adjacent examples are often similar.
    swapped = jax.tree.map(lambda x: np.roll(x, len(x) // 2, axis=0), inputs)
    text, other_text = real.text, swapped.features[TEXT]
    is_mismatch = (other_text != text).any(1) & (other_text[:, 0] >= 0) & (text[:, 0] >= 0)
    rank = rng.permuted(np.broadcast_to(np.arange(layout.target_length), generated.shape), axis=1)

    def score_masked(codes: PyTree, inputs: SamplerInputs, percent: int) -> list[np.ndarray]:
        target = np.where(rank < percent / 100 * layout.target_length, ABSENT, codes)
        return score_examples(network, variables, inputs._replace(preserved=target), codes)

    metrics = {}
    for percent in MASKED_PERCENT:
        loss, relevance, fidelity = score_masked(real.codes, inputs, percent)
        metrics[f"msm_{percent}"] = float(loss.mean())
        if is_mismatch.any():
            negatives = score_masked(real.codes, swapped, percent)[1][is_mismatch]
            metrics[f"relevance_auc_{percent}"] = compute_auc(relevance[is_mismatch], negatives)
        negatives = score_masked(generated, inputs, percent)[2]
        metrics[f"fidelity_auc_{percent}"] = compute_auc(fidelity, negatives)
    metrics["loss"] = float(np.mean([metrics[f"msm_{percent}"] for percent in MASKED_PERCENT]))
    return dict(sorted(metrics.items()))


def generate_held_out_images(
    network: UfcBert, sampler: Sampler, data: TransformerEvalData, params: PyTree, count: int
) -> np.ndarray:
    sample_codes = partial(_sample_codes, network, sampler, data.make_variables(network, params))
    return data.generate_images(network.layout, count, sample_codes)


def evaluate_checkpoint(
    stage_config: ConfigDict,
    network: UfcBert,
    sampler: Sampler,
    data: TransformerEvalData,
    params: PyTree,
) -> StageEvalResult:
    variables, metrics = data.make_variables(network, params), {}

    def sample_each_row(inputs: SamplerInputs) -> np.ndarray:
        """Shares its compiled program with the final sample grid, whose batch size is 1."""
        rows = inputs.split_rows(1)
        return np.concatenate([_sample_codes(network, sampler, variables, row) for row in rows])

    images = data.generate_images(network.layout, min(8, stage_config.batch_size), sample_each_row)
    if data.held_out:
        examples = data.select_examples(min(512, 16 * stage_config.batch_size))
        metrics = _compute_metrics(stage_config, network, variables, examples)
    return StageEvalResult(metrics, data.make_comparison_grid(network.layout, images))
