"""Runs the memory planner on each stage of a job, before any stage trains."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
from jax.sharding import Mesh

from ufc_jax.contracts.stage import Job, StageSpec
from ufc_jax.parallel import collectives, devices
from ufc_jax.pipeline.stages import list_required_stages
from ufc_jax.settings.registry import get_user_origin
from ufc_jax.training.planning.memory_planner import MemoryPlan, plan_memory
from ufc_jax.training.programs import Program

log = logging.getLogger(__name__)


def get_plannable_stages(job: Job) -> list[StageSpec]:
    """Returns the unfinished stages that implement `StageSpec.program`."""
    specs = (x for x in list_required_stages(job.config) if x.program is not StageSpec.program)
    return [stage for stage in map(job.stage, specs) if stage.steps and not stage.is_done]


def plan_stage_memory(stage: StageSpec, mesh: Mesh, memory_limit: int) -> MemoryPlan:
    def make_program(**settings: object) -> Program:
        config = stage.config.copy_and_resolve_references()
        config[stage.name].update(settings)
        return stage.program(config)

    return plan_memory(stage.name, stage.s, make_program, mesh, memory_limit)


def plan_job_memory(job: Job, mesh: Mesh) -> dict[StageSpec, MemoryPlan]:
    """Sets each stage's `accumulate` and `remat`, so that its largest step fits.

    Returns the plans of the built-in stages, whose programs the training loop reuses. A user's
    `program` can differ from the step in its `build`, so those plans are omitted.
    """
    # The minimum over all hosts, so that they choose the same plans. In MiB it fits in an int32.
    memory_limit = -collectives.all_reduce_max(-devices.get_memory_limit() >> 20) << 20
    if stages := get_plannable_stages(job):
        log.info("Planning memory for %s...", ", ".join(stage.name for stage in stages))
    # Planning runs collectives, which several hosts must enter in the same order.
    with ThreadPoolExecutor(os.process_cpu_count() if jax.process_count() == 1 else 1) as pool:
        results = pool.map(partial(plan_stage_memory, mesh=mesh, memory_limit=memory_limit), stages)
        plans = dict(zip(stages, results, strict=True))
    for stage, plan in plans.items():
        stage.s.update(settings := plan.settings)
        if settings.get("accumulate", 1) > 1 or settings.get("remat"):
            log.info("%s: it fits with accumulate=%d and remat=%s", stage.name, *settings.values())
    return {stage: plan for stage, plan in plans.items() if not get_user_origin(type(stage))}
