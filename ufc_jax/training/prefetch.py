"""Reads training batches in background threads, and shards them over the mesh."""

import collections
import contextlib
from collections.abc import Callable, Generator
from functools import partial

import numpy as np
from jaxtyping import PyTree

from ufc_jax.data.batches import map_with_prefetch
from ufc_jax.errors import UserError
from ufc_jax.parallel.sharding import make_global_batch
from ufc_jax.training.hooks.base import DATA_ERROR_SIGNAL, TrainingContext

PREFETCH_BATCH_COUNT = 8
STOP_LATENCY_STEPS = 2  # from one host's stop signal until all hosts stop

BatchFn = Callable[[int, np.ndarray], PyTree]


def prefetch_batches(batch_fn: BatchFn | None, context: TrainingContext) -> Generator[PyTree]:
    """Yields the batch of each remaining step.

    An unreadable batch sets the stop signal `STOP_LATENCY_STEPS` before that batch is needed, so
    that all hosts can save a checkpoint first.
    """

    def read_batch(step: int) -> PyTree:
        if batch_fn is None:
            return None
        batch_size = context.stage_config.batch_size
        return make_global_batch(context.mesh, batch_size, partial(batch_fn, step - 1))

    batches = map_with_prefetch(read_batch, context.steps, PREFETCH_BATCH_COUNT)
    buffered = collections.deque[PyTree]()
    with contextlib.closing(batches):
        try:
            for batch in batches:
                buffered.append(batch)
                if len(buffered) > STOP_LATENCY_STEPS:
                    yield buffered.popleft()
        except UserError as error:
            context.data_error, context.local_stop_signal = error, DATA_ERROR_SIGNAL
            yield from buffered
            raise  # reached only for one of the first batches, when there is nothing to save
    yield from buffered
