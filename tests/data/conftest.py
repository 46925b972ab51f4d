import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry


@pytest.fixture
def bucket(monkeypatch):
    """An in-memory file system that serves gs:// paths."""

    class FakeBucket(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs = "gs", False, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace("gs://", "/"))

    monkeypatch.setitem(_registry, "gs", FakeBucket)
    return FakeBucket
