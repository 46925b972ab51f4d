"""The interface between a stage and the pipeline. docs/extending.md has an example."""

import abc
import logging
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

from jaxtyping import PyTree
from ml_collections import ConfigDict

from ufc_jax.contracts.declaration import StageDeclaration
from ufc_jax.contracts.model import Model
from ufc_jax.data.corpus import Corpus
from ufc_jax.data.dataset import Dataset
from ufc_jax.settings.common import get_resize_options
from ufc_jax.settings.rules import flatten_config, select_enabled_settings
from ufc_jax.storage.checkpoints import find_latest_step
from ufc_jax.storage.files import Record, compute_fingerprint
from ufc_jax.storage.opening import open_run
from ufc_jax.storage.runs import Run
from ufc_jax.training.loop import Stage
from ufc_jax.training.programs import Program

log = logging.getLogger(__name__)


class Job:
    """The state that the stages of one run share.

    Args:
        config: The run's config.
        workdir: The run's directory.
        data: In-memory data that replaces `config.data.path`, or None.
    """

    def __init__(self, config: ConfigDict, workdir: Path, data: Any = None) -> None:
        self.config, self.workdir, self.data = config, workdir, data
        self._stages: dict[type[StageSpec], Any] = {}
        self.warn_once = cache(log.warning)  # several stages can report the same problem

    def stage[S: StageSpec](self, spec: type[S]) -> S:
        """Returns this job's single instance of the stage class `spec`."""
        return self._stages.setdefault(spec, spec(self))

    @cached_property
    def corpus(self) -> Corpus:
        """The data, with the columns required by every stage that `stage` has returned."""
        columns = {x for spec in self._stages for x in spec.get_required_columns(self.config)}
        return Corpus(self.config.data, self.workdir, self.data, sorted(columns))

    @property
    def has_read_data(self) -> bool:
        return "corpus" in vars(self)

    def describe_data_changes(self) -> str:
        return self.corpus.describe_changes() if self.has_read_data else ""

    @property
    def run(self) -> Run:
        """The stages that have been trained so far."""
        return open_run(self.workdir)

    def get_split(self, name: str) -> Dataset:
        """Returns a split, with the mirrored training examples if `data.mirror` is set."""
        split, is_mirrored = self.corpus.get_split(name), self.config.data.mirror
        return split.with_mirrored_copies() if name == "train" and is_mirrored else split

    def make_cache_key(self, *dependencies: object) -> str:
        """Returns a fingerprint of the data, its preprocessing settings and `dependencies`."""
        preprocessing = get_resize_options(self.config.data), self.config.data.mirror
        return compute_fingerprint(self.corpus.fingerprint, *preprocessing, *dependencies)


