"""Lowers the paper-size programs for a TPU pod, which needs no TPU."""

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

from tests.helpers import format_flags, make_untrained_stage
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.parallel.mesh import BATCH_SHARDED, MESH_AXES, REPLICATED
from ufc_jax.parallel.sharding import make_abstract_arrays
from ufc_jax.pipeline.configs import load_config
from ufc_jax.training.programs import get_abstract_state, trace_step
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sampling.batch_sampling import sample_batch
from ufc_jax.ufc_bert.sampling.samplers import Sampler
from ufc_jax.ufc_bert.sequence import make_sequence_spec
from ufc_jax.vqgan.config import VqganConfig

pytestmark = pytest.mark.accelerators

MESH = AbstractMesh(
    (2, 32), MESH_AXES, (AxisType.Auto,) * 2, abstract_device=AbstractDevice("TPU v5", 2, "tpu")
)
SPLASH_KERNEL_CALL = "tpu_custom_call"


def lower_for_tpu(traced):
    with jax.sharding.use_abstract_mesh(MESH):
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 64" in text
    return text


@pytest.mark.parametrize(
    ("config", "stage", "settings"),
    [
        ("m2c", "vqgan", {}),
        ("m2c", "ufc_bert", {}),
        ("m2c", "autoregressive", {"ufc_bert.network.layers": 2}),
        ("dmgan", "dmgan", {"dmgan.batch_size": 64, "dmgan.damsm_weight": 0}),  # no Inception
    ],
)
def test_train_step_lowers(config, stage, settings):
    config = load_config(config, format_flags(settings))
    init_fn, step_fn, batch = make_untrained_stage(stage, config).program(config)
    abstract_state = get_abstract_state(init_fn, "average_share" in config[stage], MESH)
    text = lower_for_tpu(trace_step(step_fn, abstract_state, batch, MESH))
    assert (SPLASH_KERNEL_CALL in text) == (stage in ("ufc_bert", "autoregressive"))


def test_pnag_lowers():
    config = load_config("m2c", [])
    network = UfcBert.from_config(
        config, make_sequence_spec(config, VqganConfig.from_settings(config.vqgan.network), 32_000)
    )
    variables = {"params": jax.eval_shape(network.init_params, jax.random.key(0))}
    inputs = SamplerInputs.from_tokens(
        network.layout, TokenBatch(None, np.zeros((64, 50), np.int32))
    )
    shardings = NamedSharding(MESH, REPLICATED), NamedSharding(MESH, BATCH_SHARDED)
    variables, inputs = make_abstract_arrays((variables, inputs), shardings)
    with jax.sharding.use_abstract_mesh(MESH):
        traced = sample_batch.trace(network, Sampler(), variables, 1.0, inputs)
    assert "stablehlo.while" in (text := lower_for_tpu(traced)) and SPLASH_KERNEL_CALL in text
    assert traced.out_info.codes.shape == (64, 10, 256)
