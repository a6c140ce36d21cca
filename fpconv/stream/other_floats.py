"""Floats that have no format of ours: complex numbers, `longdouble`, and the fields of records.

They are only ever copied, but a NaN among them must not pass a gate.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpconv.containers.base import DType, Tensor
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.profile import Profile

_CHUNK_BYTES = 8 * CHUNK


def scan(tensor: Tensor) -> Profile | None:
    """Count its NaNs and infinities, which alone are `elements`. None if it has no floats."""
    dtype = _numpy_type(tensor.dtype)
    if dtype is None or not tensor.count or next(_floats_in(np.empty(0, dtype)), None) is None:
        return None
    found, step = Profile(), max(_CHUNK_BYTES // dtype.itemsize, 1)
    for start in range(0, tensor.count, step):
        words = tensor.read(start, np.empty(min(step, tensor.count - start), tensor.dtype.word))
        for values in _floats_in(words.view(dtype)):
            for event, test in (("nan", np.isnan), ("inf", np.isinf)):
                if (places := np.nonzero(test(values))[0]).size:
                    setattr(found, event, getattr(found, event) + places.size)
                    if getattr(found, f"first_{event}") is None:
                        setattr(found, f"first_{event}", start + int(places[0]))
    found.elements = found.nan + found.inf
    return found


def _numpy_type(dtype: DType) -> np.dtype[Any] | None:
    if dtype.format or dtype.numpy is not None:
        return dtype.numpy
    if dtype.name == "complex32":
        return np.dtype([("real", "f2"), ("imaginary", "f2")])
    return np.dtype(dtype.name) if dtype.name.startswith("complex") else None


def _floats_in(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    if array.dtype.kind in "fc":
        yield array
    for name in array.dtype.names or ():
        yield from _floats_in(array[name])
