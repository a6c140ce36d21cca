"""One array through a kernel, in chunks and on threads."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpconv.arrays.dtypes import format_of, numpy_dtype, stored_as
from fpconv.arrays.strided import as_words, is_plain, read_range, write_range
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.core.rounding import Rounding
from fpconv.core.stats import Stats
from fpconv.kernels.compiled import address_of
from fpconv.kernels.conversion import Conversion, Noise, Words, nan_refusal
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.threads import map_on_threads, scratch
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
    """Values that lie in a row at these addresses, through a compiled loop."""
    if count <= _SPAN:
        stats = kernel.convert_at(words, out, count, _noise(kernel, seed, name, 0))
        return stats and _checked(stats, kernel, name)

    def convert_span(start: int) -> Stats | None:
        at = words + start * kernel.in_type.itemsize, out + start * kernel.out_type.itemsize
        return kernel.convert_at(*at, min(_SPAN, count - start), _noise(kernel, seed, name, start))

    parts = map_on_threads(convert_span, range(0, count, _SPAN), threads)
    return _checked(Stats.total(filter(None, parts)), kernel, name)


def convert_words(
    kernel: Kernel, words: Words, out: Words, seed: int, name: str, threads: int | None
) -> Stats:
    """Fill `out`. The two have the same shape, and any strides and byte order."""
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
        return _checked(convert_chunk(0), kernel, name)
    parts = map_on_threads(convert_span, range(0, words.size, _SPAN), threads)
    return _checked(Stats.total(parts), kernel, name)


def _noise(kernel: Kernel, seed: int, name: str, start: int) -> Noise | None:
    return Noise.at(seed, name, start) if kernel.stochastic else None


def _checked(stats: Stats, kernel: Kernel, name: str) -> Stats:
    if stats.nan and not kernel.conversion.target.has_nan:
        raise nan_refusal(name or "the array", kernel.conversion.target)
    return stats


def convert_array(
    caster: Caster, x: NDArray[Any], out: Any, seed: int, name: str, threads: int | None
) -> tuple[NDArray[Any], Stats | None]:
    """The statistics are whole only if the caster measures."""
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
    """False if each axis steps over all that the finer ones cover, as in any slice or transpose."""
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False
