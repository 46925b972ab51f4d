"""`evaluate`: the report for one model, or for several on the same examples."""

from collections.abc import Sequence
from typing import Any

import jax

from ufc_jax.contracts.eval_task import ImageTextMatcher
from ufc_jax.data.dataset import Dataset, get_first_captions
from ufc_jax.errors import UserError, convert_io_errors
from ufc_jax.evaluation.controls import get_metric_columns
from ufc_jax.evaluation.eval_model import ModelSource, load_eval_models
from ufc_jax.evaluation.evaluator import CHUNK_SIZE, Evaluator
from ufc_jax.evaluation.examples import select_examples
from ufc_jax.evaluation.guidance_plot import plot_guidance_sweep
from ufc_jax.evaluation.networks import DISABLED, MetricNetworks
from ufc_jax.evaluation.plan import EvalPlan
from ufc_jax.evaluation.scorers import MATCH_COUNT, RPrecisionScorer
from ufc_jax.evaluation.tables import (
    GUIDANCE_TABLE,
    REAL_ROW,
    MetricTables,
    compute_differences,
    merge_tables,
)
from ufc_jax.filesystem import PathLike
from ufc_jax.metrics.report import ColumnFormat, Report
from ufc_jax.metrics.retrieval import CANDIDATE_COUNT
from ufc_jax.pipeline.stages import STAGES, get_final_stage, list_matcher_names
from ufc_jax.settings.common import DINOV2, INCEPTION, SIGLIP, VGG, get_resize_options
from ufc_jax.storage.opening import open_run
from ufc_jax.storage.runs import StepSelector
from ufc_jax.visualization.image_grid import make_sectioned_grid


def _load_external_matcher(encoders: dict[str, PathLike | None]) -> dict[str, ImageTextMatcher]:
    for name in encoders.keys() - list_matcher_names():
        raise TypeError(f"evaluate() got an unexpected keyword argument '{name}'")
    matchers = [STAGES[name].load(open_run(path)) for name, path in encoders.items() if path]
    return {"outside_r_precision": matchers[-1]} if matchers else {}


def _run_plans(
    plans: dict[str, EvalPlan],
    evaluator: Evaluator,
    training_sets: Sequence[Dataset],
    r_precision_scorers: Sequence[RPrecisionScorer],
    seed_count: int,
) -> Report:
    """Returns a report whose `method` has only the models' caveats. `plans` is keyed by label."""
    tables, method = dict[str, MetricTables](), dict[str, object]()
    figures, sections, examples = dict[str, Any](), [], evaluator.examples
    for index, (label, plan) in enumerate(plans.items()):
        prefix, suffix = (f"{label}: ", f"-{index + 1}") if len(plans) > 1 else ("", "")
        tables[label], nearest_sections = plan.run(
            evaluator, training_sets[index], r_precision_scorers[index], seed_count
        )
        sections += [(prefix + title, cells) for title, cells in nearest_sections]
        method |= {
            prefix + k: x for k, x in plan.model.get_caveats(get_first_captions(examples)).items()
        }
        with plan.model.suppress_warnings():
            figures |= {name + suffix: image for name, image in plan.model.sheets(examples).items()}
    if sections:
        figures["nearest"] = make_sectioned_grid(sections, column_count=MATCH_COUNT)
    sweeps = {
        label: {scale: tables[label][GUIDANCE_TABLE][scale] for scale in plan.tasks[GUIDANCE_TABLE]}
        for label, plan in plans.items()
        if GUIDANCE_TABLE in plan.tasks
    }
    if sweeps:
        figures["guidance"] = plot_guidance_sweep(sweeps)
    models = [plan.model for plan in plans.values()]
    baselines = [*dict.fromkeys(name for x in models for name in x.reconstructions()), REAL_ROW]
    return Report(
        method,
        merge_tables(tables, baselines),
        figures,
        compute_differences(tables, baselines),
        {key: ColumnFormat(*column) for key, column in get_metric_columns(models).items()},
    )


