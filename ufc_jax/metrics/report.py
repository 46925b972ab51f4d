"""The result of `evaluate` and `score`, and its Markdown and JSON formats."""

import dataclasses
import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from ufc_jax.metrics.estimates import average_estimates

Metrics = dict[str, float]
Table = dict[str, list[Metrics]]  # maps a row's name to its metrics for each seed

BIASED_METRICS = ("fid", "dinov2_frechet")  # biased upward, more so with fewer images
MIN_RELIABLE_IMAGE_COUNT = 5_000  # below it, the Markdown flags BIASED_METRICS


class ColumnFormat(NamedTuple):
    heading: str
    factor: int = 1  # multiplies the displayed value
    decimals: int = 3

    @property
    def is_higher_better(self) -> bool:
        return self.heading.endswith("↑")


COLUMNS = {
    "fid": ColumnFormat("FID ↓", 1, 2),
    "kid": ColumnFormat("KID x1000 ↓", 1000, 1),
    "inception_score": ColumnFormat("IS ↑", 1, 2),
    "dinov2_frechet": ColumnFormat("Fréchet, DINOv2 ↓", 1, 0),
    "dinov2_kernel": ColumnFormat("Kernel x1000, DINOv2 ↓", 1000, 1),
    "precision": ColumnFormat("Precision ↑", 1, 2),
    "coverage": ColumnFormat("Coverage ↑", 1, 2),
    "copies": ColumnFormat("Copies ↓"),
    "siglip_similarity": ColumnFormat("SigLIP similarity ↑"),
    "siglip_retrieval": ColumnFormat("SigLIP retrieval % ↑", 100, 1),
    "r_precision": ColumnFormat("R-precision % ↑", 100, 1),
    "outside_r_precision": ColumnFormat("R-precision %, outside encoder ↑", 100, 1),
    "lpips": ColumnFormat("LPIPS ↓"),
    "psnr": ColumnFormat("PSNR ↑", 1, 2),
    "ssim": ColumnFormat("SSIM ↑"),
    "variety": ColumnFormat("LPIPS between two ↑"),
    "code_usage": ColumnFormat("Codes used", 1, 2),
    "iterations": ColumnFormat("Iterations", 1, 1),
    "seconds": ColumnFormat("Seconds a picture", 1, 4),
}


def get_column(key: str) -> ColumnFormat:
    return COLUMNS.get(key, ColumnFormat(key))


def _summarize_seeds(seed_metrics: list[Metrics], key: str, is_difference: bool) -> dict:
    values = [metrics[key] for metrics in seed_metrics]
    mean, std = average_estimates(values), np.std(values, ddof=1) if len(values) > 1 else None
    interval = None if mean.margin is None else [mean - mean.margin, mean + mean.margin]
    summary: dict = {"mean": mean, "std": std, "interval": interval, "seeds": values}
    if is_difference:
        summary["within_noise"] = not interval or interval[0] <= 0 <= interval[1]
    return summary


def _summarize_tables(tables: dict[str, Table], is_difference: bool) -> dict:
    return {
        title: {
            name: {key: _summarize_seeds(row, key, is_difference) for key in row[0]}
            for name, row in table.items()
        }
        for title, table in tables.items()
    }


@dataclasses.dataclass
class Report:
    """Tables of metrics, and how they were measured. A notebook displays it as Markdown.

    Attributes:
        method: The data, image counts and networks that were used.
        tables: `tables[title][row_name][seed][metric_name]` is a float.
        sheets: Image grids and plots, by name.
        differences: Each model's paired difference from the first, in the form of `tables`.
        columns: The formats of the metrics that the models' controls declare.
    """

    method: dict[str, object]
    tables: dict[str, Table]
    sheets: dict[str, Image.Image] = dataclasses.field(default_factory=dict)
    differences: dict[str, Table] = dataclasses.field(default_factory=dict)
    columns: dict[str, ColumnFormat] = dataclasses.field(default_factory=dict)

    def json(self) -> str:
        """Serializes the report, without `sheets`.

        Returns:
            JSON with each metric's mean, standard deviation over seeds, 95% confidence interval
            and per-seed values. A value that is not finite becomes null.
        """
        content = {
            "method": self.method,
            "tables": _summarize_tables(self.tables, is_difference=False),
            "differences": _summarize_tables(self.differences, is_difference=True),
        }
        return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=1)

    def markdown(self) -> str:
        """Formats the report, without `sheets`.

        Returns:
            Markdown tables whose cells are the mean over seeds ± the half-width of its 95%
            confidence interval, followed by `method` as a list.
        """
        parts = [self._format_table(title, table) for title, table in self.tables.items()]
        parts += [
            self._format_table(f"{title}: differences", table, is_difference=True)
            for title, table in self.differences.items()
        ]
        method = (f"- {key.replace('_', ' ')}: `{value}`\n" for key, value in self.method.items())
        return "\n".join([*parts, "".join(method)])

    _repr_markdown_ = markdown

    def _format_cell(self, row: list[Metrics], key: str, is_difference: bool) -> str:
        if key not in row[0]:
            return ""
        summary = _summarize_seeds(row, key, is_difference)
        _, factor, decimals = self.columns.get(key, get_column(key))
        text = f"{factor * summary['mean']:{'+' if is_difference else ''}.{decimals}f}"
        if summary["interval"]:
            text += f" ± {factor * summary['mean'].margin:.{decimals}f}"
        if is_difference:
            return f"{text} (within noise)" if summary["within_noise"] else f"**{text}**"
        count = self.method.get("pictures", self.method.get("made_pictures"))
        is_small_sample = isinstance(count, int) and count < MIN_RELIABLE_IMAGE_COUNT
        return f"{text} (too few pictures)" if is_small_sample and key in BIASED_METRICS else text

    def _format_table(self, title: str, table: Table, is_difference: bool = False) -> str:
        table_keys = dict.fromkeys(key for row in table.values() for key in row[0])
        keys = [key for key in COLUMNS | table_keys if key in table_keys]
        headings = [title, *(self.columns.get(key, get_column(key)).heading for key in keys)]
        lines = [headings, ["---"] * len(headings)] + [
            [
                name.replace("|", r"\|"),
                *(self._format_cell(row, key, is_difference) for key in keys),
            ]
            for name, row in table.items()
        ]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)
