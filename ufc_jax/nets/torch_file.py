"""Reads the tensors in a file that `torch.save` wrote, without PyTorch and without running code."""

import collections
import dataclasses
import io
import mmap
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ufc_jax.errors import UserError
from ufc_jax.pickles import read_next_pickle

STORAGE_DTYPES = {
    "FloatStorage": np.float32, "HalfStorage": np.float16, "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64, "LongStorage": np.int64, "IntStorage": np.int32,
    "ShortStorage": np.int16, "CharStorage": np.int8, "ByteStorage": np.uint8, "BoolStorage": bool,
}  # fmt: skip
MAX_BROADCAST_SIZE = 2**20  # elements of a tensor that is larger than its storage


class _ObjectStub:
    """Replaces every other class that the pickle references, such as a Lightning callback."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


@dataclasses.dataclass
class _TensorView:
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_array(self, storages: dict[str, np.ndarray]) -> np.ndarray:
        values = storages[self.storage_key]
        strides = [stride * values.itemsize for stride in self.strides]
        # This constructor checks that the view stays inside the buffer.
        view = np.ndarray(self.shape, values.dtype, values, self.offset * values.itemsize, strides)
        if view.size > max(values.size, MAX_BROADCAST_SIZE):
            raise ValueError(f"a tensor of shape {view.shape} has {values.size} stored values")
        return view


class _TorchUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO | mmap.mmap) -> None:
        super().__init__(read_next_pickle(file))
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        allowlist = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *args: _TensorView(*args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if module == "torch" and name in STORAGE_DTYPES:
            return name  # not the dtype, whose state a pickle could modify
        return allowlist.get(f"{module}.{name}") or type("Stub", (_ObjectStub,), {})

    def persistent_load(self, reference: Any) -> str:
        _, storage_type, key, *_ = reference
        self.dtypes[key] = np.dtype(STORAGE_DTYPES.get(storage_type, np.void))
        return key

    def load_tensors(self) -> dict[str, _TensorView]:
        content = self.load()
        return {
            k: x
            for k, x in content.get("state_dict", content).items()
            if isinstance(x, _TensorView)
        }


def _read_zip(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    root = archive.namelist()[0].split("/")[0]
    unpickler = _TorchUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))
    tensors = unpickler.load_tensors()
    storages = {
        key: np.frombuffer(archive.read(f"{root}/data/{key}"), unpickler.dtypes[key])
        for key in {tensor.storage_key for tensor in tensors.values()}
    }
    return {name: tensor.to_array(storages) for name, tensor in tensors.items()}


def _read_legacy(file: mmap.mmap) -> dict[str, np.ndarray]:
    """Reads the format before PyTorch 1.6: three headers, the object, storage keys, storages."""
    for _ in range(3):
        _TorchUnpickler(file).load()
    unpickler = _TorchUnpickler(file)
    tensors, storages = unpickler.load_tensors(), {}
    for key in _TorchUnpickler(file).load():
        (count,), dtype = struct.unpack("<q", file.read(8)), unpickler.dtypes[key]
        storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return {name: tensor.to_array(storages) for name, tensor in tensors.items()}


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    """Returns a saved state dict, or the one inside a Lightning checkpoint."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                return _read_zip(zipfile.ZipFile(file))
            # Unlike a file's `read`, a mapping's never allocates more than the file's size.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
                return _read_legacy(mapping)
    except Exception as error:  # a corrupt pickle can raise almost anything
        raise UserError(f"{path} is not a complete PyTorch checkpoint: {error!r:.100}") from error
