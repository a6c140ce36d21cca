"""`fpconv.load`: every tensor of a source as a NumPy array."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpconv.arrays.dtypes import has_dtype, numpy_dtype
from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError, first_line
from fpconv.core.formats import FLOAT32
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.numpy_convert import widen_words
from fpconv.options import Options, Use, takes
from fpconv.source.model import Model
from fpconv.source.source import StrPath, open_source, read_options


@takes(Use.LOAD)
def load(path: StrPath, **flags: Any) -> dict[str, NDArray[Any]]:
    """Every tensor of a source, by name. bfloat16 and float8 have ml_dtypes' types.

    Args:
        path: A file, a folder or an `hf://` address.
        from_: The format of raw bytes, or of a NumPy file that cannot say.
        key: The subtree of a nested PyTorch file.

    Raises:
        UsageError, InputError, MissingExtraError: As `cast_file` does.
    """
    with open_source(path, read_options(Options.parse(Use.LOAD, flags))) as model:
        for warning in model.warnings:
            warnings.warn(f"{model.label}: {warning}", stacklevel=2)
        return read_arrays(model)


def read_arrays(model: Model) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {}
    for shard in model.shards:
        with shard.reading():
            arrays |= {t.name: _array(t, model.label) for t in shard.tensors if not t.marker}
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
            words = widen_words(words, fmt, FLOAT32) if fmt and not has_dtype(fmt) else words
            part.view(words.dtype)[:] = words
    try:
        return array.reshape(tensor.shape)
    except ValueError as error:
        raise InputError(
            f"{label}: NumPy cannot hold {tensor.name} ({first_line(error)}); use its own library"
        ) from error
