"""Image grids that show a model's outputs."""

from ufc_jax.gans.figures import attention_sheet, stages_sheet
from ufc_jax.ufc_bert.controls.references import references_sheet
from ufc_jax.ufc_bert.figures import control_sheet, trace_sheet
from ufc_jax.visualization.image_grid import make_image_grid

__all__ = [
    "attention_sheet",
    "control_sheet",
    "make_image_grid",
    "references_sheet",
    "stages_sheet",
    "trace_sheet",
]
