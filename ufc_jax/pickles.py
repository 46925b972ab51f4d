"""Bounds the memory that unpickling a user's file can take."""

import mmap
import pickle
import pickletools
from io import BytesIO

MEMO_OPCODES = ("PUT", "BINPUT", "LONG_BINPUT")


def read_next_pickle(stream: BytesIO | mmap.mmap) -> BytesIO:
    """Consumes one pickle, and returns it once its lengths and memo indices are validated.

    `pickle` allocates for a length or a memo index as soon as it reads one.
    """
    start, max_index = stream.tell(), 0
    for opcode, argument, _ in pickletools.genops(stream):  # type: ignore[arg-type]
        if opcode.name in MEMO_OPCODES:
            max_index = max(max_index, argument or 0)
    size = stream.tell() - start
    if max_index > size:
        raise pickle.UnpicklingError(f"memo index {max_index} exceeds its size, {size} bytes")
    stream.seek(start)
    return BytesIO(stream.read(size))
