"""Print a caption's scene graph as JSON, and draw it."""

import argparse
import json
from dataclasses import asdict

from ufc_jax.commands.flags import parse_local_path
from ufc_jax.errors import UserError
from ufc_jax.filesystem import path_exists


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", help="an English caption, in quotes")
    parser.add_argument(
        "--out", type=parse_local_path, metavar="FILE.png", help="a new file for a drawing"
    )


def run(args: argparse.Namespace) -> None:
    if args.out and args.out.suffix.lower() != ".png":
        raise UserError(f"--out takes a file name that ends in .png, not {args.out}.")
    if args.out and path_exists(args.out):
        raise UserError(f"{args.out} exists. Remove it, or give --out another name.")

    from ufc_jax import draw_scene, parse_scene

    scene = parse_scene(args.text)
    if args.out:
        drawing = draw_scene(scene)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with args.out.open("xb") as file:
            drawing.save(file, "PNG")
    fields = asdict(scene) | {"super_classes": scene.super_classes}
    lines = [f'  "{name}": {json.dumps(value)}' for name, value in fields.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
