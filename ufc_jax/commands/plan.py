"""Compile each stage's largest step, and print its estimated cost. No data is read."""

import argparse
import tempfile
from pathlib import Path

from ufc_jax.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any setting can follow, as in --config.data.width=128. See docs/scaling.md."
    parser.add_argument(
        "--config", required=True, help="a config file, or a built-in config's name"
    )
    parser.add_argument("--stage", help="(default: all that the config trains)")
    parser.add_argument(
        "--devices", help="GPUs to simulate: 8xh100, 4xa100, 1xrtx4090 (default: local devices)"
    )


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def run(args: argparse.Namespace) -> None:
    from ufc_jax.contracts.stage import Job
    from ufc_jax.parallel import devices
    from ufc_jax.parallel.mesh import make_mesh
    from ufc_jax.pipeline.checks import check_settings
    from ufc_jax.pipeline.configs import load_config
    from ufc_jax.pipeline.planning import get_plannable_stages, plan_stage_memory
    from ufc_jax.training.planning.aot_topology import use_target_devices
    from ufc_jax.training.planning.costs import COST_HEADINGS, ProgramCost

    config = load_config(args.config, args.overrides)
    with (
        use_target_devices(args.devices) as (target_devices, memory_bytes),
        tempfile.TemporaryDirectory() as empty_workdir,
    ):
        job = Job(config, Path(empty_workdir))
        check_settings(job, len(target_devices), only_stage=args.stage)
        mesh = make_mesh(config.fsdp, target_devices)
        if not (stages := {stage.name: stage for stage in get_plannable_stages(job)}):
            raise UserError("This config has no stage whose size is known before the data is read.")
        if args.stage and args.stage not in stages:
            raise UserError(f"This config trains {', '.join(stages)}, and no {args.stage}.")
        print(f"devices: {devices.describe_devices(mesh, memory_bytes)}\n")
        headings = "Stage", "accumulate", "remat", *COST_HEADINGS, "Step, s (est.)", "Hours (est.)"
        _print_row(*headings)
        _print_row(*["---"] * len(headings))
        for name in [args.stage] if args.stage else stages:
            trial = plan_stage_memory(stages[name], mesh, memory_bytes)
            costs = ProgramCost.from_compiled(trial.compiled, trial.matmul_cost.flops)
            seconds = costs.estimate_seconds(mesh.devices.flat[0].device_kind, mesh.size)
            planned_values = (trial.settings.get(key, "") for key in ("accumulate", "remat"))
            hours = seconds * config[name].steps / 3600
            _print_row(
                name, *planned_values, *costs.format_cells(), f"{seconds:.2g}", f"{hours:,.1f}"
            )
    print("\nValues are per device and step. Times are estimated from the compiled program.")
