"""The exceptions that the command line reports without a traceback."""

import contextlib
import textwrap
from collections.abc import Iterator, Sequence


class UserError(ValueError):
    """An invalid argument, setting, file or environment. The message names the cause."""


class OutOfMemoryError(UserError):
    """A device could not allocate a buffer."""


class Stopped(Exception):
    """Training saved its state and stopped because the process received a signal.

    Args:
        message: Says which step was saved.
        signal: The signal's number, which is also stored as an attribute.
    """

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def raise_problems(problems: Sequence[str]) -> None:
    """Raises one `UserError` that lists all distinct `problems`, if there are any."""
    if len(problems := list(dict.fromkeys(problems))) > 1:
        raise UserError("\n- ".join([f"{len(problems)} problems:", *problems]))
    if problems:
        raise UserError(problems[0])


def make_divergence_error(stage_name: str, cause: str, step: int) -> UserError:
    return UserError(
        f"{stage_name}: {cause} at step {step}. Nothing was saved, so any earlier checkpoint is"
        f" intact. Try a new run with a lower {stage_name}.learning_rate."
    )


def find_root_cause(error: BaseException) -> BaseException:
    """Follows `__cause__` to its end, because Orbax wraps errors in a bare `Exception`."""
    return find_root_cause(error.__cause__) if error.__cause__ else error


def shorten_error(error: BaseException) -> str:
    return textwrap.shorten(str(error), 200)


@contextlib.contextmanager
def convert_io_errors() -> Iterator[None]:
    """Raises file system and Cloud Storage errors as `UserError`."""
    try:
        yield
    except OSError as error:
        cause = (
            "A file with this name already exists"
            if isinstance(error, FileExistsError)
            else error.strerror
        )
        raise UserError(f"{error.filename}: {cause}." if error.filename else error) from error
    except Exception as error:
        if not type(error).__module__.startswith(("gcsfs.", "google.auth.")):
            raise
        raise UserError(f"A request to the bucket failed: {shorten_error(error)}") from error


@contextlib.contextmanager
def convert_memory_errors(summary: str, advice: str) -> Iterator[None]:
    """Replaces XLA's long allocation report with an `OutOfMemoryError` of two lines."""
    try:
        yield
    except UserError:  # a full disk is also reported as RESOURCE_EXHAUSTED
        raise
    except (RuntimeError, ValueError) as error:  # JAX raises either
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise OutOfMemoryError(f"{summary}\n{advice}") from error
