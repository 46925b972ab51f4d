"""Loads a run's trained model."""

from ufc_jax.contracts.model import Model
from ufc_jax.errors import UserError, convert_io_errors
from ufc_jax.filesystem import PathLike
from ufc_jax.pipeline.configs import open_model_run
from ufc_jax.pipeline.stages import StageClass, get_final_stage
from ufc_jax.storage.runs import Run, StepSelector


def open_stage(path: PathLike, step: StepSelector = None) -> tuple[StageClass, Run]:
    """Opens a run at `step` of its final stage, or for WORKDIR/STAGE, of that stage."""
    stage_class = get_final_stage((run := open_model_run(path)).config)
    run.select_step(stage_class.name, step)
    run.warn_if_unfinished(stage_class.name)
    return stage_class, run


def format_usage(stage_class: StageClass, path: PathLike) -> str:
    """Returns the line of Python that loads a stage which is not a generator."""
    return stage_class.usage.replace("PATH", repr(str(path)))


def load_stage_model(stage_class: StageClass, run: Run) -> Model:
    if not stage_class.model:
        advice = f"Try: {format_usage(stage_class, run.path)}"
        raise UserError(f"{run.path} has {stage_class.title} and no generator. {advice}")
    return stage_class.load(run)


@convert_io_errors()
def load(path: PathLike, step: StepSelector = None) -> Model:
    """Loads a trained generator.

    Args:
        path: A workdir (local or `gs://`), an export, or `hf://org/name[@revision]`. WORKDIR/STAGE
            selects one of a workdir's generators.
        step: The generator's checkpoint: a step number, "best" for the best held-out score, or
            None for the latest.

    Returns:
        The model, ready to `generate`.

    Raises:
        UserError: If `path` has no generator or no such checkpoint, or a file is damaged.
    """
    return load_stage_model(*open_stage(path, step))
