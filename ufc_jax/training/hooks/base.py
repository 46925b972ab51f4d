"""The interface between the training loop and its hooks. docs/training.md has an example."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from clu.metrics import Average
from jax.sharding import Mesh
from ml_collections import ConfigDict
from PIL import Image

from ufc_jax.errors import UserError
from ufc_jax.parallel.collectives import is_primary_host
from ufc_jax.storage.checkpoints import CheckpointScore, TrainState, find_latest_step
from ufc_jax.storage.records import StepTarget

DATA_ERROR_SIGNAL = 255  # used in place of a signal number when an image cannot be read


class TrainingHook:
    """Callbacks that the training loop makes for each stage. Override any of them.

    `on_log` and `on_samples` are called on the primary host only, and the others on every host.
    """

    @contextlib.contextmanager
    def enter_stage(self, context: TrainingContext) -> Iterator[None]:
        """A context manager around one stage's training, for acquiring and releasing resources.

        Args:
            context: The stage. Its `state` is not yet set.
        """
        yield

    def before_step(self, context: TrainingContext) -> None:
        """Called before each step is dispatched.

        Args:
            context: The stage. Its `step` is the one about to run.
        """

    def on_step_metrics(
        self, context: TrainingContext, step: int, metrics: Mapping[str, Average]
    ) -> None:
        """Called with every step's metrics, usually after the next step has been dispatched.

        Args:
            context: The stage.
            step: The step that computed `metrics`.
            metrics: By name. `compute()` returns a metric's value.
        """

    def is_due(self, context: TrainingContext) -> bool:
        """Selects the steps at which the loop waits for the devices and calls `after_step`.

        Args:
            context: The stage. Its `step` has been dispatched.

        Returns:
            The same value on every host. It can be requested twice for one step.
        """
        return False

    def after_step(self, context: TrainingContext) -> None:
        """Called after each step for which `is_due` is true.

        Args:
            context: The stage. The next step deletes the arrays of its `state`.
        """

    def on_log(self, context: TrainingContext, metrics: Mapping[str, float]) -> None:
        """Called with each row of the log.

        Args:
            context: The stage. Its `step` is the row's.
            metrics: The training metrics' means since the last row, or the held-out metrics.
        """

    def on_samples(self, context: TrainingContext, image: Image.Image) -> None:
        """Called with the samples of each evaluation.

        Args:
            context: The stage.
            image: A grid of samples.
        """

    def before_checkpoint(self, context: TrainingContext) -> None:
        """Called before each checkpoint is saved, for flushing buffered output.

        Args:
            context: The stage. Its `step` is the checkpoint's.
        """


@dataclasses.dataclass
class TrainingContext:
    """One stage's settings and progress, which the training loop shares with its hooks.

    Attributes:
        stage_name: The stage's `name`.
        stage_config: The stage's section of the config.
        directory: Where the stage's log and checkpoints are written.
        mesh: The devices of all hosts.
        seed: The run's seed.
        hooks: In the order of their calls.
        targets: Each value that `stage_config.steps` has had, with the step at which it was set.
        start_step: The step of the checkpoint that training resumes from, or 0.
        step: The current step, counted from 1.
        state: The sharded train state: `params`, `opt_state` and `ema` among others.
        step_flop_count: The current step's FLOP count per device.
        scores: The held-out score of each evaluated step.
        best_step: The last step that improved on the best held-out score.
        local_stop_signal: The number of a signal that this host has received, or 0.
        stop_signal: The maximum of `local_stop_signal` over all hosts, as of a finished step.
        data_error: This host's error, if it could not read an image.
        durations: The total seconds in each category of `measure_time`.
    """

    stage_name: str
    stage_config: ConfigDict
    directory: Path
    mesh: Mesh
    seed: int
    hooks: Sequence[TrainingHook]
    targets: Sequence[StepTarget] = ()
    state: TrainState = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.step = self.start_step = find_latest_step(self.directory) or 0
        self.step_flop_count, self.durations = 0.0, collections.defaultdict[str, float](float)
        self.scores, self.best_step = dict[int, CheckpointScore](), 0
        self.local_stop_signal = self.stop_signal = 0
        self.data_error: UserError | None = None

    @property
    def steps(self) -> range:
        """The steps that this process runs."""
        return range(self.start_step + 1, self.stage_config.steps + 1)

    @property
    def training_seconds(self) -> float:
        """A clock that excludes compilation and the hooks' `after_step`."""
        return time.perf_counter() - self.durations["paused"]

    def is_interval_end(self, interval: int) -> bool:
        """Tests whether a periodic action is due.

        Args:
            interval: The action's period in steps, or 0 to disable it.

        Returns:
            Whether `step` is a multiple of `interval` or the stage's final step.
        """
        return interval > 0 and (self.step % interval == 0 or self.step == self.stage_config.steps)

    @contextlib.contextmanager
    def measure_time(self, category: Literal["paused", "data_wait"]) -> Iterator[None]:
        """Adds the block's duration to `durations`.

        Args:
            category: The key in `durations`.
        """
        start_time = time.perf_counter()
        yield
        self.durations[category] += time.perf_counter() - start_time

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Adds a row to the log at `step`, by calling every hook's `on_log`.

        Args:
            metrics: The row's values by name.
        """
        for hook in self.hooks if is_primary_host() else ():
            hook.on_log(self, metrics)
