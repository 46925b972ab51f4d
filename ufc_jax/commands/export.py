"""Write a run's model to a directory for sharing: weights, config, tokenizer and model card."""

import argparse

from ufc_jax.commands.flags import add_model_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--out", required=True, help="a new or empty directory")
    parser.add_argument(
        "--include-image-hashes",
        action="store_true",
        help="lets `evaluate` skip training images, but lets anyone test for membership",
    )
    parser.add_argument(
        "--include-rare-words",
        action="store_true",
        help="keep words that occur in only one caption, in a text model from an earlier release",
    )


def run(args: argparse.Namespace) -> None:
    from ufc_jax.pipeline.exporting import export

    export(args.model, args.out, args.step, args.include_image_hashes, args.include_rare_words)
    print(f"Saved in {args.out}. Before you share it, add its data and license to its README.md.")
