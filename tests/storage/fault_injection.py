"""Fails each I/O operation of a resume and a save in turn, and checks that nothing is lost.

It runs as a script: `python -m tests.storage.fault_injection DIRECTORY`, or without a directory on
a fake bucket. Audit hooks cannot be removed, and the bucket's variables must precede any import.
"""

import contextlib
import errno
import itertools
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np

from tests.bucket import serve_fake_bucket

BUCKET_STRIDE = int(os.environ.get("BUCKET_STRIDE", "17"))  # 1 fails every request, in minutes
FILE_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


class FailureCountdown:
    remaining = -1

    def should_fail(self):
        self.remaining -= 1
        return self.remaining == -1


def save_step(directory, step):
    import jax.numpy as jnp

    from ufc_jax.storage.checkpoints import TrainState
    from ufc_jax.storage.saving import CheckpointSaver

    with CheckpointSaver(directory, protected_steps=(1,)) as saver:
        saver.save(step, TrainState(jnp.int32(step), {"w": jnp.full(4, step)}, {}))


def check_every_failure(directory, countdown, take_snapshot, restore_snapshot, stride=1):
    """Returns the index of the first operation that was never reached."""
    from ufc_jax.storage import checkpoints

    for step in (1, 2):
        save_step(directory, step)
    take_snapshot()
    for index in itertools.count(0, stride):
        restore_snapshot()
        countdown.remaining = index
        with contextlib.suppress(Exception):
            checkpoints.quarantine_corrupt_checkpoints(directory, is_resuming=True)
            save_step(directory, 3)
        has_failed, countdown.remaining = countdown.remaining < 0, -1
        steps = checkpoints.list_checkpoint_steps(directory)
        assert steps in ([1, 2], [1, 2, 3]), (index, steps)
        for step in steps[1:]:
            np.testing.assert_array_equal(checkpoints.read_params(directory, step)["w"], step)
        if not has_failed:
            return index


def check_disk(root):
    directory, snapshot, countdown = root / "stage", root / "snapshot", FailureCountdown()

    def fail_file_operation(event, arguments):
        if event in FILE_EVENTS and str(directory) in str(arguments[0]) and countdown.should_fail():
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def restore_snapshot():
        shutil.rmtree(directory)
        shutil.copytree(snapshot, directory)

    sys.addaudithook(fail_file_operation)
    take_snapshot = partial(shutil.copytree, directory, snapshot)
    return check_every_failure(directory, countdown, take_snapshot, restore_snapshot)


def check_bucket(stride):
    with serve_fake_bucket(latency_seconds=0, failure_rate=0) as (bucket, environment):
        os.environ.update(environment)
        from ufc_jax.filesystem import to_path
        from ufc_jax.storage import checkpoints

        directory, snapshot, countdown = to_path("gs://lab/stage"), {}, FailureCountdown()
        handle_request = bucket.handle_api_request

        def fail_request(*request):
            # Clients give up on a 403 at once, but on a 503 only after a minute of retries.
            return (403, None) if countdown.should_fail() else handle_request(*request)

        def restore_snapshot():
            bucket.objects = dict(snapshot)

        bucket.handle_api_request = fail_request
        take_snapshot = partial(snapshot.update, bucket.objects)
        count = check_every_failure(directory, countdown, take_snapshot, restore_snapshot, stride)

        restore_snapshot()
        names = [name for name in bucket.list_names() if "/2/" in name and not name.endswith("/")]
        chunk = next(name for name in names if "/2/params/w/" in name and name.endswith("0"))
        bucket.objects[chunk] = 0, b"corrupt"
        checkpoints.quarantine_corrupt_checkpoints(directory, is_resuming=True)
        assert checkpoints.list_checkpoint_steps(directory) == [1]
        save_step(directory, 2)
        assert sum(".damaged/" in name for name in bucket.list_names()) == len(names)
        return count


if __name__ == "__main__":
    print(check_disk(Path(sys.argv[1])) if sys.argv[1:] else check_bucket(BUCKET_STRIDE))
