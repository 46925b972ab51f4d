"""Exports a run's model: everything that `load` needs, and no paths from the training machine."""

from typing import Any

from ufc_jax.errors import convert_io_errors
from ufc_jax.filesystem import PathLike, to_local_path
from ufc_jax.pipeline.configs import collect_settings
from ufc_jax.pipeline.loading import open_stage
from ufc_jax.pipeline.model_card import render_model_card
from ufc_jax.pipeline.stages import STAGES, add_dependencies
from ufc_jax.settings.rules import flatten_config, unflatten_config
from ufc_jax.storage.exports import Export, check_directory_empty, write_export
from ufc_jax.storage.files import Record
from ufc_jax.storage.migrations import warn_about_legacy_files
from ufc_jax.storage.runs import Run, StepSelector
from ufc_jax.text.redaction import redact_rare_words


def _redact_paths(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_redact_paths, value)]
    is_path = isinstance(value, str) and (value.startswith(("/", "~")) or "://" in value)
    return "" if is_path else value


def _redact_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Resets private settings to their defaults, and blanks paths in user-defined settings."""
    declared = collect_settings()

    def redact_value(key: str, value: Any) -> Any:
        if not (setting := declared.get(key)):
            return _redact_paths(value)
        is_private = setting.is_private and not value.startswith(setting.public_prefixes)
        return setting.default if is_private else value

    return {key: redact_value(key, value) for key, value in settings.items()}


def _redact_stage_record(record: Record) -> Record:
    settings = record["settings"]
    is_fine_tuned = any(key.endswith(".init_from") and value for key, value in settings.items())
    return {"fine_tuned": is_fine_tuned} | record | {"settings": _redact_settings(settings)}


def _make_export_record(run: Run, stage_records: dict[str, Record]) -> Record:
    unused_stages = STAGES.keys() - stage_records.keys()
    values = flatten_config(run.config).items()
    settings = {key: value for key, value in values if key.split(".")[0] not in unused_stages}
    # The only captions in an export are those that the config lists.
    captions = [caption for caption in run.config.sheet_captions if caption in run.examples]
    return {
        "config": unflatten_config(_redact_settings(settings) | {"sheet_captions": captions}),
        "examples": run.examples
        if isinstance(run, Export)
        else captions or run.run_record["words"],
        "pictures": run.run_record["pictures"],
        "imports": {name: file for name, file in run.imports.items() if name not in unused_stages},
        "stages": stage_records,
    }


@convert_io_errors()
def export(
    path: PathLike,
    out: PathLike,
    step: StepSelector = None,
    include_image_hashes: bool = False,
    include_rare_words: bool = False,
) -> None:
    """Writes a model to a directory that contains only what `load` needs, for sharing.

    Args:
        path: A workdir, WORKDIR/STAGE, or another export.
        out: The output directory. It must be local, and new or empty.
        step: The final stage's checkpoint: a step number, "best", or None for the latest.
        include_image_hashes: Whether to store a hash of each training image. `evaluate` can then
            exclude those images, and anyone who has an image can tell whether it was trained on.
        include_rare_words: Whether to keep the words that occur in only one caption, such as
            names, in a run that stored them. Runs of earlier releases did.

    Raises:
        UserError: If the model cannot be read, `out` is not empty, or rare words must be removed
            and the run's cache of their counts was deleted. Nothing is written then.
    """
    final_stage, run = open_stage(path, step)
    check_directory_empty(output_directory := to_local_path(out))
    stage_classes = add_dependencies(run.config, [final_stage])
    records = {cls.name: _redact_stage_record(run.get_record(cls.name)) for cls in stage_classes}
    weights = {name: run.params(name) for name in records}
    files = {
        name: data for cls in stage_classes for name, data in cls.get_export_files(run).items()
    }
    if not include_rare_words:
        records, files = redact_rare_words(run, records, files)
        for cls in stage_classes:
            records, files = cls.redact_export(run, records, files)
    warn_about_legacy_files(run.path, files)
    hashes = run.read_training_hashes() if include_image_hashes else None
    record, model_card = _make_export_record(run, records), render_model_card(run, records, weights)
    write_export(output_directory, record, weights, files, model_card, hashes)