@convert_io_errors()
def evaluate(
    path: ModelSource | Sequence[ModelSource],
    *,
    step: StepSelector | Sequence[StepSelector] = None,
    data: Any = None,
    split: str | None = None,
    samplers: Sequence[Any] = (),
    ablations: bool = False,
    guidance: Sequence[float] = (),
    seeds: int = 1,
    limit: int = 30_000,
    subset: int = 128,
    batch_size: int = CHUNK_SIZE,
    inception: str = INCEPTION,
    vgg: str = VGG,
    dinov2: str = DINOV2,
    siglip: str = SIGLIP,
    **encoders: PathLike | None,
) -> Report:
    """Generates an image from each held-out example's first caption, and computes the metrics.

    Images that a model was trained on are excluded. docs/evaluation.md defines each metric.

    Args:
        path: A workdir, an export or a loaded model; or a list of them to compare.
        step: The checkpoint of each path, as for `load`. A list compares several.
        data: Anything that `train` accepts. The default is the first model's training data.
        split: The default is "test" if the data has that split, and otherwise "validation".
        samplers: Names, Samplers or functions, with a row for each. The default is the model's.
        ablations: Whether to add the ablations of the paper's Table 3.
        guidance: Guidance scales to sweep, with the first of `samplers`.
        seeds: The number of sampling seeds.
        limit: The maximum number of examples.
        subset: The number of examples for the text alignment and control metrics.
        batch_size: The batch size at which generation is timed. It affects no other metric.
        inception: Inception-v3's weights: `hf://org/name`, a directory, or pytorch-fid's file.
        vgg: VGG16's weights, for LPIPS: `hf://org/name` or a directory.
        dinov2: DINOv2's weights, or "none" to skip the realism metrics.
        siglip: SigLIP's weights, or "none" to skip the text alignment metrics.
        **encoders: A run whose encoders add a second R-precision column. The keyword is the name
            of their stage.

    Returns:
        The tables, their confidence intervals, and sample grids.

    Raises:
        UserError: If an argument is invalid, a model does not support it, or fewer than two
            examples are usable.
    """
    if min(seeds, limit, batch_size) < 1 or subset < 2:
        raise UserError(
            f"{seeds=}, {limit=} and {batch_size=} must be at least 1, and {subset=} at least 2."
        )
    models, external_matcher = load_eval_models(path, step), _load_external_matcher(encoders)
    plans = {
        x.label: EvalPlan.from_model(x.model, samplers, ablations, guidance)
        for x in models
        if x.model
    }
    _, run, first_model = models[0]
    stage = first_model.stage if first_model else get_final_stage(run.config).name
    model_matchers = [plan.model.matcher for plan in plans.values()] or [STAGES[stage].load(run)]
    matchers = [({"r_precision": x} if x else {}) | external_matcher for x in model_matchers]
    examples, training_sets, method = select_examples(models, data, split, limit, any(matchers))
    method["size"] = "{}x{}".format(*(size := get_resize_options(run.config.data)[0]))
    if len(models) == 1:
        method |= {"stage": stage, "step": run.get_record(stage)["step"]}
    if any(matchers):
        method["r_precision_candidates"] = min(len(examples), CANDIDATE_COUNT)
    scorers = [RPrecisionScorer(x, examples) for x in matchers]
    if not plans:  # the run has encoders and no generator
        return Report(
            method, {"Encoders": {REAL_ROW: [scorers[0].score_real_images(run.config.data)]}}
        )

    siglip = siglip if any(example.captions for example in examples) else DISABLED
    if guidance and DISABLED in (dinov2, siglip):
        raise UserError(
            f"guidance={guidance} needs data with captions, and neither dinov2 nor siglip may be"
            f" {DISABLED!r}."
        )
    networks = MetricNetworks(inception, vgg, dinov2, siglip, size)
    evaluator = Evaluator(examples, training_sets[0], run.config.data, networks, subset, batch_size)
    report = _run_plans(plans, evaluator, training_sets, scorers, seeds)
    detector = evaluator.get_copy_detector(training_sets[0])
    searched_count = len(detector.training_examples) if detector else 0
    report.method = {
        **method,
        **report.method,
        **networks.describe_networks(),
        "searched_for_copies": f"{searched_count:,} of {len(training_sets[0]):,}",
        "subset": len(evaluator.subset),
        "seeds": seeds,
        "timed_on": f"{jax.local_device_count()} x {jax.devices()[0].device_kind}",
        "batch_size": min(batch_size, len(examples)),
    }
    return report
