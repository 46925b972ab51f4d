"""Backward compatibility: converts what earlier releases stored, as it is loaded.

To change a stored format, increment `FORMAT_VERSION`, convert the previous format here, and add an
archive with `python -m tests.stored.build`. The data readers import this module, so it must not
import JAX at the top level.
"""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ufc_jax.settings.common import LEGACY_READER_VERSION
from ufc_jax.settings.rules import flatten_config, unflatten_config

if TYPE_CHECKING:
    from jaxtyping import PyTree

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

# The value that a setting had in runs that predate it, if the default does not reproduce them.
LEGACY_SETTINGS = {
    "data.reader_version": LEGACY_READER_VERSION,
    "text.encoder": "",
    "sampler.min_p": 0.0,
    "vqgan.network.encoder": "convolutions",
    "vqgan.perceptual": "lpips",
    "ufc_bert.hard_negatives": 0.0,
    "ufc_bert.negative_keep": "most probable",
    "ufc_bert.negative_temperature": 1.0,
}

# Stored in the `model_prefix` of SentencePiece models whose rare words have been removed.
TEXT_MODEL_MARKER = "without rare words"


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the legacy value of each setting that is missing from a section of flat `settings`."""
    sections = {key.split(".")[0] for key in settings}
    legacy = {key: value for key, value in LEGACY_SETTINGS.items() if key.split(".")[0] in sections}
    return legacy | _add_victr_nodes(settings)


def _add_victr_nodes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A generator that used VICTR before `victr_nodes` existed reads no node tokens."""
    enabled_keys = (key for key, value in settings.items() if key.endswith(".victr") and value)
    return {f"{key}_nodes": 0 for key in enabled_keys} | dict(settings)


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Converts a run.json, or an export's config.json, to the current format."""
    config = unflatten_config(migrate_settings(flatten_config(record["config"])))
    return {"examples": (), "words": (), "pictures": {}, "imports": {}, **record, "config": config}


def migrate_stage_record(record: dict[str, Any]) -> dict[str, Any]:
    """Converts a stage.json to the current format.

    `LEGACY_SETTINGS` does not apply here: a stage record also lacks the settings that could change
    on resume in its release, and the run's config has their real values.
    """
    return record | {"settings": _add_victr_nodes(record.get("settings", {}))}


def infer_step_target(config: Mapping[str, Any], stage_name: str, latest_step: int) -> int:
    """Returns the `steps` of a format 1 stage, whose record lacks it, from the run's `config`."""
    return max(config.get(stage_name, {}).get("steps", 0), latest_step)


def to_checkpoint_items(
    step: PyTree, params: PyTree, opt_state: PyTree, aux: PyTree, ema: PyTree
) -> dict[str, PyTree]:
    """Arranges the fields of a train state in the layout of format 1, which is still written.

    The "params" item holds the inference weights, so that they can be read alone.
    """
    rest = {"step": step, "rest": opt_state if aux is None else {"optimiser": opt_state} | aux}
    if ema is None:
        return {"params": params, "rest": rest}
    return {"params": ema, "rest": rest | {"params": params}}


def from_checkpoint_items(template: PyTree, items: dict[str, PyTree]) -> PyTree:
    """Inverts `to_checkpoint_items`. Returns a train state with the structure of `template`."""
    import jax

    leaves, structure = jax.tree.flatten(template)
    index_tree = jax.tree.unflatten(structure, range(len(leaves)))
    indices = jax.tree.leaves(to_checkpoint_items(*index_tree))
    arrays = dict(zip(indices, jax.tree.leaves(items), strict=True))
    return jax.tree.unflatten(structure, (arrays[index] for index in range(len(leaves))))


def align_none_entries(template: PyTree, stored: PyTree) -> PyTree:
    """Gives the dicts in `template` the None entries of those in `stored`, and no others.

    Orbax requires equal tree structures, and releases differ in which unused fields they stored.
    The arrays and their order are unchanged.
    """
    if not (isinstance(template, dict) and isinstance(stored, dict)):
        return template
    return {key: None for key, value in stored.items() if value is None} | {
        key: align_none_entries(value, stored.get(key))
        for key, value in template.items()
        if value is not None
    }


def migrate_index_row(row: dict[str, Any]) -> dict[str, Any]:
    """Converts a row of a data index that predates features, and has at most a `guide` column."""
    guide = row.get("guide")
    return {"features": None, "images": guide and f'{{"guide": {guide}}}'} | row


def find_legacy_surveys(data_directory: Path, fingerprints: Collection[str]) -> dict[str, Path]:
    """Returns the directory of the format 1 data survey for each of `fingerprints` that has one."""
    paths = data_directory.glob("*/survey.json")
    surveys = {json.loads(path.read_bytes())["fingerprint"]: path.parent for path in paths}
    return {key: directory for key, directory in surveys.items() if key in fingerprints}


def read_survey_digests(survey_directory: Path) -> set[int]:
    """Returns the digest of each example in a format 1 data survey. A digest covers the split."""
    shards = (json.loads(path.read_bytes()) for path in survey_directory.glob("[0-9]*.json"))
    return {*np.frombuffer(bytes.fromhex("".join(shard[0] for shard in shards)), ">u8").tolist()}


def is_legacy_text_model(content: bytes) -> bool:
    """Whether `content` is a SentencePiece model that still has its rare words."""
    from sentencepiece import sentencepiece_model_pb2

    if content[:1] in (b"", b"{"):  # no captions, or a pretrained encoder's JSON record
        return False
    protos: Any = sentencepiece_model_pb2  # generated code, without types
    return protos.ModelProto.FromString(content).trainer_spec.model_prefix != TEXT_MODEL_MARKER


def warn_about_legacy_files(run_path: str, files: Mapping[str, bytes]) -> None:
    """Warns if the `files` of an export may disclose training data, which no migration can fix."""
    if is_legacy_text_model(files.get("text.model", b"")):
        log.warning(
            "The text model of %s is from an earlier release, and may contain words that occur in"
            " only one caption, such as names. A model trained from scratch does not.",
            run_path,
        )
