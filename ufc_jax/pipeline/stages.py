"""The registry of stages. Users add their own with `STAGES.register`."""

from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from ufc_jax.contracts.control import Control
from ufc_jax.contracts.declaration import StageDeclaration
from ufc_jax.gans import settings as gans
from ufc_jax.settings.registry import Registry
from ufc_jax.ufc_bert.controls.builtin import list_controls
from ufc_jax.ufc_bert.settings import AutoregressiveDeclaration, UfcBertDeclaration
from ufc_jax.victr.settings import VictrDeclaration
from ufc_jax.vqgan.settings import VqganDeclaration

if TYPE_CHECKING:
    from ufc_jax.contracts.stage import StageSpec

type StageClass = type[StageSpec]

# Each `StageSpec` imports JAX, so `STAGES` imports it only on lookup.
BUILT_IN_STAGES: dict[type[StageDeclaration], str] = {
    VictrDeclaration: "ufc_jax.victr.stage:VictrStage",
    VqganDeclaration: "ufc_jax.vqgan.stage:VqganStage",
    UfcBertDeclaration: "ufc_jax.ufc_bert.stages:UfcBertStage",
    AutoregressiveDeclaration: "ufc_jax.ufc_bert.stages:AutoregressiveStage",
    gans.DamsmDeclaration: "ufc_jax.gans.stages:DamsmStage",
    gans.StackGanFirstDeclaration: "ufc_jax.gans.stages:StackGanFirstStage",
    gans.StackGanDeclaration: "ufc_jax.gans.stages:StackGanStage",
    gans.AttnGanDeclaration: "ufc_jax.gans.stages:AttnGanStage",
    gans.DmGanDeclaration: "ufc_jax.gans.stages:DmGanStage",
}
STAGES = Registry[StageClass](
    "stage", {cls.name: import_path for cls, import_path in BUILT_IN_STAGES.items()}
)
DEFAULT_GENERATOR = UfcBertDeclaration.name


def _list_user_stages() -> list[StageClass]:
    return [STAGES[name] for name in STAGES if all(name != cls.name for cls in BUILT_IN_STAGES)]


def list_declarations() -> list[type[StageDeclaration]]:
    return [*BUILT_IN_STAGES, *_list_user_stages()]


def list_matcher_names() -> list[str]:
    return [cls.name for cls in list_declarations() if cls.is_matcher]


def collect_controls() -> dict[str, type[Control]]:
    """Returns every control that some generator accepts, by name."""
    user_models = filter(None, (cls.model for cls in _list_user_stages()))
    user_controls = (control for model in user_models for control in model.offers(None))
    return {control.name: control for control in (*list_controls(None), *user_controls)}


def resolve_stage_name(generator: str) -> str:
    """Returns the name of the stage whose name or alias is `generator`."""
    aliases = {cls.alias: cls.name for cls in list_declarations() if cls.alias}
    return aliases.get(generator, generator)


def get_final_stage(config: ConfigDict) -> StageClass:
    """Returns the stage that `config.generator` names."""
    return STAGES[resolve_stage_name(config.generator)]


def add_dependencies(config: ConfigDict, stage_classes: list[StageClass]) -> list[StageClass]:
    """Returns `stage_classes` and their transitive dependencies, in topological order."""
    chains = ([*add_dependencies(config, cls.needs(config)), cls] for cls in stage_classes)
    return list(dict.fromkeys(cls for chain in chains for cls in chain))


def list_required_stages(config: ConfigDict) -> list[StageClass]:
    """Returns every stage that `config` trains, in training order."""
    enabled = [cls for cls in STAGES.values() if cls.name in config and cls.is_enabled(config)]
    return add_dependencies(config, [get_final_stage(config), *enabled])
