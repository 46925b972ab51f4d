#!/usr/bin/env bash
# The job that slurm.sh submits: slurm_job.sh NOTICE RESTARTS COMMAND...
# Slurm runs a copy of this file, so it cannot source common.sh.
set -u
notice_seconds=$1 max_restarts=$2
shift 2
stop_timeout=$((notice_seconds * 4 / 5)) # the remainder is for requeueing

# SIGUSR1 announces the time limit. SIGTERM is scancel, or a preemption that Slurm requeues itself.
signal_time='' cancelled=false
trap 'signal_time=$SECONDS' USR1
trap 'cancelled=true' TERM

# The first task to exit must not kill those still saving, nor leave them waiting indefinitely.
srun "--cpus-per-task=$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 "--wait=$notice_seconds" "$@" &
srun_pid=$!
is_running() { kill -0 "$srun_pid" 2>/dev/null; }

while is_running && [[ ! $signal_time ]]; do wait "$srun_pid"; done
if is_running; then
  echo "The time limit is near, so the run saves and stops."
  scancel --signal=TERM "$SLURM_JOB_ID" # srun would kill its tasks on SIGTERM
  while is_running && ((SECONDS - signal_time < stop_timeout)); do sleep 0.1; done
fi
if is_running; then
  echo "The run has not stopped after $stop_timeout s. Its last checkpoint is intact. Raise NOTICE."
  status=143
else
  wait "$srun_pid"
  status=$?
fi

# A job that exits within a preemption's grace time counts as failed, unless it requeues itself.
is_preempted() { scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[0-9]'; }

if $cancelled || ((status <= 1)) || ! { [[ $signal_time ]] || is_preempted; }; then
  exit "$status"
elif ! is_preempted && ((signal_time < notice_seconds)); then
  echo "Not requeued: the job ran for only $signal_time s. Raise the time limit, or lower NOTICE."
elif ((${SLURM_RESTART_COUNT:-0} >= max_restarts)); then
  echo "Not requeued: the job has reached RESTARTS=$max_restarts. The same command resumes."
else
  scontrol requeue Incomplete "$SLURM_JOB_ID" # without Incomplete, it requeues a cancelled job too
fi
exit "$status"
