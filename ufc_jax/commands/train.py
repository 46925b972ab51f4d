"""Run every stage that a config needs. Finished stages are skipped, and others resume."""

import argparse
import contextlib
import logging
from pathlib import Path

from ufc_jax.errors import UserError
from ufc_jax.filesystem import list_directory, to_path

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any setting can follow, as in --config.data.path=PATH. See docs/training.md."
    parser.add_argument(
        "--config",
        help="a config file, or a built-in config's name (default: the one in --workdir)",
    )
    parser.add_argument("--workdir", help="a directory, or gs://bucket/path (default: runs/NAME)")
    parser.add_argument("--profile", action="store_true", help="profile five steps of each stage")
    host_group = parser.add_argument_group("multi-host training")
    host_group.add_argument(
        "--coordinator", help="host 0's HOST:PORT; or auto, on a TPU pod or Slurm"
    )
    host_group.add_argument("--processes", type=int, help="the number of hosts")
    host_group.add_argument("--process-id", type=int, help="this host's index, from 0")


def run(args: argparse.Namespace) -> None:
    from ufc_jax.parallel import distributed
    from ufc_jax.parallel.host_failures import exit_on_any_failure
    from ufc_jax.pipeline.configs import load_config, load_stored_config
    from ufc_jax.pipeline.loading import format_usage
    from ufc_jax.pipeline.stages import get_final_stage
    from ufc_jax.pipeline.training import train
    from ufc_jax.storage.opening import is_workdir

    if args.config is not None:
        config = load_config(args.config, args.overrides)
    elif args.workdir is not None and is_workdir(args.workdir):
        config = load_stored_config(args.workdir, args.overrides)
    else:
        raise UserError(
            "Pass --config, or the --workdir of a run to resume with its stored config."
        )
    workdir = f"runs/{Path(args.config).stem}" if args.workdir is None else args.workdir
    if args.coordinator:
        distributed.initialize_distributed(args.coordinator, args.processes, args.process_id)
    with exit_on_any_failure() if args.coordinator else contextlib.nullcontext():
        train(config, workdir, profile=args.profile)
    if (spec := get_final_stage(config)).model:
        log.info(
            "Next: python -m ufc_jax.main generate --model=%s --out=images --text=...", workdir
        )
        return
    samples_directory = to_path(workdir) / spec.name / "samples"
    for name in list_directory(samples_directory)[-1:]:
        log.info("Latest samples: %s", samples_directory / name)
    log.info("Next: %s", format_usage(spec, workdir))
