"""Buffers that each thread reuses, so that they stay in its cache and cost no page faults."""

import threading
from typing import Any

import numpy as np

from fpconv.kernels.conversion import Words

_local = threading.local()


def scratch(name: str, dtype: np.dtype[Any], count: int) -> Words:
    """An array that is valid until this thread next asks for the same name."""
    size = count * dtype.itemsize
    buffer: Words | None = _local.__dict__.get(name)
    if buffer is None or buffer.size < size:
        padded = np.empty(size + 64, np.uint8)
        buffer = _local.__dict__[name] = padded[-padded.ctypes.data % 64 :]  # a cache line's edge
    return buffer[:size].view(dtype)
