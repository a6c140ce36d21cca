"""Tensors that are made only when they are used, and only the part that is used.

A loader renames, transposes, stacks and fuses the tensors of a file. Done on real tensors, that
would copy nearly all of a mixture of experts. Done on these, it only notes how to get each part.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
Region = tuple[slice, ...]  # a start and a stop on each axis
ReadRegion = Callable[[Region], Tensor]

_UNCHANGED = (aten.detach.default, aten.alias.default, aten.clone.default)
_RESHAPING = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_REARRANGING = (aten.cat.default, aten.stack.default, *_RESHAPING, *_UNCHANGED)


class Deferred(Tensor):
    """A tensor with no values of its own. `read` makes those of a region, in any float type."""

    like: Tensor  # its shape, strides and type, on the meta device
    read: ReadRegion

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, read: ReadRegion) -> "Deferred":
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype
        )
        self.like, self.read = like, read
        return self

    @staticmethod
    def of(values: Tensor) -> "Deferred":
        if isinstance(values, Deferred):
            return values
        return Deferred(values.to("meta"), values.__getitem__)

    def whole(self) -> Tensor:
        values = self.read(_everything(self))
        return values.contiguous() if self.is_contiguous() else values

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        (first, *rest), kwargs = args, kwargs or {}
        if func is aten.embedding.default and isinstance(first, Deferred):
            return _gather_rows(first, rest[0])

        def compute() -> Any:
            operands, named = tree_map_only(Deferred, Deferred.whole, (args, kwargs))
            return func(*operands, **named)

        if not (func.is_view or func in _REARRANGING):
            return compute()
        parts = first if isinstance(first, list | tuple) else None
        like = func([part.like for part in parts] if parts else first.like, *rest, **kwargs)
        if isinstance(like, Tensor):
            read = _read_only_region(func, first, rest)
            return Deferred(like, read or (lambda region: compute()[region]))

        def piece(index: int) -> Deferred:
            return Deferred(like[index], lambda region: compute()[index][region])

        return [piece(index) for index in range(len(like))]


def _read_only_region(func: Any, first: Any, rest: Sequence[Any]) -> ReadRegion | None:
    """Make a reader of an operator's result that asks its operands for no more than it needs."""
    if func in _UNCHANGED or (func in _RESHAPING and list(rest[0]) == list(first.shape)):
        read: ReadRegion = first.read
        return read
    if func is aten.t.default:
        return lambda region: first.read(region[::-1]).t()
    if func is aten.transpose.int:
        order = list(range(first.ndim))
        order[rest[0]], order[rest[1]] = order[rest[1]], order[rest[0]]
        return lambda region: first.read(tuple(region[at] for at in order)).permute(order)
    if func is aten.expand.default and list(rest[0][1:]) == list(first.shape):
        return lambda region: first.read(region[1:]).expand(sizes_of(region))
    if func is aten.select.int:
        axis, index = rest[0] % first.ndim, rest[1] % first.shape[rest[0]]
        one = slice(index, index + 1)
        return lambda region: first.read((*region[:axis], one, *region[axis:])).squeeze(axis)
    if func is aten.slice.Tensor and rest and list(rest[3:]) in ([], [1]):
        axis = rest[0] % first.ndim
        start = range(first.shape[axis])[rest[1] if rest[1:] else 0 :].start
        return lambda region: first.read(_move(region, axis, start, first))
    if func is aten.stack.default:
        axis = (rest[0] if rest else 0) % (first[0].ndim + 1)

        def read_stacked(region: Region) -> Tensor:
            inner = region[:axis] + region[axis + 1 :]
            return _join([part.read(inner).unsqueeze(axis) for part in first[region[axis]]], axis)

        return read_stacked
    if func is aten.cat.default:
        axis = (rest[0] if rest else 0) % first[0].ndim
        starts = accumulate((part.shape[axis] for part in first), initial=0)
        placed = list(zip(first, starts, strict=False))

        def read_joined(region: Region) -> Tensor:
            wanted = ((part, _move(region, axis, -start, part)) for part, start in placed)
            return _join([p.read(r) for p, r in wanted if r[axis].start < r[axis].stop], axis)

        return read_joined
    return None


def _everything(tensor: Tensor) -> Region:
    return tuple(slice(0, size) for size in tensor.shape)


def sizes_of(region: Region) -> list[int]:
    return [part.stop - part.start for part in region]


def _move(region: Region, axis: int, offset: int, within: Tensor) -> Region:
    """Move a region along an axis, and cut off what then lies outside a tensor."""
    start, stop = region[axis].start + offset, region[axis].stop + offset
    moved = slice(max(start, 0), min(stop, within.shape[axis]))
    return (*region[:axis], moved, *region[axis + 1 :])


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if parts[1:] else parts[0]


def _gather_rows(table: Deferred, indices: Tensor) -> Tensor:
    rows, places = indices.unique(return_inverse=True)
    if len(rows) and not 0 <= rows[0] <= rows[-1] < len(table):
        raise IndexError("index out of range in self")
    columns = _everything(table)[1:]
    return torch.cat([table.read((slice(row, row + 1), *columns)) for row in rows.tolist()])[places]
