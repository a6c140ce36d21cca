"""Fused weights: one matrix product whose columns go separate ways, such as gate and up.

Each band of columns then has a degree of its own, so a pinned gate does not pin the other.
"""

from itertools import pairwise

from torch import Tensor

from fpconv.activations.trace.tape import View

FUSING = ("mm", "addmm", "_grouped_mm", "transformers::grouped_mm_fallback")


def columns(view: View, width: int) -> range:
    """The columns that a view touches, of a contiguous matrix that is `width` wide."""
    first = view.offset % width
    steps = zip(view.shape, view.strides, strict=True)
    last = first + sum(max(size - 1, 0) * stride for size, stride in steps if stride % width)
    return range(first, last + 1) if last < width else range(width)


def edges_between(views: list[View], width: int) -> tuple[int, ...]:
    """Where the matrix can be cut without cutting any of the views."""
    edges, reach = [], 0
    spans = sorted((columns(view, width) for view in views), key=lambda span: span.start)
    for before, after in pairwise(spans):
        reach = max(reach, before.stop)
        if after.start >= reach:
            edges.append(after.start)
    return tuple(edges)


def axis_of_columns(view: View, weight: Tensor) -> int | None:
    """Which axis of a weight is the last axis of this view of it, if one is."""
    axes = list(zip(weight.shape, weight.stride(), strict=True))
    last = (view.shape[-1], view.strides[-1]) if view.shape else None
    is_aligned = last and (view.offset - weight.storage_offset()) // last[1] % last[0] == 0
    return axes.index(last) if last in axes and last and is_aligned else None
