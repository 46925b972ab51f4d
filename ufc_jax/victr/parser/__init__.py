"""Parses captions into scene graphs."""

from ufc_jax.victr.parser.parsing import parse_scenes

__all__ = ["parse_scenes"]
