"""Weights that are cast as they are used, so that a model is never held in a second format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fpconv.inference.torch.deferred import Deferred, aten

_JOINS = (aten.cat.default, aten.stack.default)
_GATHERS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


def _whole(values: Tensor) -> Tensor:
    return values


@dataclass(eq=False)
class _Stored:
    """What a weight and its views share."""

    values: Tensor
    casts: tuple[torch.dtype, ...]
    on_use: Callable[[], None]
    is_copy: bool = False


class LazyWeight(Tensor):
    """A weight that has its new type to the model, and holds its old values, never written to."""

    stored: _Stored
    view_of: Callable[[Tensor], Tensor]
    _viewed: tuple[Tensor, Tensor]  # the stored values, and its view of them

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls,
        stored: _Stored,
        view_of: Callable[[Tensor], Tensor] = _whole,
        like: Tensor | None = None,
    ) -> "LazyWeight":
        """`like` is `view_of(stored.values)`, if the caller has made that already."""
        like = view_of(stored.values) if like is None else like
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=stored.casts[-1]
        )
        self.stored, self.view_of, self._viewed = stored, view_of, (stored.values, like)
        return self

    @property
    def uncast(self) -> Tensor:
        """Its values in their stored type."""
        if self._viewed[0] is not self.stored.values:  # it has been written to since
            self._viewed = self.stored.values, self.view_of(self.stored.values)
        return self._viewed[1]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def read(self, part: Callable[[Tensor], Tensor] = _whole) -> Tensor:
        self.stored.on_use()
        values = part(self.uncast)
        values = values.whole() if isinstance(values, Deferred) else values.cpu()
        for dtype in self.stored.casts:
            values = values.to(dtype)
        return values

    def _detach_from_source(self) -> None:
        stored = self.stored
        if not stored.is_copy:
            stored.values = LazyWeight(stored).read().clone()
            stored.casts, stored.is_copy = stored.casts[-1:], True

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        if isinstance(first, LazyWeight):
            if func.is_view and func is not aten.view.dtype:
                return _view(first, lambda values: func(values, *rest, **kwargs))
            if func is aten._to_copy.default and is_wide_float(kwargs.get("dtype")):
                return lazy(first, kwargs["dtype"])
            if func in _GATHERS and first.stored.values.is_cpu:
                return first.read(lambda values: func(values, *rest, **kwargs))
            if func in (aten.clone.default, aten._unsafe_view.default):
                first.stored.on_use()
                return _holding(func(first.uncast, *rest, **kwargs), first)
            if func._schema.is_mutable:
                first._detach_from_source()
        if func in _JOINS and (joined := _join(func, first, rest)) is not None:
            return joined
        return func(*read_all(args), **read_all(kwargs))


def lazy(weight: Tensor, dtype: torch.dtype, on_use: Callable[[], None] | None = None) -> Tensor:
    """Put off `weight.to(dtype)`. `on_use` is called whenever its values are read."""
    if isinstance(weight, LazyWeight):
        old = weight.stored
        # A cast to the stored type, or to float32 from a narrower one, changes no value.
        exact = (old.values.dtype, torch.promote_types(old.values.dtype, torch.float32))
        casts = (*(cast for cast in old.casts if cast not in exact), dtype)
        return LazyWeight(
            _Stored(old.values, casts, on_use or old.on_use), weight.view_of, weight.uncast
        )
    return LazyWeight(_Stored(weight.detach(), (dtype,), on_use or (lambda: None)))


def stored_type(weight: Tensor) -> torch.dtype:
    return weight.stored.values.dtype if isinstance(weight, LazyWeight) else weight.dtype


def read_all(tree: Any) -> Any:
    return tree_map_only(LazyWeight, LazyWeight.read, tree)


def is_wide_float(dtype: torch.dtype | None) -> bool:
    """Say whether torch computes in this type, as it does not in float8."""
    return dtype is not None and dtype.is_floating_point and dtype.itemsize >= 2


def _view(weight: LazyWeight, step: Callable[[Tensor], Any]) -> Any:
    stored, before = weight.stored, weight.view_of
    result = step(weight.uncast)
    if isinstance(result, Tensor):
        return LazyWeight(stored, lambda whole: step(before(whole)), result)

    def piece(index: int) -> LazyWeight:
        return LazyWeight(stored, lambda whole: step(before(whole))[index], result[index])

    return [piece(index) for index in range(len(result))]


def _join(func: Any, parts: list[Tensor], rest: tuple[Any, ...]) -> Tensor | None:
    """Fuse weights for a loader, with no copy of them made until they are used."""
    weights = [part for part in parts if isinstance(part, LazyWeight)]
    if len(weights) < len(parts) or len({weight.stored.casts for weight in weights}) > 1:
        return None
    for weight in weights:
        weight.stored.on_use()
    values = [weight.uncast for weight in weights]
    if all(value.is_cpu for value in values):
        values = [Deferred.of(value) for value in values]
    return _holding(func(values, *rest), weights[0])


def _holding(values: Tensor, like: LazyWeight) -> LazyWeight:
    return LazyWeight(_Stored(values, like.stored.casts, like.stored.on_use))
