"""Process setup that must precede the first use of a device."""

import ipaddress
import os
import socket

import jax

from ufc_jax.errors import UserError

DETERMINISTIC_XLA_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def enable_deterministic_ops() -> None:
    """Sets XLA's flags, which are read when JAX first uses a device. A CPU does not need them."""
    from jax._src.xla_bridge import backends_are_initialized

    if DETERMINISTIC_XLA_FLAGS in (flags := os.environ.get("XLA_FLAGS", "")):
        return
    if backends_are_initialized() and jax.default_backend() == "gpu":
        raise UserError(
            "`deterministic` must take effect before JAX first uses the GPU. Restart Python, and"
            f" either train first or set XLA_FLAGS='{DETERMINISTIC_XLA_FLAGS}'."
        )
    os.environ["XLA_FLAGS"] = f"{flags} {DETERMINISTIC_XLA_FLAGS}"


def choose_bind_address(coordinator: str) -> str | None:
    """Returns the address for host 0 to listen on, or None for JAX's default.

    That default is JAX_COORDINATOR_BIND_ADDRESS, or else all interfaces. It is needed because
    Debian resolves a machine's own name to 127.0.1.1, where no other host could reach it.
    """
    if "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    hostname = coordinator.rpartition(":")[0].strip("[]")
    addresses = [x[4][0] for x in socket.getaddrinfo(hostname, None)]
    is_explicit = hostname in ("localhost", *addresses)
    is_loopback = any(ipaddress.ip_address(address).is_loopback for address in addresses)
    return None if is_loopback and not is_explicit else coordinator


def initialize_distributed(coordinator: str, processes: int | None, process_id: int | None) -> None:
    """Connects to the other hosts. JAX queries the cluster only if `coordinator` is "auto"."""
    # JAX's own SIGTERM handler would hide the signal from the training loop.
    jax.config.update("jax_enable_preemption_service", False)
    # A host with a compilation cache hit would skip its shard of the autotuning, and the others
    # would wait for it indefinitely. The user's flags come later, so they can override this one.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    if coordinator == "auto":
        jax.distributed.initialize()
    elif processes is None or process_id is None:
        raise UserError("--coordinator=HOST:PORT needs --processes and --process-id.")
    else:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=None if process_id else choose_bind_address(coordinator),
        )
