"""The training loop and its hooks."""

import contextlib
import gzip
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import override

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.tree_util import Partial

from tests.helpers import flip_random_bit, read_logged_values
from tests.training.least_squares import make_context, train_least_squares
from ufc_jax.errors import Stopped, UserError
from ufc_jax.storage.checkpoints import (
    TrainState,
    find_best_checkpoint,
    find_latest_step,
    list_checkpoint_steps,
    quarantine_corrupt_checkpoints,
    read_params,
)
from ufc_jax.training import compilation, peak_rates
from ufc_jax.training.hooks import base, progress
from ufc_jax.training.hooks.log_writer import LogCallbackHook
from ufc_jax.training.loop import Stage, train_and_evaluate
from ufc_jax.training.prefetch import PREFETCH_BATCH_COUNT
from ufc_jax.training.programs import get_abstract_state


@pytest.fixture(scope="module")
def uninterrupted_params(tmp_path_factory):
    return train_least_squares(tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture(scope="module")
def run_at_step_30(tmp_path_factory):
    train_least_squares(directory := tmp_path_factory.mktemp("step_30"), steps=30)
    return directory


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_and_resume_is_exact(tmp_path, uninterrupted_params, signal_number):
    previous_handler = signal.getsignal(signal_number)
    with pytest.raises(Stopped, match=r"Saved toy at step 1[456]"):
        train_least_squares(
            tmp_path, on_step=lambda x: x == 12 and os.kill(os.getpid(), signal_number)
        )
    assert 12 < find_latest_step(tmp_path) < 20
    assert signal.getsignal(signal_number) is previous_handler
    np.testing.assert_array_equal(train_least_squares(tmp_path), uninterrupted_params)


def test_signal_during_the_final_evaluation_stops_after_saving(tmp_path):
    with pytest.raises(Stopped, match="Finished toy"):
        train_least_squares(
            tmp_path, 2, compute_metrics=lambda _: signal.raise_signal(signal.SIGTERM) or {}
        )
    assert find_latest_step(tmp_path) == 2


def test_raising_steps_continues_and_the_log_holds_means(tmp_path, uninterrupted_params):
    train_least_squares(tmp_path, steps=20)
    np.testing.assert_array_equal(train_least_squares(tmp_path), uninterrupted_params)
    assert read_logged_values(tmp_path, "loss") == {10: 4.5, 20: 14.5, 30: 24.5, 40: 34.5}
    assert b"held_out/metric" in max(tmp_path.glob("events.*")).read_bytes()
    assert (tmp_path / "samples/0000040.png").exists()


def test_ema_is_saved_and_does_not_affect_training(tmp_path):
    train_least_squares(tmp_path, steps=20, average_share=0.5)
    weight = expected_ema = 0.0
    for step_index in range(40):
        weight -= 0.3 * (weight - step_index)
        expected_ema += (weight - expected_ema) / (1 + 0.5 * step_index)
    actual_ema = train_least_squares(tmp_path, average_share=0.5).mean()
    assert actual_ema == pytest.approx(expected_ema, abs=1e-3)


def test_hook_calls_are_ordered_and_metrics_are_read_one_step_late(tmp_path):
    calls = []

    class RecordingHook(base.TrainingHook):
        @override
        @contextlib.contextmanager
        def enter_stage(self, context):
            calls.append(f"enter {context.stage_name}")
            yield
            calls.append("exit")

        @override
        def before_step(self, context):
            calls.append(f"before {context.step}")

        @override
        def on_step_metrics(self, context, step, metrics):
            assert metrics["loss"].compute() == step - 1
            calls.append(f"metrics {step}")

        @override
        def is_due(self, context):
            return context.step == 3

        @override
        def after_step(self, context):
            calls.append(f"after {context.state.step}")

        @override
        def on_log(self, context, metrics):
            calls.append(f"log {min(metrics)}")

        @override
        def on_samples(self, context, image):
            calls.append(f"samples {image.width}")

        @override
        def before_checkpoint(self, context):
            calls.append(f"checkpoint {context.step}")

    train_least_squares(tmp_path, steps=4, user_hooks=[RecordingHook()])
    assert calls == [
        *("enter toy", "before 1", "before 2", "metrics 1"),
        *("before 3", "metrics 2", "metrics 3", "after 3", "before 4", "metrics 4"),
        *("log data_wait", "log held_out/metric", "samples 4", "checkpoint 4", "exit"),
    ]


@pytest.mark.parametrize("nan_index", [24, 29])
def test_non_finite_loss_stops_with_the_last_valid_checkpoint(tmp_path, nan_index):
    with pytest.raises(UserError, match=f"not finite at step {nan_index + 1}"):
        train_least_squares(tmp_path, get_target=lambda x: np.nan if x == nan_index else x)
    assert find_latest_step(tmp_path) == 20
    assert np.isfinite(read_params(tmp_path)["w"]).all()


def test_sustained_tenfold_loss_stops_the_stage_and_a_spike_does_not(tmp_path):
    def compute_loss(step_index):
        return 500 if step_index in (5, 6) or step_index >= 21 else 5

    with pytest.raises(UserError, match="diverged from 5 to 500 at step 32"):
        train_least_squares(tmp_path, get_target=compute_loss, loss_may_grow=False)


def test_non_finite_held_out_loss_is_never_saved(tmp_path):
    with pytest.raises(UserError, match="held-out score is not finite at step 5"):
        train_least_squares(tmp_path, compute_metrics=lambda _: {"loss": np.nan}, review_every=5)
    assert find_best_checkpoint(tmp_path) is None and list_checkpoint_steps(tmp_path) == []


def raise_read_error(*_):
    raise UserError("a.png is not an image.")


@pytest.mark.parametrize("error_index", [2, 17, 39])
def test_unreadable_batch_saves_before_stopping(tmp_path, uninterrupted_params, error_index):
    with pytest.raises(UserError, match=rf"^a\.png is not .*\nSaved toy at step {error_index}"):
        train_least_squares(
            tmp_path, get_target=lambda x: raise_read_error() if x == error_index else x
        )
    assert find_latest_step(tmp_path) == error_index
    np.testing.assert_array_equal(train_least_squares(tmp_path), uninterrupted_params)


def test_unreadable_first_batch_saves_nothing(tmp_path):
    with pytest.raises(UserError, match=r"^a\.png is not an image\.$"):
        train_least_squares(tmp_path, get_target=raise_read_error)
    assert find_latest_step(tmp_path) is None


def test_unreadable_held_out_image_saves_before_stopping(tmp_path):
    with pytest.raises(UserError, match=r"^a\.png is not .*\nSaved toy at step 3"):
        train_least_squares(tmp_path, compute_metrics=raise_read_error, review_every=3)
    assert find_latest_step(tmp_path) == 3


def train_until_disk_is_full(directory):
    def set_file_size_limit(step_index):
        if step_index == 25:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    train_least_squares(Path(directory), on_step=set_file_size_limit)


def test_failed_write_stops_with_the_last_valid_checkpoint(tmp_path, uninterrupted_params):
    # A subprocess isolates the file size limit and Orbax's unfinished writers.
    code = "import sys, tests.training.test_loop as t; t.train_until_disk_is_full(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert f"Cannot save step 30 in {tmp_path}/checkpoints: File too large" in result.stderr
    assert find_latest_step(tmp_path) == 20
    np.testing.assert_array_equal(train_least_squares(tmp_path), uninterrupted_params)


def test_throughput_excludes_compilation_and_evaluation(tmp_path, monkeypatch):
    """On the fake clock a step takes 2 seconds, and a compilation or an evaluation 1,000."""
    durations, compile_step = [], compilation.compile_step
    monkeypatch.setattr(base, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    monkeypatch.setattr(
        compilation, "compile_step", lambda *args: durations.append(1000) or compile_step(*args)
    )
    train_least_squares(
        tmp_path,
        steps=20,
        on_step=lambda _: durations.append(2),
        compute_metrics=lambda _: durations.append(1000) or {},
        review_every=5,
    )
    assert read_logged_values(tmp_path, "examples_per_second") == {10: 8 / 2, 20: 8 / 2}
    assert read_logged_values(tmp_path, "peak_memory_gb")[20] > 0.1


@pytest.mark.parametrize(("flop_count", "expected_fraction"), [(50, 0.5), (216, None)])
def test_flop_rate_above_the_peak_is_not_logged(
    tmp_path, monkeypatch, flop_count, expected_fraction
):
    rows, clock = [], SimpleNamespace(perf_counter=lambda: 0)
    monkeypatch.setattr(progress, "get_peak_flops", lambda _: 100)
    monkeypatch.setattr(base, "time", clock)
    hook, context = progress.ProgressHook(), make_context(tmp_path, [LogCallbackHook(rows.append)])
    with hook.enter_stage(context):
        context.step, context.step_flop_count, clock.perf_counter = 1, flop_count, lambda: 1
        hook.on_step_metrics(context, 1, {})
        hook.after_step(context)
    assert rows[0].get("share_of_peak") == expected_fraction


def test_cpu_peak_is_computed_from_cpu_time_and_core_count(monkeypatch):
    cpu_clock = itertools.count()  # one CPU second per measurement; there is no wall clock
    monkeypatch.setattr(peak_rates, "time", SimpleNamespace(process_time=lambda: next(cpu_clock)))
    monkeypatch.setattr(peak_rates.host, "count_cores", lambda: 4)
    assert peak_rates.get_peak_flops.__wrapped__("cpu") == 4 * 2 * 1024**3


def test_profile_is_recorded_without_changing_the_result(tmp_path, uninterrupted_params):
    np.testing.assert_array_equal(train_least_squares(tmp_path, profile=True), uninterrupted_params)
    (trace,) = tmp_path.glob("plugins/profile/*/perfetto_trace.json.gz")
    assert b"train_step" in gzip.decompress(trace.read_bytes())


def test_batches_are_prefetched_concurrently(tmp_path):
    barrier = threading.Barrier(count := PREFETCH_BATCH_COUNT, timeout=60)
    train_least_squares(tmp_path, steps=count, get_target=lambda x: x + 0 * barrier.wait())
    assert read_logged_values(tmp_path, "loss") == {count: (count - 1) / 2}


@pytest.mark.parametrize(("planned_size", "expected_traces"), [(3, []), (5, ["loop"])])
def test_planned_program_is_reused_only_if_shapes_match(tmp_path, planned_size, expected_traces):
    traces, context = [], make_context(tmp_path, [], steps=2)

    def make_step_fn(label, frozen):
        def add_frozen(frozen, state, *_):
            traces.append(label)
            return TrainState(state.step + 1, {"w": state.params["w"] + frozen.sum()}, {}), {}

        return Partial(add_frozen, frozen)

    def init_state(_):
        return TrainState(jnp.zeros((), int), {"w": jnp.zeros(2)}, {})

    planned_fn = make_step_fn("planner", np.zeros(planned_size, np.float32))
    abstract_state = get_abstract_state(init_state, False, context.mesh)
    planned = compilation.StepProgram(planned_fn, abstract_state, None, context.mesh)
    assert planned.compiled and traces.pop() == "planner"
    stage = Stage(init_state, make_step_fn("loop", np.ones(3, np.float32)), None)
    train_and_evaluate(stage, context, planned_program=planned)
    assert traces == expected_traces
    assert context.state.params["w"].tolist() == [6, 6]


def test_best_checkpoint_is_retained_and_overfitting_warns_once(tmp_path, caplog):
    # The parameters lag the step number by 3.3, so the loss is lowest at step 15.
    options = {"compute_metrics": lambda w: {"loss": 1 + abs(w.mean() - 11.7)}, "review_every": 5}
    train_least_squares(tmp_path, **options)
    assert list_checkpoint_steps(tmp_path) == [15, 30, 40]
    assert find_best_checkpoint(tmp_path).step == 15
    assert read_params(tmp_path, 15)["w"].mean() == pytest.approx(11.7, abs=0.1)
    assert sum("overfitting" in x and "step 15" in x for x in caplog.messages) == 1
    train_least_squares(tmp_path, steps=60, **options)
    assert list_checkpoint_steps(tmp_path) == [15, 50, 60]


def test_training_continues_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    may_finalize, finalize = threading.Event(), ocp.CompositeCheckpointHandler.finalize

    def wait_and_finalize(*args):
        assert may_finalize.wait(60)
        finalize(*args)

    def release_checkpoint(step_index):
        if step_index == 18:
            assert list_checkpoint_steps(tmp_path) == []
            may_finalize.set()

    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", wait_and_finalize)
    train_least_squares(tmp_path, steps=20, on_step=release_checkpoint)
    assert read_params(tmp_path, 10)["w"].mean() == pytest.approx(6.7, abs=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_flipped_bit_is_detected_and_the_previous_step_resumes(
    tmp_path, run_at_step_30, uninterrupted_params, caplog, seed
):
    shutil.copytree(run_at_step_30, tmp_path, dirs_exist_ok=True)
    flip_random_bit(tmp_path / "checkpoints/30/params", seed)
    with pytest.raises(UserError, match=r"checkpoints/30 is damaged(.|\n)*\[20\]"):
        read_params(tmp_path)
    quarantine_corrupt_checkpoints(tmp_path, is_resuming=True)
    assert "Falling back to step 20" in caplog.text
    np.testing.assert_array_equal(train_least_squares(tmp_path), uninterrupted_params)
    assert len([*tmp_path.glob("checkpoints/30.*.damaged")]) == 1


def test_nothing_is_quarantined_if_every_checkpoint_is_corrupt(tmp_path, run_at_step_30):
    shutil.copytree(run_at_step_30, tmp_path, dirs_exist_ok=True)
    for step in (20, 30):
        flip_random_bit(tmp_path / f"checkpoints/{step}/params")
    with pytest.raises(UserError, match="No earlier checkpoint is intact"):
        quarantine_corrupt_checkpoints(tmp_path, is_resuming=True)
    assert list_checkpoint_steps(tmp_path) == [20, 30]
