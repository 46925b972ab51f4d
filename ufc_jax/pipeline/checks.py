"""Validates a job before any work: its settings, its workdir, and whether its stages can resume."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ufc_jax.contracts.stage import Job, StageSpec
from ufc_jax.data.patterns import GLOB_CHARACTERS
from ufc_jax.errors import UserError
from ufc_jax.filesystem import WORKDIR_LOCK, is_bucket_path, path_exists, resolve_path
from ufc_jax.pipeline.configs import collect_settings, find_invalid_settings, raise_setting_problems
from ufc_jax.pipeline.stages import STAGES, list_required_stages
from ufc_jax.settings.common import RUN_SETTINGS
from ufc_jax.settings.rules import flatten_config, select_enabled_settings
from ufc_jax.storage.checkpoints import find_latest_step
from ufc_jax.storage.migrations import migrate_settings
from ufc_jax.storage.opening import is_workdir
from ufc_jax.storage.records import describe_pretrained_stage, get_step_targets, read_stage_record


def _find_stage_problems(stage: StageSpec, device_count: int) -> Iterator[str]:
    batch_size, accumulate = stage.s.get("batch_size", 0), stage.s.get("accumulate")
    if stage.steps and batch_size % (device_count * (accumulate or 1)):
        factor = f" times {stage.name}.accumulate ({accumulate})" if accumulate else ""
        yield (
            f"{stage.name}.batch_size is {batch_size}, and must be a multiple of the device count"
            f" ({device_count}){factor}."
        )
    yield from stage.check()


def check_settings(
    job: Job, device_count: int, *other_problems: str, only_stage: str | None = None
) -> None:
    """Raises one `UserError` that lists every invalid setting, followed by `other_problems`."""
    violations, problems = [*find_invalid_settings(job.config)], list[str]()
    try:
        stage_classes = list_required_stages(job.config)
    except UserError:  # `violations` reports the invalid `generator`
        stage_classes = []
    # All stages are created first, because the data is read with the columns that they request.
    stages = {cls.name: job.stage(cls) for cls in stage_classes if cls.name in job.config}
    for name in (cls.name for cls in stage_classes):
        try:
            if name not in stages:
                raise UserError(f"Register {name} before making the config that uses it.")
            if only_stage in (None, name) and not stages[name].is_done:
                problems.extend(_find_stage_problems(stages[name], device_count))
        except UserError as error:
            problems.append(str(error))
        except ArithmeticError, TypeError, ValueError:
            if not violations:  # a stage's `check` may assume that each setting is valid
                raise
    raise_setting_problems([*violations, *problems, *other_problems])


def _has_data_overlap(data_path: str, workdir: Path) -> bool:
    if not data_path or "://" in data_path or is_bucket_path(workdir):
        return data_path.rstrip("/") == str(workdir)
    root, workdir = resolve_path(data_path), resolve_path(workdir)
    if not root.exists() and (wildcard := GLOB_CHARACTERS.search(str(root))):
        root = Path(os.path.dirname(str(root)[: wildcard.start()]))  # noqa: PTH120
    has_other_files = (
        workdir.is_dir() and not path_exists(workdir / WORKDIR_LOCK) and any(workdir.iterdir())
    )
    is_inside_data = has_other_files and workdir.is_relative_to(root)
    return root == workdir or root.is_relative_to(workdir / "data") or is_inside_data


def check_workdir_is_separate(data_path: str, workdir: Path) -> None:
    """Raises if `workdir` has data in it: readers skip it, and training writes to its `data/`."""
    if _has_data_overlap(data_path, workdir):
        raise UserError(
            f"The workdir {workdir} contains data from {data_path}. Use a separate directory."
        )


def get_fixed_settings(stage: StageSpec) -> dict[str, Any]:
    """Returns the settings that must be unchanged for `stage` to resume, by dotted key.

    A user-defined setting is fixed for the stages that read its section, or for all if none does.
    """
    declared, values = collect_settings(), flatten_config(stage.config)
    stage_settings = stage.get_declared_settings()
    used_keys = select_enabled_settings(stage_settings, values) | flatten_config(RUN_SETTINGS)
    unused_sections = {name for cls in STAGES.values() for name in (cls.name, *cls.shared_settings)}
    unused_sections -= {stage.name, *stage.shared_settings}
    settings = {
        key: value
        for key, value in values.items()
        if (key in used_keys and declared[key].is_fixed)
        or (key not in declared and key.split(".")[0] not in unused_sections)
    }
    is_copied = stage.s.get("pretrained")
    return describe_pretrained_stage(stage.name, settings, {}) if is_copied else settings


def _make_resume_error(stage: StageSpec, cause: str) -> UserError:
    keys = [key for key in stage.get_reuse_keys() if key in collect_settings()]
    settings = " and ".join(f"{key}={stage.job.workdir}" for key in keys)
    advice = f", with {settings} to start from these weights" if settings else ""
    return UserError(
        f"{stage.directory} {cause}. Nothing was changed.\nResume with the run's stored config, or"
        f" use a new workdir{advice}."
    )


def _normalize_json(value: Any) -> Any:
    """Converts tuples to lists, and the type that declares an unset setting to None."""
    return json.loads(json.dumps(value, default=lambda _: None))


def check_settings_unchanged(stage: StageSpec, run_settings: dict[str, Any]) -> None:
    """Raises if a fixed setting of the trained `stage` differs from its stored value.

    A stage record lacks the settings that were mutable in its release, so those are read from
    `run_settings`, the flat config in run.json.
    """
    if not (record := read_stage_record(stage.directory)):
        return
    declared, current = collect_settings(), flatten_config(stage.config)
    fallback = run_settings or migrate_settings(record["settings"])
    stored = {
        key: fallback.get(key, declared[key].default) if key in declared else None
        for key in get_fixed_settings(stage)
    }
    stored |= {
        key: value
        for key, value in record["settings"].items()
        if key in stored or key not in declared
    }
    changes = [
        f"{key}={value!r} (now {current.get(key)!r})"
        for key, value in stored.items()
        if _normalize_json(value) != _normalize_json(current.get(key))
    ]
    if changes:
        raise _make_resume_error(stage, f"was trained with {', '.join(changes)}")


def check_sources_unchanged(stage: StageSpec, sources: dict[str, str]) -> None:
    """Raises if the trained `stage` recorded other fingerprints than those in `sources`."""
    if not (record := read_stage_record(stage.directory)):
        return
    changes = []
    for source, fingerprint in sources.items():
        if record["sources"].get(source) != fingerprint:
            details = stage.job.describe_data_changes() if source == "data" else ""
            changes.append(f"different {source} ({details})" if details else f"different {source}")
    if changes:
        raise _make_resume_error(stage, f"was trained with {', '.join(changes)}")


def _check_steps(stage: StageSpec) -> None:
    """Raises if `stage` is past its `steps`, or if a stage that it was trained on would change."""
    if (latest_step := find_latest_step(stage.directory) or 0) > stage.steps:
        cause = f"has had {latest_step} steps, and {stage.name}.steps is {stage.steps}"
        raise _make_resume_error(stage, cause)
    for dependency in map(stage.job.stage, stage.needs(stage.config)):
        # A dependency that has only lost its last checkpoint repeats the same steps.
        targets = get_step_targets(read_stage_record(dependency.directory) or {})
        is_unchanged = dependency.is_done or (targets and targets[-1].steps == dependency.steps)
        if latest_step and not is_unchanged:
            raise _make_resume_error(
                dependency,
                f"cannot be trained to {dependency.name}.steps={dependency.steps}, because"
                f" {stage.name} was trained on its earlier weights",
            )


def check_resumable(job: Job) -> None:
    """Raises if `job` conflicts with any trained stage in its workdir, even one that it skips."""
    run_settings = flatten_config(job.run.config) if is_workdir(job.workdir) else {}
    stages = (job.stage(cls) for name, cls in STAGES.items() if name in job.config)
    trained_stages = [stage for stage in stages if not stage.is_new]
    for stage in trained_stages:
        check_settings_unchanged(stage, run_settings)
        _check_steps(stage)
    for stage in trained_stages:  # last, because it reads the data
        check_sources_unchanged(stage, {"data": stage.get_data_fingerprint()})
