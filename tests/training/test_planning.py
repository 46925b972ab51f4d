"""The memory planner, and the counts of FLOPs and memory traffic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from ml_collections import ConfigDict

from tests.helpers import NO_EVALS, format_flags, read_logged_values
from ufc_jax import UserError
from ufc_jax.main import main
from ufc_jax.parallel import devices
from ufc_jax.parallel.batched_inference import apply_batched
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.training.gradient_accumulation import accumulate_gradients
from ufc_jax.training.planning.flop_count import count_matmul_cost
from ufc_jax.training.planning.memory_planner import USABLE_MEMORY_FRACTION, plan_memory
from ufc_jax.training.planning.memory_traffic import count_memory_traffic
from ufc_jax.training.programs import Program

BATCH_SIZE, TOKEN_COUNT, WIDTH, LAYER_COUNT = 8, 4096, 32, 12
ACTIVATION_BYTES = 4 * TOKEN_COUNT * WIDTH  # per example and layer
AMPLE_MEMORY = 2**40


def make_mlp_program(accumulate, remat):
    def apply_layers(kernels, x):
        for kernel in kernels:
            x = jnp.tanh(x @ kernel)
        return x

    def loss_fn(kernels, batch):
        x = batch[:, None, None] * jnp.arange(TOKEN_COUNT * WIDTH).reshape(TOKEN_COUNT, WIDTH)
        if not remat:
            return apply_layers(kernels, x).mean()
        apply_block = jax.checkpoint(lambda x, block: (apply_layers(block, x), None))
        return jax.lax.scan(apply_block, x, kernels.reshape(4, -1, WIDTH, WIDTH))[0].mean()

    def step_fn(state, batch, *_):
        grads, _ = accumulate_gradients(
            lambda *args: (jax.grad(loss_fn)(*args), None), state.params, batch, accumulate
        )
        return state._replace(params=state.params - grads), {}

    def init_fn(_):
        return TrainState(jnp.zeros((), int), jnp.ones((LAYER_COUNT, WIDTH, WIDTH)), {})

    return Program(init_fn, Partial(step_fn), np.zeros(BATCH_SIZE, np.float32))


def plan_mlp(memory_limit, accumulate=None, remat=None):
    config = ConfigDict({"batch_size": BATCH_SIZE, "accumulate": accumulate, "remat": remat})
    return plan_memory("mlp", config, make_mlp_program, make_mesh(0), memory_limit)


def test_ample_memory_needs_no_accumulation_or_compilation():
    plan = plan_mlp(AMPLE_MEMORY)
    assert plan.settings == {"accumulate": 1, "remat": False} and "compiled" not in vars(plan)


def test_accumulation_is_preferred_to_remat():
    full_batch_bytes = plan_mlp(AMPLE_MEMORY).required_bytes
    assert full_batch_bytes > BATCH_SIZE * LAYER_COUNT * ACTIVATION_BYTES
    plan = plan_mlp(memory_limit := full_batch_bytes // 2)
    assert plan.settings["accumulate"] in (4, 8) and not plan.settings["remat"]
    assert plan.required_bytes <= USABLE_MEMORY_FRACTION * memory_limit


def test_remat_is_the_last_option_and_explicit_settings_are_respected():
    one_example_bytes = plan_mlp(AMPLE_MEMORY, accumulate=BATCH_SIZE).required_bytes
    assert plan_mlp(one_example_bytes).settings == {"accumulate": BATCH_SIZE, "remat": True}
    with pytest.raises(UserError, match=r"^mlp needs at least .*\nLeave mlp.remat unset, .*$"):
        plan_mlp(one_example_bytes, remat=False)


def test_oversized_stage_is_rejected_before_any_stage_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices, "get_memory_limit", lambda: 10**9)
    settings = {"ufc_bert.network.width": 4096, "ufc_bert.network.heads": 32}
    settings |= {"ufc_bert.fidelity_weight": 0, "autoregressive.enabled": False}  # less to trace
    assert main(["--config=smoke", f"--workdir={tmp_path}", *format_flags(settings)]) == 1
    first_line, *_, cause, remedy = capsys.readouterr().err.splitlines()
    assert first_line == "devices: 1 x cpu, with 1 GB each"
    assert cause.startswith("error: ufc_bert needs at least 3.") and "Lower ufc_bert." in remedy
    assert not list(tmp_path.glob("*/checkpoints"))


@pytest.mark.slow
def test_run_trains_with_the_planned_settings(smoke, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices, "get_memory_limit", lambda: 20 * 2**20)
    settings = {"vqgan.pretrained": smoke, "ufc_bert.steps": 2, "ufc_bert.batch_size": 512}
    settings |= NO_EVALS | {"ufc_bert.fidelity_weight": 0, "autoregressive.enabled": False}
    assert main(["--config=smoke", f"--workdir={tmp_path}", *format_flags(settings)]) == 0
    assert "ufc_bert: it fits with accumulate=" in capsys.readouterr().err
    assert 3 < read_logged_values(tmp_path / "ufc_bert", "msm")[2] < 5  # log(64 codes) is 4.2


def test_out_of_memory_error_has_two_lines():
    allocate_petabytes = jax.jit(lambda x: jnp.broadcast_to(x, (2**25, 2**25)))
    with pytest.raises(UserError, match=r"^The device ran out of memory.\n.*$"):
        apply_batched(allocate_petabytes, np.zeros(1, np.float32), 1)


def test_flop_count_matches_a_manual_count():
    def network_fn(x, w, image, kernel):
        _unused = x @ w.T @ w
        y, _ = jax.lax.scan(lambda x, _: (x @ w, None), x, length=5)
        y = jax.lax.cond(y[0, 0] > 0, lambda: y @ w @ w, lambda: y @ w)
        return y, jax.lax.conv(image, kernel, (2, 2), "SAME")

    inputs = map(np.zeros, [(3, 7), (7, 7), (2, 4, 10, 10), (6, 4, 3, 3)])
    cost = count_matmul_cost(jax.jit(network_fn).trace(*inputs), device_count=2)
    assert 2 * cost.flops == 6 * (2 * 3 * 7 * 7) + 2 * (2 * 6 * 5 * 5) * (4 * 3 * 3)


def test_memory_traffic_matches_a_manual_count():
    hlo_text = """
