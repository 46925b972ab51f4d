"""A compiled program's cost per device, and an estimate of its run time."""

from typing import NamedTuple

import jax

from ufc_jax.training.peak_rates import get_peak_bandwidth, get_peak_flops
from ufc_jax.training.planning.memory_traffic import count_memory_traffic
from ufc_jax.training.programs import get_required_memory

EFFICIENCY = 0.75  # the assumed fraction of the peak FLOP rate and of the peak memory bandwidth
DEVICES_PER_HOST = 8
INTRA_HOST_BANDWIDTH, INTER_HOST_BANDWIDTH = 200e9, 50e9  # bytes per second
COST_HEADINGS = ("Memory, GB", "TFLOP", "Kernel traffic, GB", "Collectives, GB")


class ProgramCost(NamedTuple):
    memory_bytes: float
    flops: float
    kernel_bytes: float
    collective_bytes: float

    @classmethod
    def from_compiled(cls, compiled: jax.stages.Compiled, flops: float) -> ProgramCost:
        traffic = count_memory_traffic(compiled.as_text() or "")
        return cls(get_required_memory(compiled), flops, *traffic)

    def format_cells(self) -> list[str]:
        """Returns a table cell for each of `COST_HEADINGS`."""
        values = (value / unit for value, unit in zip(self, (1e9, 1e12, 1e9, 1e9), strict=True))
        return [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" if x >= 1e-3 else "0" for x in values]

    def estimate_seconds(self, device_kind: str, device_count: int) -> float:
        """Assumes that arithmetic, memory traffic and communication do not overlap."""
        compute_seconds = self.flops / get_peak_flops(device_kind)
        memory_seconds = self.kernel_bytes / get_peak_bandwidth(device_kind)
        is_one_host = device_count <= DEVICES_PER_HOST
        bandwidth = INTRA_HOST_BANDWIDTH if is_one_host else INTER_HOST_BANDWIDTH
        # Doubled, because a reduce-scatter's result is far smaller than what it sends.
        sent_bytes = 2 * self.collective_bytes
        return (compute_seconds + memory_seconds) / EFFICIENCY + sent_bytes / bandwidth
