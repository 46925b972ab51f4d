#!/usr/bin/env bash
# Trains on this machine: launch/gpu_host.sh [--dry-run] --config=... [FLAGS]
# One process drives every GPU. PROCESSES=N starts one per device, connected over loopback.
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

process_count=${PROCESSES:-1}
if ((process_count == 1)); then
  exec_command "${train_command[@]}"
  exit
fi

pids=()
for ((id = 0; id < process_count; id++)); do
  exec_command env "JAX_LOCAL_DEVICE_IDS=$id" "${train_command[@]}" \
    "--coordinator=127.0.0.1:${PORT:-29500}" "--processes=$process_count" "--process-id=$id" &
  pids+=($!)
done

stop_processes() { kill -TERM "${pids[@]}" 2>/dev/null || true; }
trap stop_processes INT TERM
status=0
for _ in "${pids[@]}"; do
  wait -n || { status=$? && break; }
done
stop_processes
wait
exit "$status"
