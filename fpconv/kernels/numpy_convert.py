"""The NumPy back end's general path: any conversion, any values, many small tensors at once."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fpconv.core.formats import Format
from fpconv.core.stats import Norm, Stats
from fpconv.kernels import formulas
from fpconv.kernels.conversion import Conversion, Words, word_type
from fpconv.kernels.noise import Noise
from fpconv.kernels.scratch import scratch

_BLOCK = 1 << 13  # the formulas' temporaries stay in cache, and the allocator reuses them
_ONE_SEGMENT = np.zeros(1, np.intp)


@cache
def _widened_patterns(fmt: Format, carrier: Format) -> Words:
    patterns = np.arange(1 << 8 * word_type(fmt).itemsize, dtype=word_type(carrier))
    with np.errstate(all="ignore"):
        table: Words = formulas.widen(patterns, fmt, carrier)
    return table


def widened(words: Words, fmt: Format, carrier: Format, buffer: str = "widened") -> Words:
    """The carrier's patterns for the same values, perhaps in this thread's scratch `buffer`."""
    if fmt == carrier:
        return words
    wide = scratch(buffer, word_type(carrier), words.size)
    if fmt.has_infinity and (fmt.exponent_bits, fmt.bias) == (carrier.exponent_bits, carrier.bias):
        wide[:] = words
        wide <<= carrier.bits - fmt.bits
    elif fmt.bits <= 16:
        indices = scratch("indices", np.dtype(np.intp), words.size)
        indices[:] = words
        _widened_patterns(fmt, carrier).take(indices, out=wide, mode="wrap")
    else:
        wide[:] = formulas.widen(words, fmt, carrier)
    return wide


def convert_drawn(conversion: Conversion, words: Words, out: Words, draws: Words | None) -> Stats:
    """Values from anywhere in a tensor, with their draws if the rounding is stochastic."""
    parts = []
    for start in range(0, words.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        some = None if draws is None else draws[block]
        parts += _convert(conversion, words[block], out[block], _ONE_SEGMENT, some)
    return Stats.total(parts)


def convert_segments(
    conversion: Conversion,
    words: Words,
    out: Words,
    starts: Sequence[int],
    noises: Sequence[Noise] | None,
) -> list[Stats]:
    """Convert segments that lie end to end, none empty, and give each its own statistics."""
    edges = np.array(starts)
    draws = _draws(noises, edges, np.diff(edges, append=words.size)) if noises else None
    return _convert(conversion, words, out, edges, draws)


def _convert(
    conversion: Conversion, words: Words, out: Words, edges: Words, draws: Words | None
) -> list[Stats]:
    carrier, sizes = conversion.carrier, np.diff(edges, append=words.size)
    with np.errstate(all="ignore"):
        result = formulas.convert(words, draws, conversion)
    out[:] = result.bits

    def count(flags: Words) -> Any:
        if len(edges) == 1:
            return np.array([np.count_nonzero(flags)])
        return np.add.reduceat(flags, edges, dtype=np.int64)

    infinity = carrier.max_code + 1
    nan, inf = count(result.magnitude > infinity), count(result.magnitude == infinity)
    overflow = count(result.beyond) - nan - inf
    inexact = count(result.before != result.after) + overflow
    finite = result.magnitude * (result.magnitude < infinity)
    max_abs = formulas.as_float(np.maximum.reduceat(finite, edges))
    before, after = formulas.as_float(result.before), formulas.as_float(result.after)
    vanished = count(result.vanished)
    underflow, subnormal = vanished - count(result.magnitude == 0), count(result.tiny) - vanished
    columns = (sizes, nan, inf, overflow, underflow, subnormal, inexact, max_abs)
    norms = (_norms(before, edges, sizes), _norms(np.abs(after - before), edges, sizes))
    return list(map(Stats, *(column.tolist() for column in columns), *norms))


def _draws(noises: Sequence[Noise], edges: Words, sizes: Words) -> Words:
    first, low_key, high_key = np.repeat(np.array(noises, np.uint32).T, sizes, axis=1)
    within = np.arange(first.size) - np.repeat(edges, sizes)
    draws: Words = formulas.draw(first + within.astype(np.uint32), low_key, high_key)
    return draws


def _norms(magnitudes: Words, edges: Words, sizes: Words) -> list[Norm]:
    peaks = np.maximum.reduceat(magnitudes, edges)
    units = np.where(peaks > 0, peaks, 1)
    with np.errstate(under="ignore"):
        squares = np.square(magnitudes / (units if len(edges) == 1 else np.repeat(units, sizes)))
    return list(map(Norm, peaks.tolist(), np.add.reduceat(squares, edges).tolist()))


def norm_of(values: Words, peak: float) -> Norm:
    """The norm of finite values whose largest magnitude is known."""
    if not peak:
        return Norm()
    with np.errstate(under="ignore"):
        if not 2.0**-30 < peak < 2.0**30:  # the squares could leave float32's range
            values = values / values.dtype.type(peak)
            return Norm(peak, _sum_of_squares(values))
        return Norm(peak, _sum_of_squares(values) / peak**2)


def _sum_of_squares(values: Words) -> float:
    # Short rows keep float32 sums accurate, and BLAS from starting threads.
    whole = values.size - values.size % 4096
    rows, rest = values[:whole].reshape(-1, 4096), values[whole:]
    return float(np.vecdot(rows, rows).sum(dtype=np.float64)) + float(rest @ rest)
