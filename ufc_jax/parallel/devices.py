"""The accelerator check, and the devices' description and memory."""

import resource

import jax
from jax.sharding import Mesh

from ufc_jax import host
from ufc_jax.errors import UserError


def reject_cpu_fallback() -> None:
    """Raises `UserError` if JAX cannot use this machine's accelerator. JAX itself only warns."""
    kind = host.detect_accelerator()
    if kind and jax.default_backend() == "cpu" and jax.config.values["jax_platforms"] != "cpu":
        extra = "'.[cuda]', or '.[cuda12]' for a driver before 580" if kind == "GPU" else "'.[tpu]'"
        raise UserError(
            f"This machine has a {kind}, but JAX fell back to the CPU.\n"
            f"Run pip install {extra}. Or set JAX_PLATFORMS=cpu, to use the CPU deliberately."
        )


def describe_devices(mesh: Mesh, memory_limit: int) -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    kind = mesh.devices.flat[0].device_kind
    return f"{mesh.size} x {kind}{hosts}, with {memory_limit / 1e9:.0f} GB each"


def get_memory_limit() -> int:
    """Returns the bytes that JAX can allocate on each device."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or host.get_memory_bytes() // jax.local_device_count()


def get_peak_memory() -> int:
    """Returns the peak bytes in use on any local device, or on a CPU the process's peak RSS."""
    peaks = ((x.memory_stats() or {}).get("peak_bytes_in_use", 0) for x in jax.local_devices())
    return max(peaks) or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
