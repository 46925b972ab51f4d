"""Evaluates on held-out data during training, and tracks the best step."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import override

from jaxtyping import PyTree

from ufc_jax.errors import UserError, make_divergence_error
from ufc_jax.parallel.collectives import all_reduce_max, is_primary_host
from ufc_jax.parallel.sharding import gather_to_host
from ufc_jax.storage.checkpoints import BestCheckpoint, CheckpointScore, find_best_checkpoint
from ufc_jax.training.hooks.base import DATA_ERROR_SIGNAL, TrainingContext, TrainingHook
from ufc_jax.training.loop import StageEvalResult

log = logging.getLogger(__name__)

OVERFITTING_TOLERANCE = 0.02  # relative to the lowest held-out loss


@dataclasses.dataclass
class EvaluationHook(TrainingHook):
    """Evaluates every `review_every` steps."""

    evaluate_fn: Callable[[PyTree], StageEvalResult]

    @override
    @contextlib.contextmanager
    def enter_stage(self, context: TrainingContext) -> Iterator[None]:
        self.best_checkpoint, self.has_warned = find_best_checkpoint(context.directory), False
        yield

    @override
    def is_due(self, context: TrainingContext) -> bool:
        return context.is_interval_end(context.stage_config.review_every)

    @override
    def after_step(self, context: TrainingContext) -> None:
        score = None
        try:
            result = self.evaluate_fn(gather_to_host(context.state.inference_params, context.mesh))
            _log_result(context, result)
            score = result.score
        except UserError as error:  # a held-out image is no longer readable
            context.data_error, context.stop_signal = context.data_error or error, DATA_ERROR_SIGNAL
        # Saving is a collective, so all hosts must reach the same three decisions.
        if all_reduce_max(score is not None and not math.isfinite(score.value)):
            cause = "the held-out score is not finite"
            raise make_divergence_error(context.stage_name, cause, context.step)
        if all_reduce_max(score is not None and self._record_score(context, score)):
            context.best_step = context.step
        context.stop_signal = all_reduce_max(context.stop_signal)

    def _record_score(self, context: TrainingContext, score: CheckpointScore) -> bool:
        """Returns whether `score` is the best so far."""
        context.scores[context.step] = score
        previous = self.best_checkpoint
        if not previous or previous.score.name != score.name or score < previous.score:
            self.best_checkpoint, self.has_warned = BestCheckpoint(score, context.step), False
            return True
        lowest = previous.score.value
        has_risen = score.value > lowest + OVERFITTING_TOLERANCE * abs(lowest)
        if has_risen and score.name == "loss" and not self.has_warned:  # other scores are too noisy
            self.has_warned = True
            log.warning(
                "%s is overfitting: its held-out loss is %.3f, and was %.3f at step %d. That"
                " checkpoint is retained, and step=best loads it.",
                *(context.stage_name, score.value, lowest, previous.step),
            )
        return False


def _log_result(context: TrainingContext, result: StageEvalResult) -> None:
    if metrics := {name: float(value) for name, value in result.held_out.items()}:
        context.log_metrics({f"held_out/{name}": value for name, value in metrics.items()})
        summary = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
        log.info("%s %d, held out: %s", context.stage_name, context.step, summary)
    if result.samples and is_primary_host():
        for hook in context.hooks:
            hook.on_samples(context, result.samples)
