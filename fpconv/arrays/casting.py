"""`fpconv.cast` and `fpconv.cast_with_stats`."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from fpconv.arrays.convert import convert_array
from fpconv.arrays.dtypes import format_of, is_other_float
from fpconv.errors import UsageError
from fpconv.formats import Format, get_format
from fpconv.kernels.backends import check_backend
from fpconv.kernels.stats import Stats
from fpconv.rounding import Rounding

__all__ = ["cast", "cast_with_stats", "convert_array"]

MAX_DEPTH = 100


def cast(
    x: Any,
    to: object,
    out: Any = None,
    *,
    rounding: str = "nearest-even",
    seed: int = 0,
    saturate: bool | None = None,
    flush_subnormals: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Round `x` to the format `to`, once and correctly.

    `x` is a NumPy array, a torch tensor, a number or a list of numbers, or dicts, lists and
    tuples that hold arrays and tensors. The result is of the same kind. Integer, bool and complex
    arrays are returned as they are. `out` receives the result of a single array or tensor.
    """
    how = Rounding.of(rounding, saturate, flush_subnormals)
    return _cast(x, to, out, how, seed=seed, backend=backend, threads=threads, measure=False)[0]


def cast_with_stats(
    x: Any,
    to: object,
    out: Any = None,
    *,
    rounding: str = "nearest-even",
    seed: int = 0,
    saturate: bool | None = None,
    flush_subnormals: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Any, Stats]:
    """As `cast`, and also what the conversion cost, summed over all that `x` holds."""
    how = Rounding.of(rounding, saturate, flush_subnormals)
    return _cast(x, to, out, how, seed=seed, backend=backend, threads=threads)


def _cast(x: Any, to: object, out: Any, rounding: Rounding, **settings: Any) -> tuple[Any, Stats]:
    target = get_format(to)
    rounding.check(target)
    check_backend(settings["backend"])
    if _is_numbers(x):
        x = _from_numbers(x)
    if _is_array(x):
        return _cast_array(x, target, rounding, out=out, **settings)
    if out is not None or not isinstance(x, Mapping | list | tuple):
        wanted = "an array or a tensor" + (
            ", or a dict or list of them" if out is None else " with out"
        )
        raise UsageError(f"cannot cast a {type(x).__name__}; pass {wanted}")

    done: dict[object, tuple[Any, Stats]] = {}  # so that tied weights stay tied

    def cast_leaf(leaf: Any, name: str) -> Any:
        key = _identity(leaf)
        if key not in done:
            done[key] = _cast_array(leaf, target, rounding, name=name, **settings)
        return done[key][0]

    return _map_tree(x, cast_leaf, ()), Stats.total(stats for _, stats in done.values())


def _cast_array(x: Any, target: Format, rounding: Rounding, **settings: Any) -> tuple[Any, Stats]:
    if _is_tensor(x):
        from fpconv.arrays.tensors import convert_tensor

        return convert_tensor(x, target, rounding, **settings)
    is_float = format_of(x.dtype) or is_other_float(x.dtype.name)
    if not is_float and settings.get("out") is None:
        return x, Stats()
    result, stats = convert_array(np.asarray(x), target, rounding, **settings)
    if isinstance(x, np.generic):
        return result[()], stats
    if hasattr(x, "mask"):
        return np.ma.MaskedArray(result, mask=x.mask, copy=False), stats
    return result, stats


def _is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported torch
    return torch is not None and isinstance(x, torch.Tensor)


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) or _is_tensor(x)


def _identity(leaf: Any) -> object:
    if _is_tensor(leaf):
        from fpconv.arrays.tensors import view_key

        return view_key(leaf)
    return id(leaf)


def _is_numbers(x: Any, depth: int = 0) -> bool:
    if type(x) in (list, tuple) and depth < 32:
        return len(x) > 0 and all(_is_numbers(item, depth + 1) for item in x)
    return isinstance(x, int | float)


def _from_numbers(numbers: Any) -> Any:
    try:
        return np.array(numbers, np.float64)[()]
    except (ValueError, OverflowError) as error:
        raise UsageError(f"these numbers do not make a float64 array: {error}") from error


def _map_tree(node: Any, change: Callable[[Any, str], Any], path: tuple[object, ...]) -> Any:
    """A copy of the same types, with each array changed."""
    if _is_array(node):
        return change(node, ".".join(map(str, path)))
    if len(path) > MAX_DEPTH:
        raise UsageError(f"the data is nested over {MAX_DEPTH} deep, or holds itself; flatten it")
    if isinstance(node, Mapping):
        items = {key: _map_tree(value, change, (*path, key)) for key, value in node.items()}
        if not isinstance(node, MutableMapping):
            return items
        # A copy keeps attributes, such as a state_dict's _metadata.
        twin = copy.copy(node) if isinstance(node, dict) else _detached_copy(node)
        for key, value in items.items():
            twin[key] = value
        return twin
    if isinstance(node, list | tuple):
        values = [_map_tree(value, change, (*path, index)) for index, value in enumerate(node)]
        return node._make(values) if hasattr(node, "_make") else type(node)(values)
    return node


def _detached_copy(mapping: MutableMapping[Any, Any]) -> Any:
    """A shallow copy may share the inner dict. This one shares only the values."""
    return copy.deepcopy(mapping, {id(value): value for value in mapping.values()})
