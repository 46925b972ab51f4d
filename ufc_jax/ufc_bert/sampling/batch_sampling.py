"""Runs a sampler on the network, for a batch of images."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax
from jaxtyping import Array, ArrayLike, PyTree

from ufc_jax.parallel.batched_inference import concatenate_batches, iterate_batched
from ufc_jax.parallel.sharding import map_over_devices
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import StageTwoNetwork, UfcBert
from ufc_jax.ufc_bert.sampling.function_sampling import decode_with_function
from ufc_jax.ufc_bert.sampling.pnag import SamplingTrace, decode_pnag
from ufc_jax.ufc_bert.sampling.predictor import Predictor
from ufc_jax.ufc_bert.sampling.samplers import AnySampler, FunctionSampler, Sampler
from ufc_jax.ufc_bert.sequence import ControlSequence, has_control

MAX_ACTIVATION_SIZE = 2**22  # tokens times width, per device


def sample_on_device(
    network: UfcBert,
    sampler: AnySampler,
    variables: PyTree,
    inputs: SamplerInputs,
    guidance_scale: ArrayLike | None = None,
) -> SamplingTrace:
    """Samples a batch on one device. `guidance_scale` defaults to `sampler.guidance`."""
    scale = sampler.guidance if guidance_scale is None else guidance_scale

    def sample_example(
        key_data: Array,
        controls: ControlSequence,
        negative_controls: ControlSequence,
        preserved: Array,
    ) -> SamplingTrace:
        predictor = Predictor(network, variables, controls, negative_controls)
        key = jax.random.wrap_key_data(key_data)
        if isinstance(sampler, FunctionSampler):
            return decode_with_function(predictor, sampler, key, preserved, scale)
        return decode_pnag(predictor, sampler, key, preserved, has_control(controls), scale)

    controls = network.pack_controls(inputs), network.pack_negative_controls(inputs)
    return jax.vmap(sample_example)(inputs.keys, *controls, inputs.preserved)


@partial(jax.jit, static_argnums=(0, 1))
def sample_batch(
    network: UfcBert,
    sampler: AnySampler,
    variables: PyTree,
    guidance_scale: float,
    inputs: SamplerInputs,
) -> SamplingTrace:
    """Shards `inputs` over the local devices, each of which runs its own loop."""

    def sample_shard(replicated: tuple[PyTree, Array], shard: SamplerInputs) -> SamplingTrace:
        variables, guidance_scale = replicated
        return sample_on_device(network, sampler, variables, shard, guidance_scale)

    return map_over_devices(sample_shard)((variables, guidance_scale), inputs)


def compute_max_batch_size(network: StageTwoNetwork, sampler: AnySampler | None = None) -> int:
    """Returns how many examples fit in `MAX_ACTIVATION_SIZE`."""
    token_count = network.layout.target_length + network.layout.get_control_length(0)
    sequence_count = sampler.candidates * sampler.best_of if isinstance(sampler, Sampler) else 1
    return MAX_ACTIVATION_SIZE // (sequence_count * token_count * network.transformer_config.width)


def sample_in_batches(
    network: UfcBert, sampler: AnySampler, variables: PyTree, inputs: SamplerInputs
) -> Iterator[SamplingTrace]:
    """Samples any number of examples, and yields the traces one batch at a time."""
    # Only whether guidance is on is static, so that another scale needs no recompilation.
    static_sampler = dataclasses.replace(sampler, guidance=float(sampler.guidance > 0))
    batch_fn = partial(sample_batch, network, static_sampler, variables, float(sampler.guidance))
    return iterate_batched(
        batch_fn, inputs.trim_padding(), compute_max_batch_size(network, sampler)
    )


def sample_all(
    network: UfcBert, sampler: AnySampler, variables: PyTree, inputs: SamplerInputs
) -> SamplingTrace:
    return concatenate_batches(sample_in_batches(network, sampler, variables, inputs))
