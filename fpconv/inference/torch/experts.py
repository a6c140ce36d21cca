"""A layer's experts, left in their files.

A loader stacks them into one tensor, which would copy nearly all of a mixture of experts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
Expert = Callable[[], Tensor]


class Stacked(Tensor):
    """`torch.stack` of the experts. Each is made when it is picked out."""

    experts: Sequence[Expert]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, experts: Sequence[Expert], like: Tensor) -> "Stacked":
        """`like` has the shape, strides and type of the whole, on the meta device."""
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype)
        self.experts = experts
        return self

    @staticmethod
    def of(parts: Sequence[Tensor]) -> "Stacked":
        like = torch.empty(len(parts), *parts[0].shape, dtype=parts[0].dtype, device="meta")
        return Stacked([part.detach for part in parts], like)

    def whole(self) -> Tensor:
        return self._like("cpu").copy_(torch.stack([expert() for expert in self.experts]))

    def _like(self, device: str = "meta") -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=device)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        if func is aten.detach.default:
            return Stacked(first.experts, first._like())
        if func is aten.select.int and rest[0] == 0:
            return first.experts[rest[1]]()
        if func is aten.transpose.int and all(inner := _inner(rest, first.ndim)):
            turn = partial(torch.transpose, dim0=inner[0] - 1, dim1=inner[1] - 1)
            turned = [partial(_then, expert, turn) for expert in first.experts]
            return Stacked(turned, func(first._like(), *rest))
        if func is aten.cat.default and rest and all(isinstance(part, Stacked) for part in first):
            (axis,) = _inner(rest, first[0].ndim)
            if axis:
                pieces = zip(*(part.experts for part in first), strict=True)
                joined = [partial(_join, experts, axis - 1) for experts in pieces]
                return Stacked(joined, torch.cat([part._like() for part in first], axis))
        args, kwargs = tree_map_only(Stacked, Stacked.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _inner(axes: Sequence[int], rank: int) -> list[int]:
    return [axis % rank for axis in axes]


def _then(expert: Expert, step: Callable[[Tensor], Tensor]) -> Tensor:
    return step(expert())


def _join(experts: Sequence[Expert], axis: int) -> Tensor:
    return torch.cat([expert() for expert in experts], axis)
