"""Writes a stage's log: metrics.jsonl, TensorBoard events and sample grids."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, override

import numpy as np
from PIL import Image

from ufc_jax.filesystem import open_atomic, path_exists, write_atomic
from ufc_jax.optional_imports import block_import
from ufc_jax.storage.records import LOG_FILE, LogRow, get_log_directory, read_log_rows
from ufc_jax.training.hooks.base import TrainingContext, TrainingHook

# tensorboardX imports PyTorch where it is installed, for one annotation. That takes seconds.
with block_import("torch"):
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog

UPLOAD_INTERVAL_SECONDS = 60


@dataclasses.dataclass
class LogCallbackHook(TrainingHook):
    """Passes each row to `callback`, in the format of `read_log`."""

    callback: Callable[[LogRow], object]

    @override
    def on_log(self, context: TrainingContext, metrics: Mapping[str, float]) -> None:
        self.callback({"stage": context.stage_name, "step": context.step, **metrics})


class LogWriterHook(TrainingHook):
    """Writes in the loop's thread, so that a full disk raises an error instead of hanging.

    Objects in a bucket cannot be appended to, so they are written locally and then uploaded.
    """

    @override
    @contextlib.contextmanager
    def enter_stage(self, context: TrainingContext) -> Iterator[None]:
        self.directory, self.local_directory = (
            context.directory,
            get_log_directory(context.directory),
        )
        self.uploaded_sizes, self.upload_time = dict[Path, int](), time.monotonic()
        # Steps after the checkpoint will run again, so their rows are dropped.
        rows = (
            read_log_rows(self.directory / LOG_FILE)
            if path_exists(self.directory / LOG_FILE)
            else []
        )
        lines = (json.dumps(row) + "\n" for row in rows if row["step"] <= context.start_step)
        write_atomic(self.local_directory / LOG_FILE, "".join(lines).encode())
        self._open_event_file(context.start_step)
        self._write_event(context.start_step + 1, session_log=SessionLog(status=SessionLog.START))
        try:
            yield
        finally:
            self.events.close()
            self._upload_files()

    @override
    def on_log(self, context: TrainingContext, metrics: Mapping[str, float]) -> None:
        with (self.local_directory / LOG_FILE).open("a") as file:
            print(json.dumps({"step": context.step, **metrics}), file=file)
        for name, value in metrics.items():
            self._write_event(context.step, summary=summary.scalar(name, value))
        if time.monotonic() > self.upload_time + UPLOAD_INTERVAL_SECONDS:
            self._upload_files()

    @override
    def on_samples(self, context: TrainingContext, image: Image.Image) -> None:
        with open_atomic(self.directory / f"samples/{context.step:07d}.png") as file:
            image.save(file, "PNG")
        image_summary = summary.image("samples", np.asarray(image), dataformats="HWC")
        self._write_event(context.step, summary=image_summary)
        if self.local_directory != self.directory:  # so that each image is uploaded only once
            self.events.close()
            self._open_event_file(context.step)

    @override
    def before_checkpoint(self, context: TrainingContext) -> None:
        self._upload_files()  # so that the log never ends before the latest checkpoint

    def _open_event_file(self, step: int) -> None:
        self.events = EventsWriter(str(self.local_directory / "events"), f".{step}")

    def _write_event(self, step: int, **fields: Any) -> None:
        self.events.write_event(Event(wall_time=time.time(), step=step, **fields))
        self.events.flush()

    def _upload_files(self) -> None:
        paths = self.local_directory.rglob("*") if self.local_directory != self.directory else ()
        for path in filter(Path.is_file, paths):
            if self.uploaded_sizes.get(path) != (size := path.stat().st_size):
                destination = self.directory / path.relative_to(self.local_directory)
                write_atomic(destination, path.read_bytes())
                self.uploaded_sizes[path] = size
        self.upload_time = time.monotonic()
