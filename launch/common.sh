# shellcheck shell=bash
# Shared by the launch scripts. With --dry-run as the first argument, they only print commands.
set -euo pipefail

dry_run=false
if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
# shellcheck disable=SC2034
train_command=("${PYTHON:-python}" -m ufc_jax.main train "$@")

# Prints its arguments as one command line, quoted for any POSIX shell.
quote_arguments() {
  local word words=()
  for word; do
    [[ $word =~ ^[a-zA-Z0-9_./:=@,+-]+$ ]] || word="'${word//\'/\'\\\'\'}'"
    words+=("$word")
  done
  printf '%s\n' "${words[*]}"
}

# Replaces this shell with the command, so that signals reach it.
exec_command() {
  if $dry_run; then quote_arguments "$@"; else exec "$@"; fi
}

log_message() { printf '%s\n' "$*" >&2; }
exit_with_error() { log_message "error: $*" && exit 1; }

# Bounds a run that is always interrupted before its next checkpoint.
max_restarts=${RESTARTS:-100}
[[ $max_restarts =~ ^(0|[1-9][0-9]*)$ ]] ||
  exit_with_error "RESTARTS must be a non-negative integer, not $max_restarts."
