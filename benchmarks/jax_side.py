"""The JAX side of against_pytorch.py: the functions that the product itself runs."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree
from workloads import (
    CAPTION_LENGTH,
    CODE_COUNT,
    CONFIG,
    GRID,
    PROMPT_LENGTH,
    TARGET_LENGTH,
    Job,
    Size,
)

from ufc_jax.data.token_cache import TokenBatch, pad_sequences
from ufc_jax.nets.layers import cast_kernels
from ufc_jax.parallel import batched_inference, devices, sharding
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.training import peak_rates, programs
from ufc_jax.training.planning.flop_count import count_matmul_cost
from ufc_jax.training.schedule import LearningRateSchedule
from ufc_jax.training.train_step import StepConstants
from ufc_jax.ufc_bert import autoregressive
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import StageTwoNetwork, UfcBert
from ufc_jax.ufc_bert.sampling.batch_sampling import sample_all
from ufc_jax.ufc_bert.sampling.pnag import get_chosen_codes
from ufc_jax.ufc_bert.sampling.samplers import SAMPLERS, Sampler
from ufc_jax.ufc_bert.sequence import make_sequence_spec
from ufc_jax.ufc_bert.training import UfcBertTrainer
from ufc_jax.vqgan.codec import Vqgan
from ufc_jax.vqgan.config import VqganConfig
from ufc_jax.vqgan.perceptual import make_perceptual_loss
from ufc_jax.vqgan.training import VqganTrainer

SEQUENCE_SPEC = make_sequence_spec(
    CONFIG, VqganConfig.from_settings(CONFIG.vqgan.network), CONFIG.text.vocabulary
)

rng, get_peak_memory = np.random.default_rng(0), devices.get_peak_memory


def describe_versions() -> str:
    return f"JAX {jax.__version__}, on {jax.devices()[0].device_kind}"


def _make_random_weights(shapes: PyTree) -> PyTree:
    """With the variance of PyTorch's initialization, since a GPU's speed depends on the values."""

    def make_array(shape: tuple[int, ...]) -> np.ndarray:
        fan_in = np.prod(shape[:-1], dtype=np.float32)
        return (2 * rng.random(shape, np.float32) - 1) / np.sqrt(fan_in)

    return jax.tree.map(lambda x: make_array(x.shape), shapes)


def _make_network(network_type: type[StageTwoNetwork], size: Size) -> PyTree:
    CONFIG.ufc_bert.network.update(layers=size.layers, width=size.width)
    return network_type.from_config(CONFIG, SEQUENCE_SPEC)


def _make_variables(network: StageTwoNetwork) -> PyTree:
    params = _make_random_weights(jax.eval_shape(network.init_params, jax.random.key(0)))
    return batched_inference.replicate_on_local_devices(
        {"params": cast_kernels(params, network.dtype)}
    )


def _make_text(count: int, length: int) -> np.ndarray:
    return pad_sequences(
        rng.integers(CONFIG.text.vocabulary, size=(count, length)), SEQUENCE_SPEC.text_length
    )


def _make_inputs(size: Size) -> SamplerInputs:
    return SamplerInputs.from_tokens(
        SEQUENCE_SPEC, TokenBatch(None, _make_text(size.batch_size, PROMPT_LENGTH))
    )


def make_sampling_job(sampler: Sampler, size: Size) -> Job:
    if sampler.patience:  # it still tests for an early stop, but runs every iteration
        sampler = dataclasses.replace(sampler, patience=sampler.iterations)
    network, inputs = _make_network(UfcBert, size), _make_inputs(size)
    variables = _make_variables(network)
    return lambda: get_chosen_codes(sample_all(network, sampler, variables, inputs))


def make_autoregressive_job(size: Size) -> Job:
    network, inputs = _make_network(autoregressive.Autoregressive, size), _make_inputs(size)
    variables = _make_variables(network)
    return lambda: [*autoregressive.sample_in_batches(network, variables, inputs)]


def _make_vqgan_trainer(size: Size) -> VqganTrainer:
    CONFIG.vqgan.network.update(widths=size.vqgan_widths, blocks=size.vqgan_blocks)
    return VqganTrainer.from_config(CONFIG)


def make_decode_job(size: Size) -> Job:
    network = _make_vqgan_trainer(size).network
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 16, 16, 3)))
    codes = rng.integers(CODE_COUNT, size=(size.batch_size, *GRID))
    return partial(Vqgan(network, _make_random_weights(shapes["params"])).decode, codes)


def _make_step_job(stage: str, init: programs.InitFn, step: Partial, batch: PyTree) -> Job:
    """The job returns the seconds that its FLOPs, without padding, would take at the peak rate."""
    stage_config = CONFIG[stage]
    mesh = make_mesh(1, jax.devices()[:1])  # the peer also uses one device
    ema_fraction = np.float32(stage_config.get("average_share", 0))
    shapes = programs.get_abstract_state(init, bool(ema_fraction), mesh)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    state = state._replace(step=state.step + 1, params=_make_random_weights(shapes.params))
    if "critic" in state.aux:
        state.aux["critic"] = _make_random_weights(state.aux["critic"])
    if "bank" in state.aux:
        state.aux["bank"] |= {"codes": batch.codes[::-1], "text": batch.text[::-1]}
    constants = StepConstants(
        np.uint32(0), ema_fraction, LearningRateSchedule.from_config(stage_config)
    )
    state, step, *inputs = sharding.replicate_arrays(
        (state, step, batch, np.zeros(1, np.int32), constants), mesh
    )
    traced = programs.trace_step(step, shapes, batch, mesh)
    compiled, flop_count = programs.compile_step(traced, mesh), count_matmul_cost(traced, 1).flops
    peak_flops = peak_rates.get_peak_flops(mesh.devices.flat[0].device_kind)

    def run_step() -> float:
        nonlocal state
        state, scalars, _ = compiled(step, state, *inputs)
        scalars = jax.device_get(scalars)
        padding = scalars["padding"].total if "padding" in scalars else 0
        return float(flop_count * (1 - padding) / peak_flops)

    return run_step


def make_train_step_job(size: Size) -> Job:
    """A step that takes its fidelity negatives from the bank, as 15 of every 16 do."""
    CONFIG.ufc_bert.update(batch_size=size.batch_size, accumulate=size.microbatch_count)
    trainer = UfcBertTrainer.from_config(
        CONFIG, _make_network(UfcBert, size), np.array([CAPTION_LENGTH])
    )
    codes = rng.integers(CODE_COUNT, size=(size.batch_size, TARGET_LENGTH), dtype=np.int32)
    batch = TokenBatch(codes, _make_text(size.batch_size, CAPTION_LENGTH))
    return _make_step_job(
        "ufc_bert", trainer.init_state, Partial(partial(trainer.train_step, True), {}), batch
    )


def make_vqgan_step_job(size: Size) -> Job:
    trainer = _make_vqgan_trainer(size)
    lpips = _make_random_weights(make_perceptual_loss(CONFIG.vqgan, abstract_weights=True))
    images = rng.integers(256, size=size.image_shape, dtype=np.uint8)
    return _make_step_job(
        "vqgan", trainer.init_state, Partial(partial(trainer.train_step, True), lpips), images
    )


JOB_FACTORIES: dict[str, Callable[[Size], Job]] = {
    **{name: partial(make_sampling_job, sampler) for name, sampler in SAMPLERS.items()},
    "autoregressive": make_autoregressive_job,
    "decode": make_decode_job,
    "vqgan_step": make_vqgan_step_job,
    "train_step": make_train_step_job,
}
