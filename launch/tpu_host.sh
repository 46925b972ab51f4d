#!/usr/bin/env bash
# What tpu_pod.sh runs on each host, from ~/.ufc-jax. gcloud repeats a command whose connection
# drops, so every subcommand is idempotent.
# shellcheck disable=SC2329  # the first argument names the function
set -euo pipefail
cd "$(dirname "$0")"

# The run holds the lock. Unlike a PID file, it cannot survive a reboot.
is_running() { ! flock --shared --nonblock lock true; }

# report RUN_ID: prints this host's state and the last line of its log.
report() {
  local state=idle
  if is_running; then
    if [[ $(<run) == "$1" ]]; then state=running; else state=busy; fi
  elif [[ -s outcome && $(<run) == "$1" ]]; then
    state=$(<outcome)
  fi
  [[ $state == busy || ! -e stopped ]] || state=stopped
  printf '%s %s\n' "$state" "$(tail -n 1 log 2>/dev/null | cut -c -300)"
}

# Prints the end of the log if the run failed on this host.
explain() {
  [[ $(<outcome) != failed ]] || printf '== %s\n%s\n' "$(hostname)" "$(tail -n 20 log)"
}

# Terminates the run, allowing 300 s for a checkpoint, and clears its outcome.
reset() {
  if is_running; then
    kill -TERM -- "-$(<pid)" || true
    flock --shared --wait 300 lock true || kill -KILL -- "-$(<pid)" || true
  fi
  rm -f outcome
}

stop() { touch stopped && reset; }

# start RUN_ID ATTEMPT_ID INSTALL COMMAND...: at most once per attempt, and one run at a time.
start() {
  ! grep -qsxF "$2" attempts || return 0
  exec 9>>lock
  flock --wait 5 9 || return 0
  echo "$1" >run
  echo "$2" >>attempts
  rm -f outcome stopped pid
  setsid bash tpu_host.sh supervise "${@:3}" </dev/null >>log 2>&1 &
  echo $! >pid
}

supervise() {
  trap : TERM # only the trainer handles SIGTERM
  local status=0
  bash tpu_host.sh train "$@" || status=$?
  case $status in
    0) echo finished ;;
    130 | 143) echo interrupted ;;
    *) echo "Exit status $status." >&2 && echo failed ;;
  esac >outcome
}

train() {
  rm -rf code
  tar -xf bundle.tar
  if $1; then install_package; fi
  local python=$2
  [[ $python != [!/]*/* ]] || python=$HOME/$python
  # Otherwise systemd deletes a logged-out user's semaphores, which indexing needs.
  sudo -n loginctl enable-linger "$(id -un)" 2>/dev/null || true
  cd files
  exec "$python" "${@:3}"
}

# The VM image's Python is too old, so uv downloads a newer one.
install_package() {
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --upgrade --target tools uv
  tools/bin/uv venv --quiet --allow-existing --python 3.14 venv
  tools/bin/uv pip install --python venv/bin/python --constraint code/requirements.lock \
    --reinstall-package ufc-jax './code[tpu]'
  PATH=$PWD/venv/bin:$PATH
}

# On one line, because a newer copy of this file may replace it while it runs.
"$@"; exit
