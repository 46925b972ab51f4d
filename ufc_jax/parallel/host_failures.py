"""Terminates all hosts when one fails. Otherwise they would block in a collective for minutes."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax._src.distributed import global_state

from ufc_jax.errors import Stopped

FAILURES_KEY = "ufc_jax/failures"  # in the coordinator's key-value store
POLL_SECONDS = 1
EXIT_TIMEOUT_SECONDS = 5  # for the orderly shutdown that follows when all hosts fail together


def _exit_after_timeout() -> None:
    time.sleep(EXIT_TIMEOUT_SECONDS)
    os._exit(1)


def _poll_for_failures(client: Any, is_finished: threading.Event) -> None:
    while not is_finished.wait(POLL_SECONDS):
        failures = client.key_value_dir_get(FAILURES_KEY)
        if failures and not is_finished.wait(POLL_SECONDS):
            print(f"error: {failures[0][1]}", file=sys.stderr, flush=True)
            _exit_after_timeout()


@contextlib.contextmanager
def exit_on_any_failure() -> Iterator[None]:
    """If the block raises an error on one host, all hosts print it and exit within seconds."""
    client, is_finished = global_state.client, threading.Event()
    assert client, "initialize_distributed must be called first."
    watcher = threading.Thread(target=_poll_for_failures, args=(client, is_finished), daemon=True)
    watcher.start()
    try:
        yield
    except Stopped:  # every host stops at the same step
        raise
    except Exception as error:
        threading.Thread(target=_exit_after_timeout, daemon=True).start()
        index = jax.process_index()
        client.key_value_set(f"{FAILURES_KEY}/{index}", f"Host {index} failed: {error}")
        raise
    finally:
        is_finished.set()
