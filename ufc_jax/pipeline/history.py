"""Updates a workdir's records for a new `train` call, preserving what earlier calls stored."""

import collections
import contextlib
import re
from collections.abc import Sequence

import numpy as np

from ufc_jax.contracts.stage import Job, StageSpec
from ufc_jax.data.corpus import SUGGESTED_PROMPT_COUNT
from ufc_jax.data.dataset import select_evenly_spaced
from ufc_jax.errors import UserError
from ufc_jax.filesystem import list_directory, open_atomic, path_exists
from ufc_jax.pipeline.configs import find_user_imports
from ufc_jax.pipeline.stages import (
    STAGES,
    get_final_stage,
    list_required_stages,
    resolve_stage_name,
)
from ufc_jax.storage.checkpoints import find_latest_step
from ufc_jax.storage.files import Record, read_record, write_record
from ufc_jax.storage.migrations import infer_step_target
from ufc_jax.storage.opening import is_workdir, open_run
from ufc_jax.storage.records import STAGE_RECORD_FILE, StepTarget, get_step_targets
from ufc_jax.storage.runs import RUN_RECORD_FILE, TRAINING_HASHES_FILE

CAPTION_SAMPLE_SIZE = 10_000


def _read_run_record(job: Job) -> Record:
    return read_record(job.workdir / RUN_RECORD_FILE) if is_workdir(job.workdir) else {}


def _list_trained_stages(job: Job) -> list[str]:
    names = list_directory(job.workdir)
    return [name for name in names if find_latest_step(job.workdir / name) is not None]


def restore_reader_version(job: Job) -> None:
    """Makes a run that has a checkpoint read its data by the rules that it was trained with."""
    if _list_trained_stages(job) and is_workdir(job.workdir):
        job.config.data.reader_version = job.run.config.data.reader_version


def update_step_targets(stage: StageSpec) -> None:
    """Records the step from which a resumed stage has its current `steps`, for the schedule."""
    if not (latest_step := find_latest_step(stage.directory)):
        return
    record = read_record(path := stage.directory / STAGE_RECORD_FILE)
    stored_targets = get_step_targets(record) or [
        StepTarget(
            0,
            infer_step_target(
                _read_run_record(stage.job).get("config", {}), stage.name, latest_step
            ),
        )
    ]
    targets = [target for target in stored_targets if target.start_step < latest_step]
    if targets[-1].steps != stage.steps:
        targets.append(StepTarget(latest_step, stage.steps))
    if targets != get_step_targets(record):
        write_record(path, record | {"targets": targets})


def record_training_hashes(job: Job, stages: Sequence[StageSpec]) -> None:
    """Stores the training images' hashes, including those of models that `stages` start from."""
    path = job.workdir / TRAINING_HASHES_FILE
    origin_paths = [stage.origin_path for stage in stages if stage.is_new]
    if not job.has_read_data or (path_exists(path) and not origin_paths):
        return
    hashes: list[np.ndarray | None] = [job.corpus.get_split("train").image_hashes]
    for origin_path in filter(None, origin_paths):
        with contextlib.suppress(UserError):  # imported weights are not a run
            hashes.append(open_run(origin_path).read_training_hashes())
    if _list_trained_stages(job):
        hashes.append(job.run.read_training_hashes())
    with open_atomic(path) as file:
        np.save(file, np.unique(np.concatenate([array for array in hashes if array is not None])))


def _find_common_words(captions: Sequence[str]) -> list[str]:
    """Returns the most frequent words that several captions share, excluding whole captions."""
    texts = dict.fromkeys(caption.lower() for caption in captions)
    counts = collections.Counter(
        word for text in texts for word in dict.fromkeys(re.findall(r"[^\W\d_]{4,}", text))
    )
    words = [word for word, count in counts.most_common() if count > 1 and word not in texts]
    return words[:SUGGESTED_PROMPT_COUNT]


def _summarize_data(job: Job) -> Record:
    """Returns example prompts for the run, single words for its exports, and the split sizes."""
    if not get_final_stage(job.config).model:
        return {"examples": []}
    corpus, captions = job.corpus, job.config.sheet_captions
    prompts = captions if corpus.has_any_caption(captions) else corpus.suggested_prompts
    return {
        "examples": select_evenly_spaced(prompts, SUGGESTED_PROMPT_COUNT),
        "words": _find_common_words(corpus.get_split("train").select_captions(CAPTION_SAMPLE_SIZE)),
        "pictures": corpus.dataset.count_by_split(),
    }


def make_run_records(job: Job) -> tuple[Record, Record]:
    """Returns the content of run.json while `job` trains, and after it has finished.

    Trained stages that `job` skips keep their settings. A trained generator remains the workdir's
    model until another generator has finished training.
    """
    config = job.config.to_dict()
    record = {"config": config, "imports": find_user_imports(job.config)} | _summarize_data(job)
    if not (stored_record := _read_run_record(job)):
        return record, record
    stored_config = stored_record["config"]
    trained_names = {*_list_trained_stages(job)} & stored_config.keys()
    preserved_sections = trained_names.union(
        *(STAGES[name].shared_settings for name in trained_names if name in STAGES)
    ).difference(*((cls.name, *cls.shared_settings) for cls in list_required_stages(job.config)))
    config |= {name: stored_config[name] for name in preserved_sections if name in stored_config}
    record["imports"] = stored_record.get("imports", {}) | record["imports"]

    name, final_stage = resolve_stage_name(stored_config["generator"]), get_final_stage(job.config)
    has_generator = name in trained_names and (name not in STAGES or STAGES[name].model)
    if not has_generator or name == final_stage.name:
        return record, record
    interim_config = config | {key: stored_config[key] for key in ("generator", "sheet_captions")}
    interim_record = stored_record | {"config": interim_config, "imports": record["imports"]}
    return interim_record, record if final_stage.model else interim_record
