"""An export's model card, with the front matter that the Hugging Face Hub reads."""

import json
from collections.abc import Iterator

import jax
from jaxtyping import PyTree

from ufc_jax.filesystem import path_exists
from ufc_jax.pipeline.configs import collect_settings
from ufc_jax.pipeline.loading import format_usage
from ufc_jax.pipeline.stages import get_final_stage
from ufc_jax.storage.files import Record
from ufc_jax.storage.records import EVALUATION_DIRECTORY
from ufc_jax.storage.runs import Run

TEMPLATE = """\
---
library_name: ufc_jax
{task}tags: [jax, flax]
---

# {name}

{summary}

```python
import ufc_jax

{usage}
```

## Training

{data}

| Stage | Parameters | Steps |
|---|---|---|
{rows}

These settings differ from the defaults. `config.json` has all settings.

```
{settings}
```

## Evaluation

{evaluation}

## Data, license and limitations

The exporter does not know these, so the model's owner should state them here. A model repeats the
biases of its data and can reproduce its images. `text.model` and `graphs.json`, where present,
contain words from its captions.
"""
GENERATOR_USAGE = """\
model = ufc_jax.load("PATH")  # this directory, or hf://org/name
(image,) = model.generate("YOUR PROMPT")"""


def _format_changed_settings(records: dict[str, Record]) -> Iterator[str]:
    declared = collect_settings()
    values = {key: value for item in records.values() for key, value in item["settings"].items()}
    for key, value in values.items():
        text = json.dumps(value)
        if key not in declared or text != json.dumps(declared[key].default, default=str):
            yield f"{key} = {text}"


def _format_evaluation(run: Run, stage_name: str) -> str:
    """Returns the tables that `evaluate` wrote to the workdir, if they are for this step."""
    results_path = run.directory / EVALUATION_DIRECTORY / "results.json"
    method = json.loads(results_path.read_bytes())["method"] if path_exists(results_path) else {}
    if (method.get("stage"), method.get("step")) != (
        stage_name,
        run.get_record(stage_name)["step"],
    ):
        return "None is recorded for this step."
    markdown = (results_path.parent / "results.md").read_text(encoding="utf-8")
    table_lines = (line for line in markdown.splitlines() if line[:1] in "|")
    return "\n".join(
        [*table_lines, "On {pictures:,} images of the {split} split.".format(**method)]
    )


def render_model_card(run: Run, records: dict[str, Record], weights: dict[str, PyTree]) -> str:
    """Returns the README.md of an export, from its stages' `records` and `weights`."""
    config, stage_class = run.config, get_final_stage(run.config)
    summary = "It is a component of other models, and generates no images."
    if stage_class.model:
        names = (f"`{control.name}`" for control in stage_class.model.offers(config))
        size = f"{config.data.width}x{config.data.height}"
        summary = f"Generates {size} images. It takes {', '.join(['text', *names])}."
    if progress := run.describe_unfinished_stage(stage_class.name):
        summary += f" **Its training is unfinished:** {progress}"

    def format_row(name: str) -> str:
        parameter_count = sum(array.size for array in jax.tree.leaves(weights[name]))
        step = records[name]["step"]
        steps = f"{step:,} of {config[name].steps:,}" if step else "pretrained"
        origin = ", from another model" if records[name]["fine_tuned"] else ""
        return f"| `{name}` | {parameter_count:,} | {steps}{origin} |"

    split_sizes = run.run_record["pictures"]
    counts = ", ".join(f"{count:,} {split}" for split, count in split_sizes.items())
    return TEMPLATE.format(
        task="pipeline_tag: text-to-image\n" if stage_class.model else "",
        name=stage_class.get_title(config),
        summary=summary,
        usage=GENERATOR_USAGE if stage_class.model else format_usage(stage_class, "PATH"),
        data=f"Images in its data: {counts}." if counts else "Its data's size is not recorded.",
        rows="\n".join(map(format_row, records)),
        settings="\n".join(_format_changed_settings(records)),
        evaluation=_format_evaluation(run, stage_class.name),
    )
