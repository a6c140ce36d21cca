"""Torch tensors as words for the kernels, sparse ones too."""

import ctypes
import mmap
import sys
from typing import Any

import torch

from fpconv.arrays.convert import convert_words
from fpconv.arrays.strided import as_words
from fpconv.errors import UsageError
from fpconv.formats import BY_NAME, Format
from fpconv.kernels.conversion import Conversion, Words, carrier_of
from fpconv.kernels.stats import Stats
from fpconv.rounding import Rounding

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPRESSED_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype | None:
    dtype = getattr(torch, name, None)
    return dtype if isinstance(dtype, torch.dtype) else None


def words_of(tensor: torch.Tensor) -> Words:
    """A dense CPU tensor's own memory, with its shape and strides."""
    tensor = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    if tensor.itemsize not in _INTEGERS:
        return tensor.numpy().view(f"V{tensor.itemsize}")
    return as_words(tensor.view(_INTEGERS[tensor.itemsize]).numpy())


def view_key(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the same view of the same memory, as tied weights are."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor itself, or a sparse one's values without coalescing them."""
    if tensor.layout == torch.strided:
        return tensor
    return tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()


def sparse_indices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.is_sparse:
        return (tensor._indices(),)
    if tensor.layout in _COMPRESSED_BY_ROW:
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The inverse of `stored_values`."""
    if tensor.layout == torch.strided:
        return values
    indices = sparse_indices(tensor)
    if tensor.is_sparse:
        return torch.sparse_coo_tensor(
            indices[0],
            values,
            tensor.shape,
            is_coalesced=tensor.is_coalesced(),
            check_invariants=False,
        )
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, tensor.shape, layout=tensor.layout, check_invariants=False
    )


def _empty_like(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Page faults cost more than converting, so ask for huge pages, as NumPy does."""
    empty = torch.empty_like(tensor, dtype=dtype)
    if sys.platform == "linux" and empty.nbytes >= 4 << 20:
        first_page = ctypes.c_void_p(empty.data_ptr() & -mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(first_page, ctypes.c_size_t(empty.nbytes), mmap.MADV_HUGEPAGE)
    return empty


def convert_tensor(
    tensor: torch.Tensor,
    target: Format,
    rounding: Rounding,
    *,
    out: torch.Tensor | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, Stats]:
    """`settings` are those of `convert_words`. The work is done on the CPU."""
    if not tensor.is_floating_point() and out is None:
        return tensor, Stats()
    source = BY_NAME.get(type_name(tensor.dtype))
    if source is None or tensor.is_nested:
        kind = "nested" if tensor.is_nested else type_name(tensor.dtype)
        raise UsageError(f"cannot cast a {kind} tensor; make it a plain float32 tensor first")
    stored = target if torch_dtype(target.name) else carrier_of(target)
    dtype = torch_dtype(stored.name)
    if out is not None and not (
        isinstance(out, torch.Tensor)
        and (out.shape, out.dtype) == (tensor.shape, dtype)
        and out.layout == tensor.layout == torch.strided
    ):
        raise UsageError(f"out must be a dense {stored} tensor of shape {tuple(tensor.shape)}")
    if tensor.is_meta:
        return tensor.to(dtype), Stats()

    values = stored_values(tensor).detach().cpu()
    result = out if out is not None and out.is_cpu else _empty_like(values, dtype)
    conversion = Conversion(source, target, stored, rounding)
    stats = convert_words(words_of(values), words_of(result), conversion, **settings)
    if out is None:
        return with_values(tensor, result.to(tensor.device)), stats
    if result is not out:
        out.detach().copy_(result)
    return out, stats
