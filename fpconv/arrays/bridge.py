"""bfloat16 and float8 between torch and NumPy, where `tensor.numpy()` fails."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fpconv.arrays.casting import cast_array
from fpconv.arrays.dtypes import format_of, numpy_dtype
from fpconv.core.errors import UsageError, needs_extra
from fpconv.core.formats import BY_NAME, get_format
from fpconv.core.rounding import Rounding

if TYPE_CHECKING:
    import torch


def to_numpy(tensor: torch.Tensor, dtype: object = None) -> NDArray[Any]:
    """View a tensor as an array, detached and on the CPU.

    A CPU tensor shares its memory with the array; bfloat16 and float8 have ml_dtypes' types.
    With `dtype`, real numbers are converted to that format instead.
    """
    with needs_extra("torch", "to_numpy"):
        import torch

        from fpconv.arrays.tensors import type_name, words_of

    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"to_numpy takes a tensor, not a {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise UsageError("NumPy has no sparse arrays; pass tensor.to_dense() or tensor.values()")
    if tensor.is_meta:
        raise UsageError("a meta tensor has no values; load its weights first")
    fmt = BY_NAME.get(type_name(tensor.dtype))
    if fmt:
        array = words_of(tensor.detach().cpu()).view(numpy_dtype(fmt))
    elif dtype is None or tensor.is_complex():
        return tensor.numpy(force=True)
    else:
        array = tensor.numpy(force=True).astype(np.float64)
    if dtype is None or get_format(dtype) == fmt:
        return array
    converted: NDArray[Any] = cast_array(array, get_format(dtype), Rounding())[0]
    return converted


def to_torch(array: NDArray[Any]) -> torch.Tensor:
    """View an array as a tensor that shares its memory.

    It is copied only if torch cannot share it: read-only, byte-swapped, or with negative strides.
    """
    with needs_extra("torch", "to_torch"):
        import torch

        from fpconv.arrays.tensors import torch_dtype

    if isinstance(array, torch.Tensor):
        return array
    array = np.asarray(array)
    dtype = torch_dtype(array.dtype.name)
    if dtype is None:
        raise UsageError(f"torch has no {array.dtype.name}; cast the array to float32 first")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if format_of(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


def numpy_support(dtype: object = "float32") -> AbstractContextManager[Any]:
    """Open a `with` block where `.numpy()` and `np.asarray` work on bfloat16 and float8 tensors.

    They give `dtype`, or with None the tensor's own type. It holds for this thread only.
    """
    with needs_extra("torch", "numpy_support"):
        import torch
        from torch.overrides import TorchFunctionMode

        from fpconv.arrays.tensors import type_name

    fmt = None if dtype is None else get_format(dtype)

    class NumpySupport(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if func not in (torch.Tensor.numpy, torch.Tensor.__array__):
                return func(*args, **kwargs)
            name = type_name(args[0].dtype)
            if name not in BY_NAME or hasattr(np, name):
                return func(*args, **kwargs)
            wanted = kwargs.get("dtype", args[1] if len(args) > 1 else None)
            return to_numpy(args[0], fmt) if wanted is None else to_numpy(args[0]).astype(wanted)

    return NumpySupport()
