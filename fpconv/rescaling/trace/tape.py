"""What a traced run did, without its tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpconv.inference.torch.arithmetic import MASKED
from fpconv.inference.torch.lazy import read_all
from fpconv.shifts.constraints import Site

MAX_EPSILON = 1e-3  # a larger constant is part of the function, unless the config calls it one
_BLOCK = 1 << 21  # values measured at once


class Magnitudes(NamedTuple):
    peak: float = 0.0
    typical: float = 0.0  # the mean
    highest: float = 0.0  # with its sign

    @staticmethod
    def of(tensor: Tensor, offset: float = 0.0) -> "Magnitudes":
        """Measure `tensor + offset`, leaving out masks and what is not finite."""
        peak = total = highest = 0.0
        if not tensor.numel():
            return Magnitudes()
        for block in blocks(tensor.detach()):
            values = read_all(block).float()
            values = values + offset if offset else values
            low, high = map(float, values.aminmax())
            if not (low > -MASKED and high < MASKED):
                values = values.where(values.abs() < MASKED, 0)
                low, high = map(float, values.aminmax())
            peak, highest = max(peak, high, -low), max(highest, high)
            total += float(torch.linalg.vector_norm(values, 1))
        return Magnitudes(peak, total / tensor.numel(), highest)


def blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Cut a tensor into parts that are small enough to copy."""
    if tensor.numel() <= _BLOCK:
        yield tensor
    elif len(tensor) == 1:
        yield from blocks(tensor[0])
    else:
        for block in tensor.split(max(_BLOCK * len(tensor) // tensor.numel(), 1)):
            yield from blocks(block)


@dataclass(eq=False, slots=True)
class Buffer:
    """The contents of one storage, until it is next written to. Its views share it."""

    count: int
    is_float: bool
    weight: str = ""  # the name of the parameter or buffer that it is
    magnitudes: Magnitudes | None = None  # of an activation that will be in the target format


@dataclass(frozen=True, eq=False, slots=True)
class TracedTensor:
    """A tensor as an operator saw it."""

    node: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    magnitudes: Magnitudes | None = None  # if it is only a part of a measured node

    @property
    def is_whole(self) -> bool:
        spread = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return prod(spread) == self.node.count


@dataclass(eq=False, slots=True)
class TracedOp:
    """One operator. An in-place form has the name of its plain form."""

    site: Site
    args: dict[str, Any]  # by the names in its schema, with a TracedTensor for each tensor
    operands: list[TracedTensor]  # all of those views
    results: list[TracedTensor] = field(default_factory=list)
    patched: Buffer | None = None  # what it wrote over a part of
    epsilon: float = 0.0  # a constant in it, which may be a norm's
    share: float = 0.0  # epsilon / (variance + epsilon), over the rows that are not zero

    @property
    def operator(self) -> str:
        return self.site.operator

    def arg(self, position: int) -> Any:
        return list(self.args.values())[position]


Uses = dict[Buffer, list[tuple[TracedOp, TracedTensor]]]


def uses_of(steps: list[TracedOp]) -> Uses:
    uses: Uses = {}
    for step in steps:
        for view in step.operands:
            uses.setdefault(view.node, []).append((step, view))
    return uses
