"""Compare two sets of images with the same metrics as `evaluate`."""

import argparse

from ufc_jax.commands.flags import check_writable
from ufc_jax.commands.reports import add_report_flags, collect_options, publish_report


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("real", help="a directory of real images, or data in any other layout")
    parser.add_argument(
        "generated", help="images with a real image's name are also compared in pairs"
    )
    parser.add_argument(
        "--captions", action="store_true", help="also score the match with captions"
    )
    add_report_flags(parser, "none")


def run(args: argparse.Namespace) -> None:
    from ufc_jax.evaluation.score import score

    if args.out:
        check_writable(args.out)
    publish_report(score(args.real, args.generated, **collect_options(args, "captions")), args.out)