class StageSpec(StageDeclaration, abc.ABC):
    """One stage of the pipeline. A subclass defines a kind of stage, and an instance one job's.

    A subclass sets `name`, `title` and `settings`, and implements `build`.

    Attributes:
        job: The state that the run's stages share, including the data.
        config: The run's config.
        s: This stage's section of `config`.
        directory: Where the stage's record, log and checkpoints are stored.
        model: For a generator, the class that `load` returns.
        usage: For any other stage, a line of Python that loads it, with PATH for the run.
        size_keys: The config keys outside its section that must match the run in `init_from`.
    """

    model: ClassVar[type[Model] | None] = None
    usage: ClassVar[str] = ""
    size_keys: ClassVar[tuple[str, ...]] = ("data.width", "data.height")

    def __init__(self, job: Job) -> None:
        self.job, self.config, self.s = job, job.config, job.config[self.name]
        self.directory = job.workdir / self.name

    @classmethod
    def needs(cls, config: ConfigDict) -> list[type[StageSpec]]:
        """Returns the stages that must be trained before this one.

        Args:
            config: The run's config.
        """
        return []

    @classmethod
    def is_enabled(cls, config: ConfigDict) -> bool:
        """Returns whether to train this stage even if the run's generator does not need it.

        Args:
            config: The run's config.
        """
        return False

    @classmethod
    def get_required_columns(cls, config: ConfigDict) -> tuple[str, ...]:
        """Returns the dataset columns that this stage reads besides images and captions.

        Args:
            config: The run's config.
        """
        return ()

    def check(self) -> Iterator[str]:
        """Yields an error message for each invalid combination of settings, before any training."""
        if self.origin and not self.s.get("pretrained"):
            values = flatten_config(self.config)
            settings = select_enabled_settings(self.get_declared_settings(), values)
            defaults = {key: x.default for key, x in settings.items() if x.affects_shapes}
            stored = defaults | self.origin.get_record(self.name)["settings"]
            current = {key: values[key] for key in (*defaults, *self.size_keys)}
            yield from describe_differences(self.origin.path, stored, current)

    def fetch_pretrained(self) -> None:
        """Downloads the pretrained weights that this stage needs, before any stage trains."""
        if self.origin:
            self.origin.params(self.name)

    def program(self, config: ConfigDict) -> Program:
        """Builds the stage's largest step without data. Override it to enable memory planning.

        A built-in stage must return `build`'s final step, because the training loop reuses it.

        Args:
            config: A copy of the run's config, with the `accumulate` and `remat` to plan for.
        """
        raise NotImplementedError

    def get_data_fingerprint(self) -> str:
        """Returns a fingerprint of the training data, which must not change on a resume."""
        return self.job.corpus.fingerprint

    def record(self) -> Record:
        """Returns the JSON that `load` needs besides the config.

        Its "sources" are fingerprints of the stage's inputs, which must not change on a resume.
        """
        return {"sources": {}}

    def load_initial_params(self) -> PyTree:
        """Returns the parameters from `init_from` or `pretrained`, or None to initialize them."""
        if not self.origin:
            return None
        self.origin.warn_if_unfinished(self.name)
        return self.origin.params(self.name)

    @abc.abstractmethod
    def build(self) -> Stage:
        """Returns the functions for the training loop. The stages in `needs` are finished."""

    @classmethod
    def load(cls, run: Run) -> Any:
        """Returns the trained stage: an instance of `model` if it is set, or else the parameters.

        Args:
            run: A workdir or an export.
        """
        return cls.model(run, cls) if cls.model else run.params(cls.name)

    @classmethod
    def get_export_files(cls, run: Run) -> dict[str, bytes]:
        """Returns the files in the stage's directory that `load` reads, by name.

        Args:
            run: The run that is being exported.
        """
        return {}

    @classmethod
    def redact_export(
        cls, run: Run, records: dict[str, Record], files: dict[str, bytes]
    ) -> tuple[dict[str, Record], dict[str, bytes]]:
        """Returns `records` and `files` without the words that occur in only one caption.

        Args:
            run: The run that is being exported.
            records: The exported stages' records, by stage name.
            files: The export's files, by name.
        """
        return records, files

    @classmethod
    def get_reuse_keys(cls) -> list[str]:
        """Returns the config keys with which another run can start from this stage's weights."""
        return [f"{cls.name}.{'init_from' if 'init_from' in cls.settings else 'pretrained'}"]

    @property
    def steps(self) -> int:
        """The number of training steps, which is 0 for a pretrained stage."""
        return 0 if self.s.get("pretrained") else self.s.steps

    @property
    def is_new(self) -> bool:
        return find_latest_step(self.directory) is None

    @property
    def is_done(self) -> bool:
        return find_latest_step(self.directory) == self.steps

    @property
    def origin_path(self) -> str:
        return self.s.get("pretrained") or self.s.get("init_from", "")

    @cached_property
    def origin(self) -> Run | None:
        """The run in `pretrained` or `init_from`, or None once this stage has a checkpoint."""
        return open_run(self.origin_path) if self.origin_path and self.is_new else None

    def describe_missing_origin(self, dependency: str, key: str) -> str:
        """Returns the error message for an `init_from` without a stage that it was trained on.

        Args:
            dependency: That stage's output, such as "codes".
            key: The config key that imports that stage.
        """
        return f"{self.name}.init_from needs that run's {dependency}. Set {key}={self.origin_path}."


def describe_differences(
    source: str, stored: Mapping, current: Mapping, prefix: str = ""
) -> Iterator[str]:
    """Yields an error message for each setting in `current` that differs in the run `source`."""
    for key, value in current.items():
        if stored.get(key) != value:
            yield f"{source} has {prefix}{key}={stored.get(key)}, but this config has {value}."
