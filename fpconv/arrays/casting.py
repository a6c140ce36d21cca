"""`fpconv.cast` and `fpconv.cast_with_stats`."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache, lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from fpconv.arrays.convert import Caster, convert_array
from fpconv.arrays.dtypes import is_float
from fpconv.errors import UsageError
from fpconv.formats import get_format
from fpconv.kernels.stats import Stats
from fpconv.kernels.threads import thread_count
from fpconv.rounding import Rounding

MAX_DEPTH = 100
_NUMPY_TYPES = (np.ndarray, np.generic)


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
    arrays are returned as they are. `out` receives the result of a single array or tensor, as by
    `out.copy_()`. `rounding` names the mode, and `seed` fixes the stochastic one's draws.
    `saturate` clamps overflow, and is on by default where `to` has no infinity.
    `flush_subnormals` makes subnormal results zero. `backend` is "auto", "numpy" or "numba", and
    `threads` limits the threads; neither changes the result.

    Raises UsageError for a wrong argument, InputError for a NaN that `to` cannot hold, and
    MissingExtraError if "numba" is asked for and not installed.
    """
    settings = (to, rounding, saturate, flush_subnormals, backend, False)
    return _cast(x, out, seed, threads, settings)[0]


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
    settings = (to, rounding, saturate, flush_subnormals, backend, True)
    result, stats = _cast(x, out, seed, threads, settings)
    return result, stats or Stats()


def _new_caster(
    to: object, mode: str, saturate: bool | None, flush: bool, backend: str, measure: bool
) -> Caster:
    return Caster(get_format(to), Rounding.of(mode, saturate, flush), backend, measure)


_kept_caster = lru_cache(256, typed=True)(_new_caster)


def _cast(
    x: Any, out: Any, seed: int, threads: int | None, settings: tuple[Any, ...]
) -> tuple[Any, Stats | None]:
    try:
        caster = _kept_caster(*settings)
    except TypeError:  # a setting that cannot be hashed, which this will refuse by name
        caster = _new_caster(*settings)
    if threads is not None:
        thread_count(threads)
    if _is_array(x):
        return _cast_array(caster, x, out, seed, "", threads)
    if _is_numbers(x):
        return _cast_array(caster, _from_numbers(x), out, seed, "", threads)
    if out is not None or not isinstance(x, Mapping | list | tuple):
        wanted = "an array or a tensor" + (
            ", or a dict or list of them" if out is None else " with out"
        )
        raise UsageError(f"cannot cast a {type(x).__name__}; pass {wanted}")

    done: dict[object, tuple[Any, Stats | None]] = {}  # so that tied weights stay tied
    leaves = []  # a mapping may make its values on demand, and a freed one's address is reused

    def cast_leaf(leaf: Any, name: str) -> Any:
        key = _tensors().view_key(leaf) if _is_tensor(leaf) else id(leaf)
        if key not in done:
            leaves.append(leaf)
            done[key] = _cast_array(caster, leaf, None, seed, name, threads)
        return done[key][0]

    tree = _map_tree(x, cast_leaf, ())
    parts = (stats for _, stats in done.values() if stats)
    return tree, Stats.total(parts) if caster.measure else None


def _cast_array(
    caster: Caster, x: Any, out: Any, seed: int, name: str, threads: int | None
) -> tuple[Any, Stats | None]:
    if not isinstance(x, _NUMPY_TYPES):
        cast_tensor: tuple[Any, Stats | None]
        cast_tensor = _tensors().convert_tensor(caster, x, out, seed, name, threads)
        return cast_tensor
    if out is None and not is_float(x.dtype):
        return x, None
    result, stats = convert_array(caster, np.asarray(x), out, seed, name, threads)
    if type(x) is type(result) is np.ndarray:
        return result, stats
    if isinstance(result, np.ma.MaskedArray):
        result.mask = np.ma.getmaskarray(x)
    elif isinstance(x, np.ma.MaskedArray):
        result = np.ma.MaskedArray(result, np.ma.getmask(x).copy(), hard_mask=x.hardmask)
    return result[()] if isinstance(x, np.generic) and out is None else result, stats


@cache
def _tensors() -> ModuleType:
    """It imports torch. An import statement on every call would slow a small cast by a fifth."""
    return import_module("fpconv.arrays.tensors")


def _is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported torch
    return torch is not None and isinstance(x, torch.Tensor)


def _is_array(x: Any) -> bool:
    return isinstance(x, _NUMPY_TYPES) or _is_tensor(x)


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
