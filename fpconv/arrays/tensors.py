"""Torch tensors as words for the kernels, sparse ones too."""

import ctypes
import mmap
import sys
from functools import cache
from typing import Any

import torch

from fpconv.arrays.casting import Caster, Route, convert_memory, convert_words
from fpconv.arrays.dtypes import has_dtype
from fpconv.arrays.strided import as_words
from fpconv.core.errors import UsageError, first_line
from fpconv.core.formats import BY_NAME
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Words, carrier_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_COMPRESSED_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype | None:
    dtype = getattr(torch, name, None)
    return dtype if isinstance(dtype, torch.dtype) else None


def words_of(tensor: torch.Tensor) -> Words:
    """View a dense CPU tensor's own memory as words, with its shape and strides."""
    tensor = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    if tensor.itemsize not in _INTEGERS:
        return tensor.numpy().view(f"V{tensor.itemsize}")
    return as_words(tensor.view(_INTEGERS[tensor.itemsize]).numpy())


def view_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for the same view of the same memory, as tied weights are."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.data_ptr():
        return id(tensor)
    memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return *memory, tensor.dtype, tensor.is_neg(), tensor.is_conj()


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor itself, or a sparse one's values without coalescing them."""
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
    """Rebuild a tensor round new `stored_values`."""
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


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _empty_like(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Allocate on huge pages, as NumPy does, since page faults cost more than converting."""
    empty = torch.empty_like(tensor, dtype=dtype)
    if sys.platform == "linux" and empty.nbytes >= 4 << 20:
        first_page = ctypes.c_void_p(empty.data_ptr() & -mmap.PAGESIZE)
        _libc().madvise(first_page, ctypes.c_size_t(empty.nbytes), mmap.MADV_HUGEPAGE)
    return empty


def _is_plain(tensor: torch.Tensor) -> bool:
    """Say whether a tensor's values lie in a row at its address."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def convert_tensor(
    caster: Caster, tensor: torch.Tensor, out: Any, seed: int, name: str, threads: int | None
) -> tuple[torch.Tensor, Stats | None]:
    """Cast a tensor on the CPU. The statistics are whole only if the caster measures."""
    route = caster.routes.get(tensor.dtype)
    if route is None and out is None and not tensor.is_floating_point():
        return tensor, None
    if tensor.is_nested:
        raise UsageError("cannot cast a nested tensor; make it a plain float32 tensor first")
    kernel, dtype = route or _route(caster, tensor.dtype)
    count = stored_values(tensor).numel()
    kernel.expect(0 if tensor.is_meta else count)
    if out is None:
        if kernel.loop and _is_plain(tensor) and (at := tensor.data_ptr()):
            result = _empty_like(tensor, dtype)
            return result, convert_memory(kernel, at, result.data_ptr(), count, seed, name, threads)
    elif not (
        isinstance(out, torch.Tensor)
        and out.layout == tensor.layout == torch.strided
        and not out.is_nested
        and (out.shape, out.dtype) == (tensor.shape, dtype)
    ):
        raise UsageError(
            f"out must be a dense {type_name(dtype)} tensor of shape {tuple(tensor.shape)}"
        )

    if tensor.is_meta:
        result, stats = tensor.detach().to(dtype), None
    else:
        values = stored_values(tensor).detach().cpu()
        if out is not None and _is_plain(out) and not (out.requires_grad or out.is_inference()):
            result = out
            torch.autograd.graph.increment_version(out)
        else:
            result = _empty_like(values, dtype)
        stats = convert_words(kernel, words_of(values), words_of(result), seed, name, threads)
    if out is None:
        return result if tensor.is_meta else with_values(tensor, result.to(tensor.device)), stats
    if result is not out:
        _copy(result, out)
    return out, stats


def _route(caster: Caster, given: torch.dtype) -> Route:
    source, target = BY_NAME.get(type_name(given)), caster.target
    if source is None:
        raise UsageError(
            f"cannot cast a {type_name(given)} tensor; make it a plain float32 tensor first"
        )
    stored = target if has_dtype(target) and torch_dtype(target.name) else carrier_of(target)
    return caster.add_route(given, source, stored, torch_dtype(stored.name))


def _copy(result: torch.Tensor, out: torch.Tensor) -> None:
    """Write to `out` through torch, which knows what a view, a device and autograd need."""
    try:
        out.copy_(result)
    except RuntimeError as error:
        advice = "cast under torch.no_grad()" if out.requires_grad else "pass out.clone()"
        raise UsageError(f"cannot write to out ({first_line(error)}); {advice}") from error
