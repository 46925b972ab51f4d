"""Generate images from any combination of text and the model's other controls."""

import argparse
import sys
from typing import Any

from ufc_jax.commands.flags import add_model_flags, check_writable, parse_local_path
from ufc_jax.console import make_progress_bar


def add_flags(parser: argparse.ArgumentParser) -> None:
    from ufc_jax.pipeline.stages import collect_controls

    add_model_flags(parser)
    parser.add_argument("--out", required=True, type=parse_local_path, help="the output directory")
    text_group = parser.add_mutually_exclusive_group()
    text_group.add_argument("--text", help="the prompt")
    text_group.add_argument(
        "--prompts",
        type=parse_local_path,
        help="a file with one prompt per line, or a table of prompts and controls",
    )
    parser.add_argument("--num", type=int, default=1, help="images per prompt (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    control_group = parser.add_argument_group("controls, for the models that have them")
    for name, control in collect_controls().items():
        options: dict[str, Any] = {"action": "extend", "nargs": "+"} if control.max_count else {}
        help_text = f"{', '.join(map(str, control.choices))} {control.help}".strip()
        options |= {"metavar": control.flag.upper(), "help": help_text.replace("%", "%%")}
        control_group.add_argument(f"--{control.flag}", dest=name, **options)


def run(args: argparse.Namespace) -> None:
    from ufc_jax.commands.prompts import PromptBatch, add_error_location, read_prompts
    from ufc_jax.contracts.image_writer import ImageWriter
    from ufc_jax.pipeline.loading import load
    from ufc_jax.pipeline.stages import collect_controls

    controls = collect_controls()
    flag_values = {name: getattr(args, name) for name in (*controls, "num", "seed")}
    if args.prompts:
        batches = read_prompts(args.prompts, controls.values())
    else:
        batches = [PromptBatch([""], [args.text or ""], {})]
    model = load(args.model, args.step)
    with model.suppress_warnings():  # every row is validated before any image is generated
        requests = [batch.make_request(model, flag_values) for batch in batches]
    model.log_prompt_warnings([prompt for request in requests for prompt in request.prompts])
    check_writable(args.out)
    writer, image_count = ImageWriter(args.out), sum(map(len, requests))
    with make_progress_bar(None, "generating", total=image_count, unit="image", delay=1) as bar:
        for batch, request in zip(batches, requests, strict=True):
            with add_error_location(batch.location):
                for path in writer.write_images(model, request, model.stream(request)):
                    bar.write(str(path))
                    bar.update()
                    sys.stdout.flush()
