"""The command line: python -m ufc_jax.main [COMMAND] FLAGS."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import ufc_jax
from ufc_jax.caches import keep_compiled_programs
from ufc_jax.commands import evaluate, export, generate, inspect, parse, plan, score, serve, train
from ufc_jax.console import show_log_messages
from ufc_jax.errors import Stopped, UserError, convert_io_errors
from ufc_jax.memory import keep_freed_memory
from ufc_jax.settings.registry import run_source

# Each module imports JAX only inside `run`, so that --help is fast.
COMMANDS = {
    "train": train,
    "plan": plan,
    "generate": generate,
    "inspect": inspect,
    "evaluate": evaluate,
    "score": score,
    "parse": parse,
    "export": export,
    "serve": serve,
}


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    if argv and argv[0].startswith("--") and argv[0] not in ("--help", "--version"):
        argv = ["train", *argv]
    import_parser = _ArgumentParser(add_help=False, allow_abbrev=False)
    help_text = "a file or module that registers your extensions"
    import_parser.add_argument(
        "--import", action="append", dest="imports", metavar="FILE", help=help_text
    )
    for source in import_parser.parse_known_args(argv)[0].imports or ():  # extensions may add flags
        run_source(source)
    parser = _ArgumentParser(prog="ufc-jax", description="Controllable image synthesis in JAX.")
    version = ufc_jax.__version__ if "--version" in argv else ""  # reading it is slow
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary = command.__doc__
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, parents=[import_parser]
        )
        if name in argv[:1]:
            command.add_flags(subparser)
    args, overrides = parser.parse_known_args(argv or ["--help"])
    if overrides and "config" not in args:
        raise UserError(f"{args.command} has no flag {overrides[0]}.")
    args.overrides = overrides
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default `sys.argv[1:]`, and returns its exit status."""
    keep_freed_memory()
    try:
        args = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
        keep_compiled_programs()  # scans the cache, which --help and --version should not wait for
        with show_log_messages(), convert_io_errors():
            COMMANDS[args.command].run(args)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
