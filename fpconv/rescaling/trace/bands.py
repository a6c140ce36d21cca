"""Fused weights, such as gate and up in one: the model cuts the weight, or its product's columns.

Each band then has a degree of its own, so a pinned gate does not pin the other.
"""

from itertools import pairwise
from math import prod

from torch import Tensor

from fpconv.rescaling.trace.tape import TracedTensor

FUSING = ("mm", "addmm", "_grouped_mm", "transformers::grouped_mm_fallback")
_MOST_RUNS = 4  # more are the entries of a table, which other inputs may pick otherwise


def columns(view: TracedTensor, width: int) -> range:
    """The columns that a view touches, of a contiguous matrix that is `width` wide."""
    first = view.offset % width
    last = first + sum(max(size - 1, 0) * stride for size, stride in _axes(view) if stride % width)
    return range(first, last + 1) if last < width else range(width)


def edges_between(views: list[TracedTensor], width: int) -> tuple[int, ...]:
    """Where the matrix can be cut without cutting any of the views."""
    edges, reach = [], 0
    spans = sorted((columns(view, width) for view in views), key=lambda span: span.start)
    for before, after in pairwise(spans):
        reach = max(reach, before.stop)
        if after.start >= reach:
            edges.append(after.start)
    return tuple(edges)


def axis_of_columns(view: TracedTensor, weight: Tensor) -> int | None:
    """Which axis of a weight is the last axis of this view of it, if one is."""
    axes = list(zip(weight.shape, weight.stride(), strict=True))
    if not view.shape or _axes(view)[-1] not in axes:
        return None
    size, stride = _axes(view)[-1]
    is_aligned = stride and (view.offset - weight.storage_offset()) // stride % size == 0
    return axes.index((size, stride)) if is_aligned else None


def first_row(view: TracedTensor, weight: Tensor) -> int:
    return (view.offset - int(weight.storage_offset())) // weight.stride(0)


def row_edges(views: list[TracedTensor], weight: Tensor) -> tuple[int, ...]:
    """Where a model cuts a weight into a few runs of whole rows, if it uses them all."""
    if weight.ndim not in (1, 2) or not weight.numel() or not weight.is_contiguous():
        return ()
    runs = set()
    for view in views:
        rows, rest = divmod(prod(view.shape), weight.stride(0))
        is_run = sorted(view.strides) == sorted(weight.stride()) and not rest
        if not (is_run and (weight.ndim == 1 or (weight.shape[1], 1) in _axes(view))):
            return ()
        runs.add((first_row(view, weight), first_row(view, weight) + rows))
    starts, stops = zip(*sorted(runs), strict=True)
    is_cut = starts == (0, *stops[:-1]) and stops[-1] == len(weight) and len(runs) <= _MOST_RUNS
    return starts[1:] if is_cut else ()


def _axes(view: TracedTensor) -> list[tuple[int, int]]:
    return list(zip(view.shape, view.strides, strict=True))
