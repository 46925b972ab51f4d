"""Compiles generation with `m2c` for GPUs that need not be present, and prints its costs.

python benchmarks/compiled.py 8xh100
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from ufc_jax.contracts.stage import Job
from ufc_jax.data.batches import make_blank_pixels
from ufc_jax.data.token_cache import TokenBatch
from ufc_jax.gans import gan
from ufc_jax.gans.stages import AttnGanStage, DmGanStage, GanStage, StackGanStage
from ufc_jax.parallel.batched_inference import get_device_batch_size, make_example_keys
from ufc_jax.parallel.mesh import BATCH_SHARDED, REPLICATED, make_mesh
from ufc_jax.parallel.sharding import make_abstract_arrays
from ufc_jax.pipeline.configs import load_config
from ufc_jax.training.planning.aot_topology import use_target_devices
from ufc_jax.training.planning.costs import COST_HEADINGS, ProgramCost
from ufc_jax.training.planning.flop_count import count_matmul_cost
from ufc_jax.ufc_bert import autoregressive
from ufc_jax.ufc_bert.inputs import SamplerInputs
from ufc_jax.ufc_bert.network import UfcBert
from ufc_jax.ufc_bert.sampling.batch_sampling import compute_max_batch_size, sample_batch
from ufc_jax.ufc_bert.sampling.samplers import SAMPLERS
from ufc_jax.ufc_bert.sequence import make_sequence_spec
from ufc_jax.vqgan import codec
from ufc_jax.vqgan.training import VqganTrainer


class Workload(NamedTuple):
    name: str
    run: Callable[[PyTree, PyTree], PyTree]  # of (weights, batch)
    weights: PyTree
    make_batch: Callable[[int], PyTree]
    max_batch_size: int


def iterate_ufc_bert_workloads() -> Iterator[Workload]:
    config, key = load_config("m2c"), jax.random.key(0)
    trainer = VqganTrainer.from_config(config)
    spec = make_sequence_spec(config, trainer.network.config, config.text.vocabulary)

    def make_inputs(count: int) -> SamplerInputs:
        return SamplerInputs.from_tokens(spec, TokenBatch(None, np.zeros((count, 32), np.int32)))

    def make_weights(network: PyTree) -> PyTree:
        return jax.eval_shape(lambda: network.make_variables(network.init_params(key), {}))

    network = UfcBert.from_config(config, spec)
    for name in ("pnag", "balanced"):
        sampler = SAMPLERS[name]
        run = partial(_sample, network, sampler)
        limit = compute_max_batch_size(network, sampler)
        yield Workload(f"`{name}`", run, make_weights(network), make_inputs, limit)

    network = autoregressive.Autoregressive.from_config(config, spec)
    run, limit = partial(autoregressive.sample_batch, network), compute_max_batch_size(network)
    yield Workload("The baseline", run, make_weights(network), make_inputs, limit)

    params = jax.eval_shape(trainer.init_state, key).params
    for name, function, make_batch in (
        ("Encoding", codec.encode_batch, lambda count: make_blank_pixels(count, (256, 256))),
        ("Decoding", codec.decode_batch, lambda count: np.zeros((count, *spec.grid), np.int32)),
    ):
        limit = codec.DEVICE_BATCH_PIXELS // 256**2
        yield Workload(name, partial(function, trainer.network), params, make_batch, limit)


def _sample(network: UfcBert, sampler: PyTree, weights: PyTree, batch: PyTree) -> PyTree:
    return sample_batch(network, sampler, weights, 1.0, batch)


def make_gan_workload(spec: type[GanStage]) -> Workload:
    stage = Job(config := load_config(spec.name), Path("untrained")).stage(spec)
    trainer, frozen = stage.make_abstract_trainer(config)
    return Workload(
        f"`{spec.name}`",
        lambda weights, batch: gan.generate_batch(trainer.gan, False, *weights, batch),
        (jax.eval_shape(stage.program(config).init, jax.random.key(0)).params, frozen),
        lambda n: (TokenBatch.make_absent(n, 0, config.text.length), make_example_keys(0, n)),
        gan.DEVICE_BATCH_PIXELS // 256**2,
    )


def print_costs(workload: Workload, mesh: Mesh) -> None:
    """Compiles `workload` for the largest batch that batched inference would pass to it."""
    batch_size = get_device_batch_size(workload.max_batch_size, "gpu")
    inputs = workload.weights, workload.make_batch(batch_size * mesh.size)
    shardings = NamedSharding(mesh, REPLICATED), NamedSharding(mesh, BATCH_SHARDED)
    traced = jax.jit(workload.run).trace(*make_abstract_arrays(inputs, shardings))
    flop_count = count_matmul_cost(traced, mesh.size).flops
    cells = ProgramCost.from_compiled(traced.lower().compile(), flop_count).format_cells()
    print(f"| {workload.name} | {batch_size} | {' | '.join(cells)} |", flush=True)


def main(topology: str) -> None:
    print(f"| Work | Images per device | {' | '.join(COST_HEADINGS)} |\n{'|---' * 6}|")
    with use_target_devices(topology) as (gpus, _):
        mesh = make_mesh(1, gpus)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            gans = map(make_gan_workload, (StackGanStage, AttnGanStage, DmGanStage))
            for workload in (*iterate_ufc_bert_workloads(), *gans):
                print_costs(workload, mesh)


if __name__ == "__main__":
    main(sys.argv[1])
