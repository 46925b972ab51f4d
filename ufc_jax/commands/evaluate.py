"""Measure a model's realism, its adherence to the controls, and its memorization."""

import argparse

from ufc_jax.commands.flags import add_model_flags, check_writable
from ufc_jax.commands.reports import add_report_flags, collect_options, publish_report
from ufc_jax.filesystem import is_bucket_path, to_path

OPTION_NAMES = ("data", "split", "samplers", "ablations", "guidance", "step", "seeds", "limit",
                "batch_size")  # fmt: skip


def add_flags(parser: argparse.ArgumentParser) -> None:
    from ufc_jax.pipeline.stages import list_matcher_names

    add_model_flags(parser, action="append")
    parser.epilog = "Repeat --model, or --step, to compare several."
    parser.add_argument("--data", help="(default: the data that it was trained on)")
    parser.add_argument("--split", help="(default: test if there is one, or else validation)")
    parser.add_argument("--samplers", nargs="+", help="(default: the model's choice)")
    parser.add_argument("--ablations", action="store_true", help="add Table 3")
    parser.add_argument("--guidance", nargs="+", type=float, help="guidance scales to sweep")
    for name in list_matcher_names():
        parser.add_argument(
            f"--{name}", help="another model, whose encoders also score R-precision"
        )
    parser.add_argument("--seeds", type=int, help="(default: 1)")
    parser.add_argument("--limit", type=int, help="the maximum image count (default: 30000)")
    parser.add_argument(
        "--batch-size", type=int, help="for timing (default: 64; 1 measures latency)"
    )
    add_report_flags(parser, "evaluation/ in a single run; otherwise none")


def run(args: argparse.Namespace) -> None:
    from ufc_jax.evaluation.evaluate import evaluate
    from ufc_jax.pipeline.stages import list_matcher_names
    from ufc_jax.storage.opening import is_workdir
    from ufc_jax.storage.records import EVALUATION_DIRECTORY

    options = collect_options(args, *OPTION_NAMES, *list_matcher_names())
    is_single_run = len(args.model) == 1 and len(args.step or ()) < 2 and is_workdir(args.model[0])
    default_directory = to_path(args.model[0]) / EVALUATION_DIRECTORY if is_single_run else None
    output_directory = args.out or default_directory
    if output_directory and not is_bucket_path(output_directory):
        check_writable(output_directory)
    publish_report(evaluate(args.model, **options), output_directory)
