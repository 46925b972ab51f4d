import os
import subprocess
import sys

import numpy as np
import pytest

from tests.bucket import serve_fake_bucket
from ufc_jax.storage.checkpoints import read_params

# In a bucket, parameter names become paths. VICTR's have spaces, and spectral norm's have slashes.
SAVE_PROGRAM = """
import jax.numpy as jnp
from ufc_jax.filesystem import to_path
from ufc_jax.storage.checkpoints import TrainState
from ufc_jax.storage.saving import CheckpointSaver
with CheckpointSaver(to_path("gs://lab/stage")) as saver:
    saver.save(1, TrainState(jnp.int32(1), {"left of": jnp.arange(6.0), "Conv/u": jnp.eye(3)}, {}))
"""


@pytest.mark.slow
def test_save_succeeds_if_replies_to_successful_writes_are_lost(tmp_path):
    with serve_fake_bucket(failure_rate=0) as (bucket, environment):
        bucket.loses_replies = True
        command = [sys.executable, "-c", SAVE_PROGRAM]
        subprocess.run(command, env=os.environ | environment, check=True)
    params = read_params(bucket.download("stage", tmp_path))
    assert bucket.failure_count and params["left of"].tolist() == [*range(6)]
    np.testing.assert_array_equal(params["Conv/u"], np.eye(3))
