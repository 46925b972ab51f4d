"""Device meshes: one over all hosts for training, and one over this host for inference."""

from collections.abc import Sequence
from functools import cache

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, PartitionSpec

from ufc_jax.errors import UserError
from ufc_jax.parallel.devices import reject_cpu_fallback

MESH_AXES = ("data", "fsdp")
BATCH_SHARDED = PartitionSpec(MESH_AXES)  # the leading axis is sharded over every device
REPLICATED = PartitionSpec()


def make_mesh(fsdp: int, devices: Sequence[jax.Device] = ()) -> Mesh:
    """Returns a (data, fsdp) mesh over `devices`, by default those of all hosts.

    `fsdp` devices share one copy of the train state; 0 means all of them.
    """
    device_count = len(devices := devices or jax.devices())
    fsdp = fsdp or device_count
    if device_count % fsdp:
        raise UserError(f"fsdp is {fsdp}, which does not divide the {device_count} devices.")
    return Mesh(mesh_utils.create_device_mesh((device_count // fsdp, fsdp), devices), MESH_AXES)


@cache
def get_local_mesh() -> Mesh:
    """Returns a data-parallel mesh over this host's devices."""
    reject_cpu_fallback()
    return Mesh(np.array(jax.local_devices())[:, None], MESH_AXES)
