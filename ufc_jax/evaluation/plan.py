"""Lists the tasks to evaluate for one model, and runs them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from ufc_jax.contracts.eval_task import EvalTask
from ufc_jax.contracts.model import Model, TextToImageTask
from ufc_jax.data.dataset import Dataset
from ufc_jax.evaluation.controls import evaluate_controls
from ufc_jax.evaluation.evaluator import Evaluator, TaskResult
from ufc_jax.evaluation.scorers import RPrecisionScorer
from ufc_jax.evaluation.tables import GUIDANCE_TABLE, REAL_ROW, MetricTables, split_by_topic
from ufc_jax.metrics.report import Table
from ufc_jax.visualization.image_grid import GridSection


@dataclasses.dataclass
class EvalPlan:
    model: Model
    tasks: dict[str, dict[str, EvalTask]]  # by table title and row name
    control_tasks: dict[str, TextToImageTask]  # the rows of every control's table

    @classmethod
    def from_model(
        cls, model: Model, samplers: Sequence[Any], ablations: bool, guidance: Sequence[float]
    ) -> Self:
        """Raises UserError for an option that `model` does not support, before any work starts."""
        tasks = model.tables(samplers, ablations)
        control_tasks = {
            f"{model.name}, {getattr(x, '__name__', x)}": TextToImageTask.from_controls(
                model, sampler=x
            )
            for x in samplers
        }
        if guidance:
            sampler = next(iter(samplers), None)
            tasks[GUIDANCE_TABLE] = {
                f"{scale:g}": TextToImageTask.from_controls(model, sampler=sampler, guidance=scale)
                for scale in guidance
            }
        return cls(
            model, tasks, control_tasks or {model.name: TextToImageTask.from_controls(model)}
        )

    def run(
        self,
        evaluator: Evaluator,
        training_set: Dataset,
        r_precision: RPrecisionScorer,
        seed_count: int,
    ) -> tuple[MetricTables, list[GridSection]]:
        """Returns the model's tables, and its sections of nearest.png."""
        detector, results = evaluator.get_copy_detector(training_set), dict[EvalTask, TaskResult]()

        def measure_table(tasks: dict[str, EvalTask]) -> Table:
            for name, task in tasks.items():
                if task not in results:  # a task can appear in several tables
                    results[task] = evaluator.measure_task(
                        name, task, seed_count, detector, r_precision
                    )
            return {name: results[task].seed_metrics for name, task in tasks.items()}

        reconstructions = measure_table(self.model.reconstructions())
        baselines = reconstructions | {
            REAL_ROW: [evaluator.measure_real_images(detector, r_precision)]
        }
        tables = {"Stage one": baselines} if reconstructions else {}
        tables |= {title: measure_table(tasks) | baselines for title, tasks in self.tasks.items()}
        sections = [
            detector.make_grid_section(name, results[task].nearest_matches, evaluator.load_images)
            for name, task in next(iter(self.tasks.values())).items()
            if detector
        ]
        subset, vgg = evaluator.subset, evaluator.networks.vgg
        control_tables = evaluate_controls(
            self.model, self.control_tasks, subset, evaluator.load_images(subset), vgg, seed_count
        )
        return split_by_topic(tables) | control_tables, sections
