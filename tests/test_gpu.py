"""Compiles the programs for eight H100s, which needs XLA's GPU compiler but no GPU."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding

from tests.helpers import format_flags, make_untrained_stage
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.nets import cudnn
from ufc_jax.parallel.mesh import BATCH_SHARDED, REPLICATED, make_mesh
from ufc_jax.parallel.sharding import make_abstract_arrays
from ufc_jax.pipeline.configs import load_config
from ufc_jax.pipeline.planning import plan_stage_memory
from ufc_jax.training.planning.aot_topology import use_target_devices
from ufc_jax.training.planning.memory_traffic import count_memory_traffic
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sampling.batch_sampling import sample_batch
from ufc_jax.ufc_bert.sampling.samplers import Sampler

CUDA_PLUGIN_DIRECTORY = Path(sys.prefix, "cuda")  # installed by `make test-accelerators`
TWO_LAYERS = {"ufc_bert.network.layers": 2, "text.vocabulary": 1000}
STAGE_CONFIGS = {  # each batch's activations are far larger than the parameters
    "ufc_bert": ("m2c", TWO_LAYERS),
    "autoregressive": ("m2c", TWO_LAYERS),
    "vqgan": ("smoke", {"vqgan.batch_size": 1024}),
    "dmgan": ("dmgan_small", {"dmgan.batch_size": 256, "dmgan.damsm_weight": 0}),
}
REMAT = {"ufc_bert.network.layers": 6, "ufc_bert.remat": True, "ufc_bert.fidelity_weight": 0}


def summarize_program(compiled, params):
    return {
        "collective_bytes": count_memory_traffic(compiled.as_text()).collective_bytes,
        "param_count": sum(x.size for x in jax.tree.leaves(params)),
    }


def list_cudnn_calls(traced):
    """cuDNN's kernels need a driver to compile, so they are lowered, and counted in the jaxpr."""

    def iterate_calls(jaxpr):
        for equation in jaxpr.eqns:
            yield from re.findall(r"dot_product_attention_(fwd|bwd)", equation.primitive.name)
            for body in jaxprs_in_params(equation.params):
                yield from iterate_calls(body)

    assert "__cudnn$fmhaSoftmax" in traced.lower().as_text()
    return sorted(iterate_calls(traced.jaxpr.jaxpr))


def make_sampling_arguments(mesh):
    config = load_config("m2c", format_flags(TWO_LAYERS))
    layout = make_untrained_stage("ufc_bert", config).make_sequence_spec(1000)
    network = UfcBert.from_config(config, layout)
    variables = {"params": jax.eval_shape(network.init_params, jax.random.key(0))}
    inputs = SamplerInputs.from_tokens(layout, TokenBatch(None, np.zeros((16, 16), np.int32)))
    shardings = NamedSharding(mesh, REPLICATED), NamedSharding(mesh, BATCH_SHARDED)
    variables, inputs = make_abstract_arrays((variables, inputs), shardings)
    return network, Sampler(best_of=2, guidance=1.0), variables, 1.0, inputs


def print_program_summaries():
    """Runs in a subprocess, since the CUDA plugin must be on the path when JAX starts."""

    def plan_stage(name, config_name, settings):
        stage = make_untrained_stage(name, load_config(config_name, format_flags(settings)))
        return plan_stage_memory(stage, mesh, memory_limit)

    with use_target_devices("8xh100") as (gpus, memory_limit):
        mesh = make_mesh(0, gpus)
        plans = {name: plan_stage(name, *config) for name, config in STAGE_CONFIGS.items()}
        summaries = {"remat_bytes": plan_stage("ufc_bert", "m2c", REMAT).required_bytes}
        for name, plan in plans.items():
            state = plan.abstract_state
            discriminators = state.aux.get("critic") or state.aux.get("critics")
            summaries[name] = summarize_program(plan.compiled, (state.params, 2 * [discriminators]))
        arguments = make_sampling_arguments(mesh)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            summaries["sampling"] = summarize_program(sample_batch.lower(*arguments).compile(), {})

    # Outside that block, cuDNN's own kernel is traced. These two functions would query the CPU.
    cudnn.get_compute_capability = lambda: 9
    fused_attention_stablehlo.check_compute_capability = lambda _: True
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        summaries["sampling"]["attention"] = list_cudnn_calls(sample_batch.trace(*arguments))
        for name in ("ufc_bert", "autoregressive"):
            summaries[name]["attention"] = list_cudnn_calls(dataclasses.replace(plans[name]).traced)
    print(json.dumps(summaries))


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def summaries():
    code = "from tests import test_gpu; test_gpu.print_program_summaries()"
    output = run_python("-c", code, PYTHONPATH=str(CUDA_PLUGIN_DIRECTORY))
    return json.loads(output.splitlines()[-1])


@pytest.mark.accelerators
@pytest.mark.parametrize("stage", STAGE_CONFIGS)
def test_collectives_carry_only_parameters_and_gradients(summaries, stage):
    """Each is sent once, in at most float32. A GAN's step reads its discriminators twice."""
    summary = summaries[stage]
    assert 0 < summary["collective_bytes"] < 1.2 * (4 + 4) * summary["param_count"]


@pytest.mark.accelerators
@pytest.mark.parametrize(("stage", "forward_pass_count"), [("ufc_bert", 2), ("autoregressive", 1)])
def test_attention_is_fused_in_both_passes_of_each_layer(summaries, stage, forward_pass_count):
    """UFC-BERT's second forward pass generates its negatives."""
    assert summaries[stage]["attention"] == 2 * ["bwd"] + 2 * forward_pass_count * ["fwd"]


@pytest.mark.accelerators
def test_sampling_has_fused_attention_and_no_collectives(summaries):
    assert summaries["sampling"]["collective_bytes"] == 0
    # Per layer: the first iteration, two calls in the loop, and the best-of selection.
    assert len(summaries["sampling"]["attention"]) == 2 * 4


@pytest.mark.accelerators
def test_remat_needs_far_less_memory_than_all_activations(summaries):
    layer_bytes = 80 * 304 * 16 * 1024 * 2  # sequences x tokens x the matmuls' bfloat16 inputs
    assert summaries["remat_bytes"] < 0.6 * 6 * layer_bytes


@pytest.mark.peers
def test_the_gpu_check_runs_at_a_tiny_size():
    tables = run_python("benchmarks/gpu_check.py", "--tiny")
    rows = {x[0]: x[1:] for x in (line.strip("| ").split(" | ") for line in tables.splitlines())}
    assert float(rows["Attention, padded (splash, interpreted)"][0]) < 0.03
    assert all(float(rows[f"`{stage}`"][0].replace(",", "")) > 0 for stage in ("vqgan", "ufc_bert"))
    for workload in ("pnag", "balanced", "autoregressive", "decode", "vqgan_step", "train_step"):
        assert all(float(cell.replace(",", "")) > 0 for cell in rows[f"`{workload}`"][:3])


def test_the_gpu_check_fails_on_a_wrong_kernel_and_reports_missed_goals(monkeypatch):
    monkeypatch.syspath_prepend("benchmarks")
    import gpu_check

    summary = {"pnag, batch 1": {"milliseconds": 31.0, "ratio": 1.2}}
    assert [row[-1] for row in gpu_check.compare_with_goals(summary)] == [False, True]
    for error in ("0.5", "NaN"):
        monkeypatch.setattr(gpu_check, "run_python", lambda _, x=error: [f'{{"Attention": {x}}}'])
        with pytest.raises(SystemExit, match="differ from plain arithmetic: Attention"):
            gpu_check.check_kernels(tiny=True)
