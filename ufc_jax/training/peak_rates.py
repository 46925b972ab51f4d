"""A device's peak FLOP rate and memory bandwidth."""

import time
import timeit
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ufc_jax import host
from ufc_jax.nets.layers import get_operand_dtype


class PeakRates(NamedTuple):
    flops: float  # per second, in dense bfloat16 matmuls
    bandwidth: float  # of device memory, in bytes per second


# From the manufacturers' data sheets. Any other device is measured.
PEAK_RATES = {
    "NVIDIA H200": PeakRates(989e12, 4.8e12),
    "NVIDIA H100 80GB HBM3": PeakRates(989e12, 3.35e12),
    "NVIDIA H100 PCIe": PeakRates(756e12, 2e12),
    "NVIDIA A100-SXM4-80GB": PeakRates(312e12, 2.039e12),
    "NVIDIA A100-SXM4-40GB": PeakRates(312e12, 1.555e12),
    "NVIDIA GeForce RTX 4090": PeakRates(165e12, 1.008e12),
    "TPU v4": PeakRates(275e12, 1.2e12),
    "TPU v5 lite": PeakRates(197e12, 0.819e12),
    "TPU v5": PeakRates(459e12, 2.765e12),
    "TPU v6 lite": PeakRates(918e12, 1.64e12),
}


def _measure_seconds(device_kind: str, jitted_fn: jax.stages.Wrapped, *args: jax.Array) -> float:
    """Times one call. A CPU is timed in CPU seconds per core, which exclude other processes."""
    clock = time.process_time if device_kind == "cpu" else time.perf_counter
    timer = timeit.Timer(lambda: jitted_fn(*args).block_until_ready(), timer=clock)
    timer.timeit(1)  # the first call compiles
    call_count, seconds = timer.autorange()
    return seconds / call_count / (host.count_cores() if device_kind == "cpu" else 1)


@cache
def get_peak_flops(device_kind: str) -> float:
    if device_kind in PEAK_RATES:
        return PEAK_RATES[device_kind].flops
    size = 1024 if device_kind == "cpu" else 8192
    x = jnp.ones((size, size), get_operand_dtype("bfloat16"))
    matmul = jax.jit(partial(jnp.matmul, preferred_element_type=jnp.float32))
    return 2 * size**3 / _measure_seconds(device_kind, matmul, x, x)


@cache
def get_peak_bandwidth(device_kind: str) -> float:
    if device_kind in PEAK_RATES:
        return PEAK_RATES[device_kind].bandwidth
    x = jnp.ones(2**26)
    return 2 * x.nbytes / _measure_seconds(device_kind, jax.jit(jnp.negative), x)
