"""Writes docs/api.md from the docstrings of the public API: python -m tools.build_api_reference"""

import inspect
import pkgutil
import re
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ufc_jax

OUTPUT_PATH = Path(__file__).parents[1] / "docs/api.md"
HEADER = """\
# API reference

`python -m tools.build_api_reference` generates this page from the docstrings.
[The config reference](config.md) has the settings, and `--help` has each command's flags.
"""
# What the docs show beside the exports of `ufc_jax` and of its `config`, `figures` and `metrics`.
EXTRA_PATHS = """
    contracts.control.Control contracts.probe.ControlProbe
    contracts.model.Model contracts.stage.StageSpec
    caches.keep_compiled_programs memory.keep_freed_memory
    nets.layers.to_bytes nets.layers.to_unit_range
    settings.common.training_settings settings.rules.positive settings.rules.shaping
    text.model.TextModel text.stage.TextStage training.loop.Stage training.losses.minimise
    ufc_bert.controls.base.TransformerControl ufc_bert.conditions.Condition ufc_bert.network.UfcBert
    victr.embedding.look_up victr.parser.parse_scenes
"""


def iterate_public_objects() -> Iterator[tuple[str, Any]]:
    """Yields each public class and function with its import path, and after a class its methods."""
    modules = ufc_jax, ufc_jax.config, ufc_jax.figures, ufc_jax.metrics
    paths = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    for path in paths + [f"ufc_jax.{path}" for path in EXTRA_PATHS.split()]:
        target = pkgutil.resolve_name(path)
        if inspect.isclass(target) or inspect.isroutine(target):
            yield path, target
        for name in vars(target) if inspect.isclass(target) else ():
            method = getattr(target, name, None)
            is_method = inspect.isfunction(method) or inspect.ismethod(method)
            if is_method and method.__doc__ and not name.startswith("_"):
                yield f"{path}.{name}", method


def get_parameters(target: Any) -> list[inspect.Parameter]:
    """Returns the parameters that a caller passes: no `self`, and not Flax's `parent` or `name`."""
    if inspect.isclass(target) and issubclass(target, Exception):
        return []
    parameters = inspect.signature(target, annotation_format=Format.STRING).parameters
    excluded = ("self", "parent", "name") if "parent" in parameters else ("self",)
    return [x.replace(annotation=x.empty) for x in parameters.values() if x.name not in excluded]


def format_docstring(docstring: str) -> str:
    """Converts Google-style sections into Markdown lists."""

    def format_section(match: re.Match[str]) -> str:
        body = inspect.cleandoc(f"\n{match[2]}")
        if match[1] in ("Args", "Attributes", "Raises"):
            body = re.sub(r"^(\S.*?):(?=\s)", r"- `\1`:", body, flags=re.MULTILINE)
        return f"**{match[1]}**\n\n{body}\n"

    section = r"^(Args|Attributes|Returns|Yields|Raises):\n((?: .*\n)+)"
    return re.sub(section, format_section, f"{docstring}\n", flags=re.MULTILINE)


def build_page() -> str:
    sections = [HEADER]
    for path, target in iterate_public_objects():
        owner, _, name = path.rpartition(".")
        is_method = inspect.isclass(pkgutil.resolve_name(owner))
        heading = f"### `{owner.split('.')[-1]}.{name}`" if is_method else f"## `{path}`"
        signature = re.sub(r"=<.*?>+", "=...", str(inspect.Signature(get_parameters(target))))
        sections.append(f"{heading}\n\n```python\n{name}{signature}\n```\n")
        sections.append(format_docstring(inspect.getdoc(target) or ""))
    return "\n".join(sections)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_page(), encoding="utf-8")
