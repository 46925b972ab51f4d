"""Plots text alignment against realism for each guidance scale."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from ufc_jax.metrics.estimates import average_estimates
from ufc_jax.metrics.report import COLUMNS, Table

AXIS_METRICS = "dinov2_kernel", "siglip_similarity"


def _get_means_and_margins(table: Table, key: str) -> np.ndarray:
    means = [average_estimates([metrics[key] for metrics in row]) for row in table.values()]
    return COLUMNS[key].factor * np.array([(mean, mean.margin or 0) for mean in means]).T


def plot_guidance_sweep(tables: Mapping[str, Table]) -> Image.Image:
    """Draws a line for each model's table, with a point and 95% intervals for each row."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import
    from matplotlib.figure import Figure

    canvas = FigureCanvasAgg(Figure((7.2, 4.8), dpi=100, layout="constrained"))
    x_label, y_label = (COLUMNS[key].heading for key in AXIS_METRICS)
    axes = canvas.figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.grid(color="#eeeeee")
    for table in tables.values():
        (x, x_margin), (y, y_margin) = (_get_means_and_margins(table, key) for key in AXIS_METRICS)
        axes.errorbar(x, y, y_margin, x_margin, "o-", ecolor="#bbbbbb")
        for scale, point in zip(table, zip(x, y, strict=True), strict=True):
            axes.annotate(scale, point, (5, 5), textcoords="offset points")
    for text in axes.legend(axes.containers, [*tables]).get_texts():
        text.set(parse_math=False)  # a model's path may contain `$`
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
