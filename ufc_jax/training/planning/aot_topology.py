"""GPU topologies for ahead-of-time compilation, so that a run can be planned without GPUs."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array

from ufc_jax.errors import UserError
from ufc_jax.nets import cudnn
from ufc_jax.parallel import devices
from ufc_jax.training.peak_rates import PEAK_RATES

JAX_MEMORY_FRACTION = 0.75  # the default of XLA_PYTHON_CLIENT_MEM_FRACTION
KIB, MIB = 2**10, 2**20


class GpuSpec(NamedTuple):
    device_kind: str
    compute_capability: tuple[int, int]
    memory_bytes: int
    multiprocessor_count: int
    float32_lanes: int  # this and the next two are per multiprocessor
    max_threads: int
    shared_memory_bytes: int
    l2_cache_bytes: int
    clock_ghz: float


GPU_SPECS = {
    "h100": GpuSpec(
        "NVIDIA H100 80GB HBM3", (9, 0), 80_995 * MIB, 132, 128, 2048, 228 * KIB, 50 * MIB, 1.98
    ),
    "a100": GpuSpec(
        "NVIDIA A100-SXM4-80GB", (8, 0), 80_995 * MIB, 108, 64, 2048, 164 * KIB, 40 * MIB, 1.41
    ),
    "rtx4090": GpuSpec(
        "NVIDIA GeForce RTX 4090", (8, 9), 24_000 * MIB, 128, 128, 1536, 100 * KIB, 72 * MIB, 2.52
    ),
}
GPU_ALIASES = {"24gb": "rtx4090", "4090": "rtx4090"}


def _format_target_config(spec: GpuSpec) -> str:
    """Returns XLA's GpuTargetConfigProto in text format."""
    fields = {
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*spec.compute_capability),
        "device_memory_size": spec.memory_bytes,
        "memory_bandwidth": int(PEAK_RATES[spec.device_kind].bandwidth),
        "l2_cache_size": spec.l2_cache_bytes,
        "clock_rate_ghz": spec.clock_ghz,
        "core_count": spec.multiprocessor_count,
        "fpus_per_core": spec.float32_lanes,
        "threads_per_core_limit": spec.max_threads,
        "shared_memory_per_core": spec.shared_memory_bytes,
        "shared_memory_per_block_optin": spec.shared_memory_bytes - KIB,
        # The rest are the same on every GPU.
        "shared_memory_per_block": 48 * KIB,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    device_info = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{spec.device_kind}"'
        f" gpu_device_info {{{device_info}}}"
        " dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    )


@jax.jit
def simulate_attention(q: Array, k: Array, v: Array) -> Array:
    q, k, v = barrier((q, k, v))
    return barrier(q + (k + v if q.shape == k.shape else (k + v).sum(1, keepdims=True)))


@jax.jit
def simulate_attention_gradient(*arrays: Array) -> tuple[Array, ...]:
    q, k, v, result, gradient = barrier(arrays)
    return barrier(tuple(x * result + gradient for x in (q, k, v)))


# cuDNN's attention needs a driver to compile. This stub reads, saves and writes the same arrays.
_attention_stub = jax.custom_vjp(simulate_attention)
_attention_stub.defvjp(
    lambda *qkv: (result := simulate_attention(*qkv), (*qkv, result)),
    lambda residuals, gradient: simulate_attention_gradient(*residuals, gradient),
)


@contextlib.contextmanager
def use_target_devices(topology: str | None) -> Iterator[tuple[list[jax.Device], int]]:
    """Yields the devices to compile for, and the bytes that JAX can allocate on each.

    Args:
        topology: GPUs that need not be present, such as "8xh100". JAX must not have used a device
            yet, and the process computes on the CPU from then on. Trace inside the block, in the
            calling thread. None selects the real devices.
    """
    if not topology:
        devices.reject_cpu_fallback()
        yield jax.devices(), devices.get_memory_limit()
        return
    match = re.fullmatch(r"(?:([1-9]\d{0,3})x)?(\w+)", topology.lower())
    if not match or not (spec := GPU_SPECS.get(GPU_ALIASES.get(match[2], match[2]))):
        raise UserError(
            f"Unknown devices {topology!r}. They are named like 8xh100, with a GPU from"
            f" {', '.join(GPU_SPECS)}."
        )
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UserError("Planning for GPUs requires XLA's CUDA plugin. Run pip install '.[cuda]'.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # these programs can never be loaded
    device_grid, target = f"1x1x{match[1] or 1}", _format_target_config(spec)
    gpus = topologies.get_topology_desc(platform="cuda", target_config=target, topology=device_grid)
    with cudnn.compile_target(cudnn.CompileTarget(spec.compute_capability[0], _attention_stub)):
        yield gpus.devices, int(JAX_MEMORY_FRACTION * spec.memory_bytes)
