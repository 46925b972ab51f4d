"""Detects this machine's accelerator, cores and memory without importing JAX."""

import importlib.util
import os
from functools import cache
from pathlib import Path

DEVICE_FILES = Path("/dev")
CPU_INFO = Path("/proc/cpuinfo")
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
CGROUP_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def detect_accelerator() -> str:
    """Returns "GPU" or "TPU" if JAX should find one and the CPU was not requested, or else ""."""
    if "cpu" in (os.environ.get("JAX_PLATFORMS"), os.environ.get("JAX_PLATFORM_NAME")):
        return ""
    is_gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_gpu_hidden and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return "GPU"
    return "TPU" if importlib.util.find_spec("libtpu") else ""


@cache
def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 multiplication instructions."""
    return CPU_INFO.exists() and "bf16" in CPU_INFO.read_text()


def count_cores() -> float:
    """Returns the number of cores that this process's affinity and cgroup quota allow."""
    cores = os.process_cpu_count() or 1
    quota, period = (CGROUP_CPU_QUOTA.read_text() if CGROUP_CPU_QUOTA.exists() else "max 1").split()
    return cores if quota == "max" else min(cores, int(quota) / int(period))


def get_memory_bytes() -> int:
    """Returns the machine's physical memory, or the cgroup's limit if that is lower."""
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
    return physical_bytes if limit == "max" else min(physical_bytes, int(limit))
