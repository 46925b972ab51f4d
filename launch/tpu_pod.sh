#!/usr/bin/env bash
# Trains on a TPU pod: TPU=name ZONE=zone launch/tpu_pod.sh [--dry-run] --workdir=gs://... [FLAGS]
# The run is detached. This script monitors and resumes it: run it again to reattach, or with only
# --stop to save and stop. CREATE='FLAGS of queued-resources create' lets it create the pod.
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

: "${TPU:?name the pod}" "${ZONE:?name its zone}"
name=${TPU#*@}
checkout=$(dirname "$0")/..
run_id=$(quote_arguments "${train_command[@]}" | cksum | cut -d ' ' -f 1)
[[ ${PYTHON:-} ]] && install=false || install=true
keepalive_option=-oServerAliveInterval=30

run_gcloud() { (exec_command gcloud compute tpus "$@" "--zone=$ZONE" --quiet </dev/null); }
get_error_state() { if grep -q NOT_FOUND "$temp/errors"; then echo MISSING; else echo UNKNOWN; fi; }
get_state() {
  run_gcloud "$1" describe "$name" "--format=value($2)" 2>"$temp/errors" || get_error_state
}
run_on_hosts() {
  run_gcloud tpu-vm ssh "$TPU" --worker=all "--ssh-flag=$keepalive_option" "--command=$1"
}
make_host_command() { quote_arguments bash .ufc-jax/tpu_host.sh "$@"; }
has_host_state() { grep -qE "^($1)( |$)" <<<"$reports"; }

# Logs a status unless it equals the previous one.
log_status() {
  [[ $1 == "${last_status:-}" ]] || log_message "$1"
  last_status=$1
}

# Validates --workdir, and copies the files in --config and --import into the bundle.
process_flags() {
  local i flag value copy workdir=
  for ((i = 4; i < ${#train_command[@]}; i++)); do
    flag=${train_command[i]%%=*} value=${train_command[i]#*=}
    [[ $flag =~ ^--(workdir|config|import)$ ]] || continue
    [[ ${train_command[i]} == *=* ]] || { i=$((i + 1)) && value=${train_command[i]:-}; }
    [[ $flag != --workdir ]] || { workdir=$value && continue; }
    copy=$value # a relative path within the working directory needs no rewriting
    if [[ $value == [/~]* || /$value == */../* ]]; then copy=outside/$i/${value##*/}; fi
    [[ $value != \~/* ]] || value=$HOME/${value#*/}
    [[ -f $value ]] || continue
    mkdir -p "$(dirname "$temp/files/$copy")"
    cp "$value" "$temp/files/$copy"
    [[ ${train_command[i]} != "$flag="* ]] || copy=$flag=$copy
    train_command[i]=$copy
  done
  [[ $workdir == *://* || $workdir == [/~]* ]] ||
    exit_with_error "Set --workdir=gs://BUCKET/PATH, or an absolute path that all hosts mount."
}

# Called once, so that a resumed run uses the code that it started with.
create_bundle() {
  cp -R "$checkout"/{setup.py,requirements.lock,pyproject.toml,README.md} "$temp/code"
  cp -R "$checkout"/{ufc_jax,configs} "$temp/code"
  cp "$checkout/launch/tpu_host.sh" "$temp/.ufc-jax"
  tar -cf "$temp/.ufc-jax/bundle.tar" --exclude=__pycache__ -C "$temp" code files
}

# Starts all hosts together, because a host cannot join a running job.
start_run() {
  local attempt=${temp##*.}-$RANDOM
  run_gcloud tpu-vm scp --recurse "$temp/.ufc-jax" "$TPU:" --worker=all \
    "--scp-flag=$keepalive_option" &&
    run_on_hosts "$(make_host_command reset)" &&
    run_on_hosts "$(make_host_command start "$run_id" "$attempt" "$install" \
      "${train_command[@]}" --coordinator=auto)"
}

create_pod() {
  local flags
  read -ra flags <<<"${CREATE//$'\n'/ }"
  run_gcloud queued-resources create "$name" "--node-id=$name" "${flags[@]}"
}

# A preempted pod cannot be restarted. It has to be requested again.
handle_unavailable_pod() {
  local request
  request=$(get_state queued-resources state.state)
  case $request,${CREATE:+create},$1,$is_first_poll in
    SUSPENDED,create,*) run_gcloud queued-resources delete "$name" && create_pod || exit ;;
    MISSING,create,MISSING,true) create_pod ;; # after the first poll, it was deleted manually
    FAILED,create,*) exit_with_error "The request for $name has failed. Inspect and delete it." ;;
    MISSING,,MISSING,true)
      exit_with_error "$ZONE has no pod named $name. Create it, or set CREATE."
      ;;
    SUSPENDED,* | FAILED,* | MISSING,*)
      log_status "The pod is $1. Waiting for it to be recreated."
      ;;
    *) log_status "The pod is $1, and its request is $request." ;;
  esac
}

exit_after_reset() {
  run_on_hosts "$(make_host_command reset)" 2>/dev/null || true # lets the next call restart
  log_message "$2 The pod is billed until you delete it."
  exit "$1"
}

monitor_run() {
  if ! reports=$(run_on_hosts "$(make_host_command report "$run_id") || echo idle" \
    2>"$temp/errors"); then
    log_status "A host is unreachable: $(tail -n 1 "$temp/errors")"
  elif has_host_state busy; then
    exit_with_error "$name is training with other flags. Repeat them to attach, or use --stop."
  elif has_host_state stopped && $is_attached; then
    exit_after_reset 143 "Stopped. The same command resumes."
  elif has_host_state 'idle|interrupted|stopped' ||
    ! has_host_state 'running|failed|finished'; then
    # This precedes the failure case, because the loss of one host makes the others fail.
    ((start_count <= max_restarts)) ||
      exit_after_reset 1 "The run has reached RESTARTS=$max_restarts."
    log_status "Starting the run on every host."
    start_run || return 0
    is_attached=true start_count=$((start_count + 1))
    log_status "Started. The run continues if this script exits."
  elif has_host_state failed; then
    run_on_hosts "$(make_host_command explain)" 2>/dev/null || true
    exit_after_reset 1 "The run failed. Each host's log is ~/.ufc-jax/log."
  elif has_host_state running; then
    is_attached=true
    log_status "$(cut -s -d ' ' -f 2- <<<"$reports" | sort -u)"
  else
    exit_after_reset 0 "Finished."
  fi
}

if [[ $* == --stop ]]; then
  run_on_hosts "[ ! -d .ufc-jax ] || $(make_host_command stop)"
  exit
fi

temp=$(mktemp -d)
trap 'rm -rf "$temp"' EXIT
mkdir "$temp"/{code,files,.ufc-jax}
is_first_poll=true is_attached=false start_count=0
process_flags
if $dry_run; then
  [[ ! ${CREATE:-} ]] || create_pod
  start_run
  exit
fi

create_bundle
while true; do
  state=$(get_state tpu-vm state,health)
  case $state in
    *MAINTENANCE) log_status "The pod is under maintenance." ;;
    READY*) monitor_run ;;
    UNKNOWN)
      if $is_first_poll; then exit_with_error "$(<"$temp/errors")"; fi
      log_status "$(<"$temp/errors")"
      ;;
    *) handle_unavailable_pod "${state%%[[:space:]]*}" ;;
  esac
  is_first_poll=false
  sleep "${POLL:-30}"
done
