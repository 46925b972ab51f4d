"""Annotations that correct the FLOP and memory counters where shapes do not give the cost."""

import math
import re
from contextlib import AbstractContextManager

import jax


def scale_flops(factor: float) -> AbstractContextManager[None]:
    """Declares that operations in this scope do `factor` times the FLOPs their shapes imply."""
    return jax.named_scope(f"flop_scale_{factor:f}")


def set_expected_trip_count(count: int) -> AbstractContextManager[None]:
    """Declares that the `while_loop` traced in this scope usually runs `count` iterations."""
    return jax.named_scope(f"expected_trips_{count}")


def read_flop_scale(scope_names: str) -> float:
    return math.prod(map(float, re.findall(r"flop_scale_([\d.]+)", scope_names)))


def read_expected_trip_count(scope_names: str) -> int:
    """Returns the count declared by the innermost scope in `scope_names`, or 1 if it has none."""
    match = re.search(r"expected_trips_(\d+)(/while)?$", scope_names)
    return int(match[1]) if match else 1
