"""The paper's figures."""

from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import Any, cast

from PIL import Image

from ufc_jax.contracts.model import Iteration, Model
from ufc_jax.data.dataset import Example, select_demo_examples
from ufc_jax.data.images import fit_image
from ufc_jax.settings.common import get_resize_options
from ufc_jax.ufc_bert.hook_types import Demo, DemoExample
from ufc_jax.visualization.image_grid import GridCell, make_sectioned_grid


def select_examples(
    model: Model, examples: Sequence[Example], captions: Sequence[str], count: int
) -> list[DemoExample]:
    return [
        DemoExample(
            example, caption, fit_image(example.image, *get_resize_options(model.config.data))
        )
        for caption, example in select_demo_examples(examples, captions, count)
    ]


def render_demos(model: Model, demos: Iterable[Demo], column_count: int) -> Image.Image:
    """Runs each demo as a batch of one, so that no other batch size is compiled."""
    sections: dict[str, list[GridCell]] = {}
    for title, prompt, values, inputs in demos:
        (image,) = model.generate(prompt, **values)
        label = f"→ {prompt or 'generated'}" if inputs else prompt
        sections.setdefault(title, []).extend(
            [*(GridCell(*x) for x in inputs), GridCell(image, label)]
        )
    return make_sectioned_grid([*sections.items()], max(column_count, 3))


def _combine_demos(demos: Sequence[Demo], prompt: str) -> Demo:
    """Merges each demo whose arguments are not taken by an earlier one."""
    values: dict = {}
    inputs: list = []
    for demo in demos:
        if values.keys().isdisjoint(demo.values):
            values |= demo.values
            inputs += demo.inputs
    return Demo("Combined with text", prompt, values, inputs)


def control_sheet(
    model: Model, examples: Sequence[Example], captions: Sequence[str] = (), columns: int = 8
) -> Image.Image:
    """Shows the model's controls alone and combined, as in the paper's Figure 3.

    Args:
        model: A UFC-BERT model.
        examples: The examples to take the controls' inputs from.
        captions: Prompts to show, which also select the examples. Defaults to a spread of them.
        columns: The number of images in a row.
    """
    selected = select_examples(model, examples, captions, 2 * columns)
    prompts = islice(cycle(captions or [x.caption for x in selected]), 2 * columns)
    demos = [Demo("Text", prompt, {"seed": seed}) for seed, prompt in enumerate(prompts)]
    combined, controls = [], cast(Any, model.controls.values())
    for index, example in enumerate(selected[: max(columns // 2, 1)]):
        single = [demo for x in controls if (demo := x.make_demo(model, example, selected[~index]))]
        demos += single
        combined.append(_combine_demos(single, example.caption))
    row_demo_count = max(columns // (len(combined[0].inputs) + 1), 1)
    return render_demos(model, demos + combined[:row_demo_count], columns)


def trace_sheet(trace: Sequence[Iteration]) -> Image.Image:
    """Shows each sampling step with the chosen one marked, as in the paper's Figure 6.

    Args:
        trace: The result of `Model.trace`.
    """
    cells = [
        GridCell(step.image, step.format_label(t), step.chosen) for t, step in enumerate(trace, 1)
    ]
    return make_sectioned_grid([("Each step", cells)], min(len(cells), 10))
