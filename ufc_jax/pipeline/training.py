"""`ufc_jax.train`: runs the stages that a config needs, in order."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from absl.logging import get_absl_logger
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ufc_jax import console
from ufc_jax.caches import keep_compiled_programs
from ufc_jax.contracts.model import Model
from ufc_jax.contracts.stage import Job, StageSpec
from ufc_jax.errors import UserError, convert_io_errors, convert_memory_errors
from ufc_jax.filesystem import BUCKET_PREFIX, PathLike, expand_user, open_atomic, to_path
from ufc_jax.memory import keep_freed_memory
from ufc_jax.parallel import devices, distributed
from ufc_jax.parallel.collectives import (
    is_primary_host,
    run_on_all_hosts,
    run_on_primary_host,
    wait_for_all_hosts,
    wait_until_consistent,
)
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.parallel.sharding import replicate_arrays
from ufc_jax.pipeline.checks import (
    check_resumable,
    check_settings,
    check_sources_unchanged,
    check_workdir_is_separate,
    get_fixed_settings,
)
from ufc_jax.pipeline.history import (
    make_run_records,
    record_training_hashes,
    restore_reader_version,
    update_step_targets,
)
from ufc_jax.pipeline.loading import open_stage
from ufc_jax.pipeline.planning import plan_job_memory
from ufc_jax.pipeline.quality_metrics import QualityMetricsEvaluator
from ufc_jax.pipeline.stages import get_final_stage, list_required_stages
from ufc_jax.settings.rules import Setting
from ufc_jax.storage.checkpoints import (
    CHECKPOINTS_DIRECTORY,
    TrainState,
    get_commit_status,
    quarantine_corrupt_checkpoints,
)
from ufc_jax.storage.disk_cache import trim_disk_cache
from ufc_jax.storage.files import read_record, write_record
from ufc_jax.storage.lease import lock_workdir
from ufc_jax.storage.records import STAGE_RECORD_FILE, LogRow, get_step_targets
from ufc_jax.storage.runs import RUN_RECORD_FILE
from ufc_jax.storage.saving import CheckpointSaver
from ufc_jax.training import loop
from ufc_jax.training.compilation import StepProgram
from ufc_jax.training.hooks.base import TrainingContext, TrainingHook
from ufc_jax.training.hooks.defaults import make_hooks
from ufc_jax.training.hooks.log_writer import LogCallbackHook
from ufc_jax.training.planning.memory_planner import suggest_memory_settings
from ufc_jax.training.schedule import adjust_start_fraction

log = logging.getLogger(__name__)

NO_DATA_MESSAGE = (
    "This config has no data. Set data.path to a directory of captioned images (see docs/data.md)."
    "\nTo try the project without data, use the quickstart config."
)

HookFactory = Callable[[loop.Stage], Sequence[TrainingHook]]


@contextlib.contextmanager
def _suppress_orbax_logs() -> Iterator[None]:
    """Orbax logs a traceback through absl for each error that it also raises."""

    def is_from_other_library(record: logging.LogRecord) -> bool:
        return f"{os.sep}orbax{os.sep}" not in record.pathname

    get_absl_logger().addFilter(is_from_other_library)
    try:
        yield
    finally:
        get_absl_logger().removeFilter(is_from_other_library)


def _make_job(config: ConfigDict, workdir: PathLike, data: Any) -> Job:
    location = os.fspath(workdir)
    if location == BUCKET_PREFIX or "://" in location.removeprefix(BUCKET_PREFIX):
        raise UserError(
            f"workdir must be a directory or {BUCKET_PREFIX}bucket/directory, not {workdir}."
        )
    config = config.copy_and_resolve_references()
    if isinstance(data, str | os.PathLike):
        config.data.path, data = os.fspath(data), None
    if data is not None:
        config.data.path = ""
    elif config.data.path and "://" not in config.data.path:
        # Stored as an absolute path, so that `evaluate` works from any directory.
        config.data.path = str(expand_user(config.data.path).absolute())
    check_workdir_is_separate(config.data.path, workdir := to_path(workdir))
    return Job(config, workdir, data)


def _prepare_resume(spec: StageSpec) -> None:
    """Makes all hosts agree on the checkpoint that the stage resumes from."""
    directory = spec.directory
    run_on_primary_host(
        lambda: quarantine_corrupt_checkpoints(directory, is_resuming=not spec.is_done)
    )
    wait_until_consistent(directory / CHECKPOINTS_DIRECTORY, lambda: get_commit_status(directory))
    update_step_targets(spec)


def _run_stage(
    spec: StageSpec,
    evaluator: QualityMetricsEvaluator,
    planned_program: StepProgram | None,
    mesh: Mesh,
    hook_factory: HookFactory,
) -> None:
    record, record_path = spec.record(), spec.directory / STAGE_RECORD_FILE
    record["sources"] = record["sources"] | {"data": spec.get_data_fingerprint()}
    check_sources_unchanged(spec, record["sources"])
    params = spec.load_initial_params() if spec.is_new else None
    if spec.is_new:
        header = {"settings": get_fixed_settings(spec), "targets": [(0, spec.steps)]}
        write_record(record_path, header | record)
    if not spec.steps:  # pretrained weights are copied, so that the run is self-contained
        step: Any = np.zeros((), np.int32)
        state = TrainState(step, params, {})
        with CheckpointSaver(spec.directory) as saver:
            return saver.save(0, replicate_arrays(state, mesh))

    targets = get_step_targets(read_record(record_path))
    for key, setting in spec.settings.items():
        if isinstance(setting, Setting) and setting.is_start_fraction:
            spec.s[key] = adjust_start_fraction(spec.s[key], targets)
    stage = evaluator.wrap_stage(spec.build())
    trim_disk_cache()
    context = TrainingContext(
        spec.name, spec.s, spec.directory, mesh, spec.config.seed, hook_factory(stage), targets
    )
    summary = f"{spec.name} ran out of memory. Its checkpoints are intact."
    with convert_memory_errors(summary, suggest_memory_settings(spec.name, spec.s)):
        loop.train_and_evaluate(stage, context, params, planned_program)


def _run_stages(job: Job, mesh: Mesh, hook_factory: HookFactory) -> None:
    specs = [*map(job.stage, list_required_stages(job.config))]
    wait_until_consistent(job.workdir, lambda: [get_commit_status(x.directory) for x in specs])
    restore_reader_version(job)
    check_resumable(job)
    for spec in specs:
        spec.get_data_fingerprint()  # reads the data, so that errors precede any compilation
        _prepare_resume(spec)
        if not spec.is_done:
            run_on_all_hosts(spec.fetch_pretrained)
    evaluators = {spec: QualityMetricsEvaluator(spec) for spec in specs if not spec.is_done}
    # The records precede planning, whose choices apply only to these devices.
    interim_record, final_record = make_run_records(job)
    plans = plan_job_memory(job, mesh)
    write_record(job.workdir / RUN_RECORD_FILE, interim_record)
    run_on_primary_host(lambda: record_training_hashes(job, specs))
    for spec in specs:
        if spec.is_done:
            log.info("%s: already done", spec.name)
        else:
            _run_stage(spec, evaluators[spec], plans.pop(spec, None), mesh, hook_factory)
    if final_record != interim_record:
        write_record(job.workdir / RUN_RECORD_FILE, final_record)


def _save_sample_grid(job: Job, model: Model) -> None:
    """Prefers held-out examples, because a model may have memorized the training examples."""
    if not (stage_config := job.config[model.stage]).review_every:
        return
    train, held_out = map(job.corpus.get_split, ("train", "validation"))
    is_usable = len(held_out) and held_out.count_captions().any() == train.count_captions().any()
    captions = job.config.sheet_captions
    captions = captions if job.corpus.has_any_caption(captions) else ()
    examples = job.corpus.dataset if captions else held_out if is_usable else train
    with model.suppress_warnings():
        image = model.make_sample_grid(
            examples, captions, min(8, stage_config.get("batch_size", 8))
        )
    if is_primary_host():
        with open_atomic(job.workdir / "sheet.png") as file:
            image.save(file, "PNG")
    log.info("Saved samples in %s", job.workdir / "sheet.png")


@convert_io_errors()
def train(
    config: ConfigDict,
    workdir: PathLike,
    data: Any = None,
    on_log: Callable[[LogRow], object] | None = None,
    profile: bool = False,
    hooks: Sequence[TrainingHook] = (),
) -> Any:
    """Trains every stage that `config` needs. Finished stages are skipped, and others resumed.

    Args:
        config: From `load_config`. It is not modified.
        workdir: The run's directory, or a gs:// URL.
        data: Replaces `config.data.path`. It is a path, a sequence of (image, caption or
            captions), a Hugging Face `Dataset`, or a dict of those by split.
        on_log: Called on the primary host with each row of the log, as `read_log` returns it.
        profile: Whether to record a JAX profile of five steps of each stage.
        hooks: Called by the training loop of every stage, for example for experiment tracking.

    Returns:
        The trained `Model` or, for a run without a generator, the last stage's result.

    Raises:
        UserError: If the config or the data is invalid, differs from the workdir's, or training
            diverges or runs out of memory.
        Stopped: After saving a checkpoint on SIGINT or SIGTERM.
    """
    job = _make_job(config, workdir, data)
    hooks = [*hooks, LogCallbackHook(on_log)] if on_log else hooks
    if config.deterministic:
        distributed.enable_deterministic_ops()
    keep_freed_memory()
    keep_compiled_programs()
    devices.reject_cpu_fallback()
    with console.show_log_messages(), _suppress_orbax_logs():
        if not is_primary_host():
            console.log.setLevel(logging.ERROR)
        has_data = job.data is not None or job.config.data.path
        check_settings(job, jax.device_count(), *([] if has_data else [NO_DATA_MESSAGE]))
        mesh = make_mesh(config.fsdp)
        log.info("devices: %s", devices.describe_devices(mesh, devices.get_memory_limit()))
        with lock_workdir(job.workdir) as lease:
            hook_factory = partial(
                make_hooks, user_hooks=hooks, profile=profile, check_lease=lease.check_ownership
            )
            _run_stages(job, mesh, hook_factory)
            spec, run = open_stage(job.workdir / get_final_stage(job.config).name)
            if isinstance(result := spec.load(run), Model):
                result.data = job.data
                _save_sample_grid(job, result)
            wait_for_all_hosts()
        return result
