"""Log messages and progress bars, for a terminal, a log file or a notebook."""

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any

log = logging.getLogger("ufc_jax")


@contextlib.contextmanager
def show_log_messages() -> Iterator[None]:
    """Prints the package's log messages to stderr, unless its logger is already configured."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    if log.handlers or log.level:
        yield
        return
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [logging.StreamHandler()], False
    try:
        with logging_redirect_tqdm([log]):
            yield
    finally:
        log.setLevel(logging.NOTSET)
        log.handlers, log.propagate = [], True


def make_progress_bar(
    items: Iterable | None, label: str, is_enabled: bool = True, **options: Any
) -> Any:
    """Returns a tqdm progress bar, which is disabled unless the session is interactive."""
    from tqdm.auto import tqdm

    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(items, desc=label, disable=not (is_enabled and is_interactive), **options)
