"""Figures 4 and 5 of the VICTR paper."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ufc_jax.contracts.model import Model
from ufc_jax.errors import UserError
from ufc_jax.visualization.image_grid import GridCell, make_sectioned_grid


def stages_sheet(model: Model, captions: Sequence[str], seed: int = 0) -> Image.Image:
    """Shows the image that each stage of a GAN generates, as in VICTR's Figure 4.

    Args:
        model: A trained GAN, from `ufc_jax.load`.
        captions: One prompt per column.
        seed: The random seed for generation.

    Returns:
        An image grid with one row per stage.
    """
    stages = zip(*model.generate_traces(model.request(captions, seed=seed)), strict=False)
    sections = [
        (
            f"Stage {row[0].format_label(number)}",
            [GridCell(stage.image, caption) for stage, caption in zip(row, captions, strict=True)],
        )
        for number, row in enumerate(stages, 1)
    ]
    return make_sectioned_grid(sections, len(captions))


def _overlay_attention(image: Image.Image, weights: np.ndarray) -> Image.Image:
    """Darkens `image`, except where `weights` is near its maximum."""
    alpha = Image.fromarray(np.uint8(255 * weights / max(weights.max(), 1e-9)))
    alpha = alpha.resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(image, image.point(lambda value: value // 6), alpha)


def attention_sheet(model: Model, caption: str, seed: int = 0, words: int = 6) -> Image.Image:
    """Shows each refinement stage's word attention maps, as in VICTR's Figure 5.

    Args:
        model: A trained AttnGAN or DM-GAN, from `ufc_jax.load`.
        caption: The prompt.
        seed: The random seed for generation.
        words: How many words to show per stage. Those with the highest mean weight are selected.

    Returns:
        An image grid. For a model with VICTR, the caption's scene graph is below it.

    Raises:
        UserError: If `model` has no word attention.
    """
    trace = model.trace(caption, seed=seed)
    cells = [
        GridCell(stage.image, stage.format_label(number)) for number, stage in enumerate(trace, 1)
    ]
    sections = [(caption[:90], cells)]
    for number, stage in enumerate(trace, 1):
        ranking = np.argsort([-weights.mean() for _, weights in stage.attention])
        cells = [
            GridCell(_overlay_attention(stage.image, weights), f"{word} ({weights.mean():.0%})")
            for word, weights in (stage.attention[index] for index in sorted(ranking[:words]))
        ]
        if cells:
            sections.append((f"Attention in stage {number}", cells))
    if len(sections) == 1:
        raise UserError(f"{model.name} has no word attention. Use AttnGAN or DM-GAN.")
    image_grid = make_sectioned_grid(sections, max(words, len(trace)))
    if not (graph := model.illustrate_prompt(caption)):
        return image_grid
    size = max(image_grid.width, graph.width), image_grid.height + graph.height
    figure = Image.new("RGB", size, "white")
    figure.paste(image_grid)
    figure.paste(graph, (0, image_grid.height))
    return figure
