"""Casting whatever holds arrays: one alone, numbers, or a tree."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fpconv.arrays.convert import Caster, convert_array
from fpconv.arrays.dtypes import is_float
from fpconv.arrays.trees import NUMPY_TYPES, identity, is_array, map_tree, tensors
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format, get_format
from fpconv.core.rounding import Rounding
from fpconv.core.stats import Stats
from fpconv.kernels.threads import thread_count


def cast_array(
    x: Any,
    target: Format,
    rounding: Rounding,
    *,
    name: str = "",
    seed: int = 0,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Any, Stats]:
    """One array or tensor of a tree. Its name is in errors, and picks its stochastic draws."""
    how = (rounding.mode, rounding.saturate, rounding.flush_subnormals)
    caster = _kept_caster(target, *how, backend, True)
    result, stats = _cast_array(caster, x, None, seed, name, threads)
    return result, stats or Stats()


def _new_caster(
    to: object, mode: str, saturate: bool | None, flush: bool, backend: str, measure: bool
) -> Caster:
    return Caster(get_format(to), Rounding.of(mode, saturate, flush), backend, measure)


_kept_caster = lru_cache(256, typed=True)(_new_caster)


def cast_data(
    x: Any, out: Any, seed: int, threads: int | None, settings: tuple[Any, ...]
) -> tuple[Any, Stats | None]:
    """`settings` are the arguments of `_new_caster`."""
    try:
        caster = _kept_caster(*settings)
    except TypeError:  # a setting that cannot be hashed, which this will refuse by name
        caster = _new_caster(*settings)
    if threads is not None:
        thread_count(threads)
    if is_array(x) or is_array(x := as_arrays(x)):
        return _cast_array(caster, x, out, seed, "", threads)
    if out is not None:
        raise UsageError(f"cannot cast a {type(x).__name__}; pass an array or a tensor with out")

    done: dict[object, tuple[Any, Stats | None]] = {}  # so that tied weights stay tied
    leaves = []  # a mapping may make its values on demand, and a freed one's address is reused

    def cast_leaf(leaf: Any, name: str) -> Any:
        key = identity(leaf)
        if key not in done:
            leaves.append(leaf)
            done[key] = _cast_array(caster, leaf, None, seed, name, threads)
        return done[key][0]

    tree = map_tree(x, cast_leaf)
    parts = (stats for _, stats in done.values() if stats)
    return tree, Stats.total(parts) if caster.measure else None


def as_arrays(x: Any) -> Any:
    """Numbers become an array. Arrays, and what may hold them, stay as they are."""
    if _is_numbers(x):
        return _from_numbers(x)
    if not (is_array(x) or isinstance(x, Mapping | list | tuple)):
        raise UsageError(
            f"cannot cast a {type(x).__name__}; pass an array, a tensor, or a dict or list of them"
        )
    return x


def _cast_array(
    caster: Caster, x: Any, out: Any, seed: int, name: str, threads: int | None
) -> tuple[Any, Stats | None]:
    if not isinstance(x, NUMPY_TYPES):
        result, stats = tensors().convert_tensor(caster, x, out, seed, name, threads)
        return result, stats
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


def _is_numbers(x: Any, depth: int = 0) -> bool:
    if type(x) in (list, tuple) and depth < 32:
        return len(x) > 0 and all(_is_numbers(item, depth + 1) for item in x)
    return isinstance(x, int | float)


def _from_numbers(numbers: Any) -> Any:
    try:
        return np.array(numbers, np.float64)[()]
    except (ValueError, OverflowError) as error:
        raise UsageError(f"these numbers do not make a float64 array: {error}") from error
