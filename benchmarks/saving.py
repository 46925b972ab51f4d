"""Measures how long a save of `m2c` blocks training. Needs 16 GB of memory and 10 GB of disk.

python benchmarks/saving.py [DIRECTORY]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from ufc_jax.contracts.stage import Job
from ufc_jax.memory import keep_freed_memory
from ufc_jax.parallel.mesh import make_mesh
from ufc_jax.pipeline.configs import load_config
from ufc_jax.pipeline.stages import get_final_stage
from ufc_jax.storage.saving import CheckpointSaver
from ufc_jax.training.programs import get_abstract_state

SAVE_COUNT = 3


def main(directory: Path) -> None:
    config, rng = load_config("m2c"), np.random.default_rng(0)
    program = Job(config, directory).stage(get_final_stage(config)).program(config)

    def make_random_array(abstract_array: jax.ShapeDtypeStruct) -> jax.Array:
        values = rng.standard_normal(
            abstract_array.shape, np.float32
        )  # which compress as weights do
        return jax.device_put(np.asarray(values, abstract_array.dtype), abstract_array.sharding)

    state = jax.tree.map(make_random_array, get_abstract_state(program.init, True, make_mesh(0)))
    blocked, written = [], []
    with CheckpointSaver(directory) as saver:
        for step in range(SAVE_COUNT + 1):
            start_time = time.perf_counter()
            saver.save(step, state)
            blocked.append(time.perf_counter() - start_time)
            saver.pending_save.result()
            written.append(time.perf_counter() - start_time - blocked[-1])
    # The first save includes compilation.
    block_seconds, write_seconds = (
        statistics.median(seconds[1:]) for seconds in (blocked, written)
    )
    size = sum(x.nbytes for x in jax.tree.leaves(state)) / 1e9
    results = {
        "gb": size,
        "first_blocked": blocked[0],
        "blocked": block_seconds,
        "written": write_seconds,
    }
    print(
        json.dumps(
            {
                k: round(x, 2)
                for k, x in (results | {"blocked_ratio": block_seconds / write_seconds}).items()
            }
        )
    )


if __name__ == "__main__":
    keep_freed_memory()
    with tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as temporary_directory:
        main(Path(temporary_directory))
