"""Runs indexing tasks in parallel and across hosts, skipping those that have finished."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from ufc_jax.console import make_progress_bar
from ufc_jax.filesystem import list_directory

log = logging.getLogger(__name__)

MAX_PROCESSES = 32
LOG_INTERVAL_SECONDS = 30  # when there is no progress bar


class HostGroup:
    """The hosts that build an index together. This base class is a single host, without JAX."""

    index, count = 0, 1

    def run_on_all(self, task_fn: Callable[[], object]) -> None:
        """Runs `task_fn` on every host, then synchronizes. A `UserError` is raised on all."""
        task_fn()

    def run_on_primary(self, function: Callable[[], object]) -> None:
        self.run_on_all(lambda: self.index or function())

    def broadcast_text(self, text: str) -> str:
        """Returns the primary host's `text`, which must have the same length on every host."""
        return text

    def wait_for_files(self, paths: Sequence[Path]) -> None:
        """Blocks until every host sees those of `paths` that any host has written."""


def make_executor(use_processes: bool, thread_count: int) -> Executor:
    core_count = os.process_cpu_count() or 1
    if not use_processes or core_count == 1:
        return ThreadPoolExecutor(thread_count)
    # `multiprocessing` would import the user's script again, or fork JAX's threads.
    from loky import ProcessPoolExecutor

    return ProcessPoolExecutor(min(core_count, MAX_PROCESSES))


def run_tasks(
    label: str,
    run_task: Callable[[int], object],
    output_paths: Sequence[Path],
    hosts: HostGroup,
    use_processes: bool,
    thread_count: int = 1,
) -> None:
    """Calls `run_task(i)` on one of `hosts` for each `output_paths[i]` that does not exist yet."""

    def run_local_tasks() -> None:
        assigned = range(hosts.index, len(output_paths), hosts.count)
        existing = {*list_directory(output_paths[0].parent)} if output_paths else ()
        pending = [i for i in assigned if output_paths[i].name not in existing]
        done_count, log_time = len(assigned) - len(pending), time.monotonic()
        bar = make_progress_bar(
            None, label, not hosts.index, initial=done_count, total=len(assigned), unit="part",
            delay=1, leave=False,
        )  # fmt: skip
        with make_executor(use_processes, thread_count) as executor, bar:
            futures = [executor.submit(run_task, i) for i in pending]
            try:
                for count, future in enumerate(futures, done_count + 1):
                    future.result()  # in order, so that the first error is deterministic
                    bar.update()
                    if bar.disable and time.monotonic() - log_time > LOG_INTERVAL_SECONDS:
                        log.info("data: %s, %d of %d parts", label, count, len(assigned))
                        log_time = time.monotonic()
            finally:
                for future in futures:
                    future.cancel()

    hosts.run_on_all(run_local_tasks)
    hosts.wait_for_files(output_paths)
