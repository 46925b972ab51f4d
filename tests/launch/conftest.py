import signal

import pytest

from tests.launch.fake_cluster import FakeCluster


@pytest.fixture
def cluster(tmp_path):
    # `nohup` ignores SIGHUP, and the scripts would inherit that.
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    cluster = FakeCluster(tmp_path)
    yield cluster
    cluster.close()
    signal.signal(signal.SIGHUP, previous_handler)