%body (p: f32[10]) -> f32[10] {
  %p = f32[10]{0} parameter(0)
  ROOT %add = f32[10]{0} fusion(%p), kind=kLoop, calls=%inside
}

ENTRY %main (x: bf16[100]) -> f32[10] {
  %x = bf16[100]{0} parameter(0)
  %start = (bf16[100]{0}, bf16[800]{0}) all-gather-start(%x), dimensions={0}
  %gathered = bf16[800]{0} all-gather-done(%start)
  %matmul = (f32[10]{0}, s8[4096]{0}) custom-call(%gathered, %x), custom_call_target="blas"
  %y = f32[10]{0} get-tuple-element(%matmul), index=0
  ROOT %loop = f32[10]{0} while(%y), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}"""
    assert count_memory_traffic(hlo_text) == (1600 + 200 + 40 + 3 * 80, 1600)


def test_plan_command_counts_transformer_flops_without_data(capsys):
    sizes = {"network.layers": 1, "network.width": 512, "fidelity_weight": 0, "batch_size": 8}
    settings = {f"ufc_bert.{key}": value for key, value in sizes.items()}
    assert main(["plan", "--config=m2c", "--stage=ufc_bert", *format_flags(settings)]) == 0
    heading, _, row = (x.strip("| ").split(" | ") for x in capsys.readouterr().out.split("\n")[2:5])
    cells = dict(zip(heading, row, strict=True))
    # 10 sequences are packed into 3,232 tokens, attend when padded to 504, and need 2,048 logits.
    forward_flops = 3232 * 24 * 512**2 + 10 * 4 * 504**2 * 512 + 2 * 2048 * 512 * 1024
    assert float(cells["TFLOP"]) == pytest.approx(3 * forward_flops / 1e12, rel=0.01)
    assert (cells["accumulate"], cells["Collectives, GB"]) == ("1", "0")
