"""Selects the evaluation examples, excluding images that any of the models was trained on."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ufc_jax.data.dataset import Dataset, Example, select_evenly_spaced
from ufc_jax.data.reading import read_configured_dataset, select_split
from ufc_jax.errors import UserError
from ufc_jax.evaluation.eval_model import EvalModel

log = logging.getLogger(__name__)


class EvalExamples(NamedTuple):
    examples: list[Example]
    training_sets: list[Dataset]  # one per model
    method: dict[str, object]  # entries of `Report.method`


def _read_training_set(model: EvalModel, data: Any, dataset: Dataset) -> Dataset:
    """Returns the model's training split, or that of `dataset` if the model's is unavailable."""
    if (source := model.training_data) is not None and source is not data:
        with contextlib.suppress(UserError):  # the data has moved
            dataset = read_configured_dataset(model.run.config.data, source, model.required_columns)
    return dataset.get_split("train")


def _exclude_examples(dataset: Dataset, is_excluded: np.ndarray) -> Dataset:
    splits = dataset.splits.copy()
    splits[dataset.rows[is_excluded]] = -1
    return dataclasses.replace(dataset, splits=splits)


def select_examples(
    models: Sequence[EvalModel], data: Any, split: str | None, limit: int, require_captions: bool
) -> EvalExamples:
    """Selects up to `limit` examples of `data`, which defaults to the first model's data."""
    run = models[0].run
    if (data := models[0].training_data if data is None else data) is None:
        raise UserError(f"{run.path} does not record where its data is. Pass the `data` argument.")
    columns = sorted({name for model in models for name in model.required_columns})
    dataset = read_configured_dataset(run.config.data, data, columns)
    split = split or ("test" if "test" in dataset.count_by_split() else "validation")
    candidates = select_split(dataset, split, "The data")
    training_sets = [_read_training_set(model, data, dataset) for model in models]

    recorded_hashes = [model.run.read_training_hashes() for model in models]
    training_hashes = [
        training_set.image_hashes if hashes is None else hashes
        for hashes, training_set in zip(recorded_hashes, training_sets, strict=True)
    ]
    is_trained_on = np.isin(candidates.image_hashes, np.concatenate(training_hashes))
    is_train_split = "train" in candidates.count_by_split()
    overlap = f"{is_trained_on.sum():,} of {len(candidates):,}"
    if is_trained_on.any():
        overlap += ", kept since the split is train" if is_train_split else ", left out"
        log.warning("Evaluation images that were trained on: %s.", overlap)
    if any(hashes is None for hashes in recorded_hashes):
        overlap += " (by the data's training split: the model has no record of its own)"

    is_excluded = is_trained_on & (not is_train_split)
    if require_captions and len(candidates):
        is_excluded |= candidates.count_captions() == 0
    if len(examples := select_evenly_spaced(_exclude_examples(candidates, is_excluded), limit)) < 2:
        raise UserError(
            f"The {split} split gives {len(examples)} usable examples with limit={limit}, and at"
            " least 2 are needed. Pass another `split`, `data` or `limit`."
            + (f" Trained on: {overlap}." if is_trained_on.any() else "")
        )
    method: dict[str, object] = {
        "data": os.fspath(data) if isinstance(data, str | os.PathLike) else "in memory",
        "split": split,
        "pictures": len(examples),
        "trained_on": overlap,
    }
    return EvalExamples(examples, training_sets, method)
