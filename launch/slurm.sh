#!/usr/bin/env bash
# Submits a job: NODES=2 GPUS=8 launch/slurm.sh [--dry-run] --config=... [FLAGS]
# Set the partition, account and time in SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT.
# NOTICE seconds before its time limit the job saves and requeues itself.
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

notice_seconds=${NOTICE:-300}
[[ $notice_seconds =~ ^[1-9][0-9]*$ ]] ||
  exit_with_error "NOTICE must be a positive number of seconds, not $notice_seconds."

# Under Slurm, JAX gives each task one GPU. B: signals the job script, not its tasks.
exec_command sbatch --job-name=ufc-jax "--nodes=${NODES:-1}" "--ntasks-per-node=${GPUS:-8}" \
  "--gpus-per-node=${GPUS:-8}" "--cpus-per-task=${CPUS:-8}" \
  --requeue --open-mode=append "--signal=B:USR1@$notice_seconds" \
  "$(dirname "$0")/slurm_job.sh" "$notice_seconds" "$max_restarts" \
  "${train_command[@]}" --coordinator=auto
