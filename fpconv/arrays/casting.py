"""Casting what is in memory: an array, a tensor, numbers, or a tree of them.

`cast_data` finds the arrays, a `Caster` holds the kernel for each dtype, and `convert_array` runs
one array through it, in chunks and on threads.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpconv.arrays.dtypes import format_of, is_float, numpy_dtype, stored_as
from fpconv.arrays.strided import as_words, is_plain, read_range, write_range
from fpconv.arrays.trees import NUMPY_TYPES, identity, is_array, is_scaled, map_tree, tensors
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format, get_format
from fpconv.core.rounding import Rounding
from fpconv.core.stats import Stats
from fpconv.kernels.compiled import address_of
from fpconv.kernels.conversion import Conversion, Noise, Words, nan_refusal
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.threads import map_on_threads, scratch, thread_count
from fpconv.options import check_backend

_SPAN = 8 * CHUNK  # a thread's share at a time: threads that share a huge page wait for each other


class Route(NamedTuple):
    """How arrays or tensors of one dtype are cast."""

    kernel: Kernel
    dtype: Any  # the result's


class Caster:
    """Checked settings and their kernels. Finding those takes far longer than a small cast."""

    def __init__(self, target: Format, rounding: Rounding, backend: str, measure: bool) -> None:
        rounding.check(target)
        self.target, self.rounding, self.backend = target, rounding, check_backend(backend)
        self.measure = measure or not target.has_nan  # a NaN must be seen to be refused
        self.routes: dict[Any, Route] = {}

    def add_route(self, given: Any, source: Format, stored: Format, dtype: Any) -> Route:
        conversion = Conversion(source, self.target, stored, self.rounding)
        kernel = Kernel(conversion, self.backend, 0, measure=self.measure)
        route = self.routes[given] = Route(kernel, dtype)
        return route


def convert_memory(
    kernel: Kernel, words: int, out: int, count: int, seed: int, name: str, threads: int | None
) -> Stats | None:
    """Convert `count` contiguous values between two addresses, with a compiled loop."""
    if count <= _SPAN:
        stats = kernel.convert_at(words, out, count, _noise(kernel, seed, name, 0))
        return stats and _refuse_nan(stats, kernel, name)

    def convert_span(start: int) -> Stats | None:
        at = words + start * kernel.in_type.itemsize, out + start * kernel.out_type.itemsize
        return kernel.convert_at(*at, min(_SPAN, count - start), _noise(kernel, seed, name, start))

    parts = map_on_threads(convert_span, range(0, count, _SPAN), threads)
    return _refuse_nan(Stats.total(filter(None, parts)), kernel, name)


def convert_words(
    kernel: Kernel, words: Words, out: Words, seed: int, name: str, threads: int | None
) -> Stats:
    """Convert `words` into `out`. The two have the same shape, and any strides and byte order."""
    if np.may_share_memory(words, out):
        words = words.copy()
    if not (kernel.stochastic or is_plain(out)):  # then any order will do, so take memory's
        axes = np.argsort(out.strides)[::-1]
        words, out = words.transpose(axes), out.transpose(axes)

    def convert_chunk(start: int) -> Stats:
        count, noise = min(CHUNK, words.size - start), _noise(kernel, seed, name, start)
        chunk = read_range(words, start, scratch("in", kernel.in_type, count))
        if is_plain(out):
            return kernel.convert(chunk, out.reshape(-1)[start : start + count], noise)
        result = scratch("out", kernel.out_type, count)
        stats = kernel.convert(chunk, result, noise)
        write_range(out, start, result)
        return stats

    def convert_span(start: int) -> Stats:
        return Stats.total(map(convert_chunk, range(start, min(start + _SPAN, words.size), CHUNK)))

    if 0 < words.size <= CHUNK:
        return _refuse_nan(convert_chunk(0), kernel, name)
    parts = map_on_threads(convert_span, range(0, words.size, _SPAN), threads)
    return _refuse_nan(Stats.total(parts), kernel, name)


def _noise(kernel: Kernel, seed: int, name: str, start: int) -> Noise | None:
    return Noise.at(seed, name, start) if kernel.stochastic else None


def _refuse_nan(stats: Stats, kernel: Kernel, name: str) -> Stats:
    if stats.nan and not kernel.conversion.target.has_nan:
        raise nan_refusal(name or "the array", kernel.conversion.target)
    return stats


def convert_array(
    caster: Caster, x: NDArray[Any], out: Any, seed: int, name: str, threads: int | None
) -> tuple[NDArray[Any], Stats | None]:
    """Cast a NumPy array. The statistics are whole only if the caster measures."""
    kernel, dtype = caster.routes.get(x.dtype) or _route(caster, x.dtype)
    kernel.expect(x.size)
    if out is None:
        out = np.empty(x.shape, dtype)
        if kernel.loop and is_plain(x):
            addresses = address_of(x), address_of(out)
            return out, convert_memory(kernel, *addresses, x.size, seed, name, threads)
    else:
        _check_out(out, x.shape, kernel.conversion.stored)
    return out, convert_words(kernel, as_words(x), as_words(np.asarray(out)), seed, name, threads)


def _route(caster: Caster, dtype: np.dtype[Any]) -> Route:
    source = format_of(dtype)
    if source is None:
        raise UsageError(f"cannot cast an array of {dtype}; make it float32 or float64 first")
    return caster.add_route(dtype, source, stored_as(caster.target), numpy_dtype(caster.target))


def _check_out(out: Any, shape: tuple[int, ...], stored: Format) -> None:
    if not (
        isinstance(out, np.ndarray)
        and (out.shape, format_of(out.dtype)) == (shape, stored)
        and out.flags.writeable
    ):
        raise UsageError(f"out must be a writable {stored} array of shape {shape}")
    if out.size and not is_plain(out) and _may_overlap_itself(out):
        raise UsageError("several elements of out share their memory; pass out.copy()")


def _may_overlap_itself(array: NDArray[Any]) -> bool:
    """Say whether elements may share memory. Those of a slice or a transpose never do."""
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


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
    """Cast one array or tensor. Its `name` goes into errors, and picks its stochastic draws."""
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
    """Cast whatever holds arrays. `settings` are the arguments of `_new_caster`."""
    try:
        caster = _kept_caster(*settings)
    except TypeError:  # a setting that cannot be hashed, which this will refuse by name
        caster = _new_caster(*settings)
    if threads is not None:
        thread_count(threads)
    # The commonest call goes straight to its loop, as each layer between costs a small cast 10%.
    if type(x) is np.ndarray and out is None and (route := caster.routes.get(x.dtype)):
        (kernel, dtype), count = route, x.size
        if (loop := kernel.plain_loop) and count <= _SPAN and is_plain(x):
            result = np.empty(x.shape, dtype)
            loop(address_of(x), address_of(result), count, None)
            return result, None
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
    """Turn numbers into an array. Leave arrays, and what may hold them, as they are."""
    if _is_numbers(x):
        return _from_numbers(x)
    if is_scaled(x):
        return np.asarray(x)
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
