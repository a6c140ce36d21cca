"""`fpconv.load`: every tensor of a source as a NumPy array."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpconv.arrays.dtypes import has_dtype, numpy_dtype
from fpconv.containers.base import ReadOptions, Tensor
from fpconv.errors import InputError
from fpconv.formats import FLOAT32
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.numpy_convert import widened
from fpconv.models.model import open_model
from fpconv.models.source import StrPath, located


def load(given: StrPath, reading: ReadOptions) -> dict[str, NDArray[Any]]:
    with located(given, reading) as source:
        model = open_model(source.path, source.options, with_onnx=True)
        for warning in model.warnings:
            warnings.warn(f"{source.label}: {warning}", stacklevel=3)
        arrays: dict[str, NDArray[Any]] = {}
        for shard in model.shards:
            try:
                arrays |= {t.name: _array(t, source.label) for t in shard.tensors if not t.marker}
            finally:
                model.release()
        return arrays


def _array(tensor: Tensor, label: str) -> NDArray[Any]:
    dtype, fmt = tensor.dtype, tensor.dtype.format
    if tensor.layout != "dense" or not (
        fmt or dtype.numpy is not None or dtype.name in np.sctypeDict
    ):
        kind = dtype.name if tensor.layout == "dense" else tensor.layout
        raise InputError(
            f"{label}: {tensor.name} is {kind}, which NumPy cannot hold; use its own library"
        )
    if fmt:
        array = np.empty(tensor.count, np.float32 if tensor.parts else numpy_dtype(fmt))
    else:
        array = np.empty(tensor.count, dtype.name if dtype.numpy is None else dtype.numpy)
    buffer = np.empty(min(CHUNK, tensor.count), dtype.word)
    for start in range(0, tensor.count, CHUNK):
        part = array[start : start + CHUNK]
        words = tensor.read(start, buffer[: part.size])
        if tensor.parts:
            with np.errstate(all="ignore"):
                part[:] = words.view(np.float64)
        else:
            words = widened(words, fmt, FLOAT32) if fmt and not has_dtype(fmt) else words
            part.view(words.dtype)[:] = words
    return array.reshape(tensor.shape)
