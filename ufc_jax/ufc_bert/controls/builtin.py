"""The list of built-in controls."""

from ml_collections import ConfigDict

from ufc_jax.ufc_bert.controls.base import TransformerControl
from ufc_jax.ufc_bert.controls.extend import Extend
from ufc_jax.ufc_bert.controls.guide import Guide, Sketch
from ufc_jax.ufc_bert.controls.image import SourceImage
from ufc_jax.ufc_bert.controls.mask import Keep, Mask
from ufc_jax.ufc_bert.controls.negative import NegativePrompt
from ufc_jax.ufc_bert.controls.references import References
from ufc_jax.ufc_bert.controls.sampler import SAMPLER_CONTROLS
from ufc_jax.ufc_bert.controls.scene_graph import SceneGraph
from ufc_jax.ufc_bert.controls.strength import Strength
from ufc_jax.ufc_bert.settings import CONDITIONS

ControlTypes = tuple[type[TransformerControl], ...]

PAPER_CONTROLS: ControlTypes = (References, SourceImage, Mask, Keep)


def list_enabled_controls(config: ConfigDict | None, stage: str) -> ControlTypes:
    """Returns the controls of `stage` in the order in which their hooks run.

    If `config` is None, returns those that any config could enable.
    """
    names = config[stage].get("conditions", ()) if config else CONDITIONS
    controls: ControlTypes = (
        *PAPER_CONTROLS,
        Strength,
        Extend,
        *SAMPLER_CONTROLS,
        NegativePrompt,
        *(CONDITIONS[name] for name in names),
        Guide,
        Sketch,
        SceneGraph,
    )
    return tuple(
        control
        for control in controls
        if stage in control.stages and (not config or control.is_enabled(config, stage))
    )


def list_controls(config: ConfigDict | None, stage: str = "ufc_bert") -> list:
    """Returns the enabled controls that a user can pass."""
    return [control for control in list_enabled_controls(config, stage) if control.is_user_input]
