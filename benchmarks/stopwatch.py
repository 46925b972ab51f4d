"""Splits a process's time into importing, compiling and work. It imports no library itself."""

import builtins
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Span = tuple[float, float]


class Timing(NamedTuple):
    """The parts of a wall time, in seconds."""

    importing: float
    compiling: float  # with tracing, and reading the cache of compiled programs
    work: float


def _sum_span_lengths(spans: list[Span]) -> float:
    """Counts overlapping and nested spans once."""
    total, covered_until = 0.0, 0.0
    for start, end in sorted(spans):
        total, covered_until = (
            total + max(end - max(start, covered_until), 0),
            max(covered_until, end),
        )
    return total


class Stopwatch:
    def __init__(self) -> None:
        self.imports: list[Span] = []
        self.compilations: list[Span] = []
        self.is_importing = self.is_listening = False
        self.original_import, builtins.__import__ = builtins.__import__, self._time_import

    def _time_import(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_importing or threading.current_thread() is not threading.main_thread():
            return self.original_import(*args, **kwargs)
        start_time, self.is_importing = time.time(), True
        try:
            return self.original_import(*args, **kwargs)
        finally:
            self.imports.append((start_time, time.time()))
            if "jax.monitoring" in sys.modules and not self.is_listening:
                sys.modules["jax.monitoring"].register_event_time_span_listener(self._record_event)
                self.is_listening = True
            self.is_importing = False

    def _record_event(self, name: str, start: float, end: float, **_: object) -> None:
        if name.startswith("/jax/core/compile/"):
            self.compilations.append((start, end))

    def measure_job(self, job: Callable[[], object]) -> Timing:
        self.imports, self.compilations, start_time = [], [], time.time()
        job()
        total, importing = time.time() - start_time, _sum_span_lengths(self.imports)
        overhead = _sum_span_lengths(self.imports + self.compilations)
        return Timing(importing, overhead - importing, total - overhead)
