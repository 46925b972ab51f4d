"""Serve the studio, a web page for generating images with the model's controls."""

import argparse
import importlib.util

from ufc_jax.commands.flags import add_model_flags, check_writable, parse_local_path
from ufc_jax.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--port", type=int, default=7860, help="(default: %(default)s)")
    parser.add_argument(
        "--host", default="127.0.0.1", help="(default: %(default)s). The page has no login."
    )
    parser.add_argument(
        "--out",
        type=parse_local_path,
        default="pictures",
        help="the output directory (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "python_multipart", "uvicorn"))):
        raise UserError("serve needs the studio extra: pip install '.[studio]'")

    from ufc_jax.studio.server import serve_until_stopped

    check_writable(args.out)
    serve_until_stopped(args.model, args.out, args.host, args.port, args.step)
