"""One array through a kernel, in chunks and on threads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpconv.arrays.dtypes import format_of, numpy_dtype, stored_as
from fpconv.arrays.strided import as_words, is_plain, read_range, write_range
from fpconv.errors import UsageError
from fpconv.formats import Format
from fpconv.kernels.conversion import Conversion, Words, nan_refusal, word_type
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.noise import Noise
from fpconv.kernels.scratch import scratch
from fpconv.kernels.stats import Stats
from fpconv.kernels.threads import map_on_threads
from fpconv.rounding import Mode, Rounding

_SPAN = 8 * CHUNK  # a thread's share at a time: threads that share a huge page wait for each other


def convert_words(
    words: Words,
    out: Words,
    conversion: Conversion,
    *,
    seed: int = 0,
    name: str = "",
    backend: str = "auto",
    threads: int | None = None,
    measure: bool = True,
) -> Stats:
    """Fill `out`. The two have the same shape, and any strides and byte order."""
    measure = measure or not conversion.target.has_nan
    kernel = Kernel(conversion, backend, words.size, measure=measure)
    stochastic = conversion.rounding.mode is Mode.STOCHASTIC
    if np.may_share_memory(words, out):
        words = words.copy()

    def convert_chunk(start: int) -> Stats:
        count = min(CHUNK, words.size - start)
        chunk = read_range(words, start, scratch("in", word_type(conversion.source), count))
        noise = Noise.at(seed, name, start) if stochastic else None
        if is_plain(out):
            return kernel.convert(chunk, out.reshape(-1)[start : start + count], noise)
        result = scratch("out", kernel.out_type, count)
        stats = kernel.convert(chunk, result, noise)
        write_range(out, start, result)
        return stats

    def convert_span(start: int) -> Stats:
        return Stats.total(map(convert_chunk, range(start, min(start + _SPAN, words.size), CHUNK)))

    stats = Stats.total(map_on_threads(convert_span, range(0, words.size, _SPAN), threads))
    if stats.nan and not conversion.target.has_nan:
        raise nan_refusal(name or "the array", conversion.target)
    return stats


def convert_array(
    x: NDArray[Any],
    target: Format,
    rounding: Rounding,
    *,
    out: NDArray[Any] | None = None,
    **settings: Any,
) -> tuple[NDArray[Any], Stats]:
    """`settings` are those of `convert_words`."""
    source = format_of(x.dtype)
    if source is None:
        raise UsageError(f"cannot cast an array of {x.dtype}; make it float32 or float64 first")
    rounding.check(target)
    stored = stored_as(target)
    if out is None:
        out = np.empty(x.shape, numpy_dtype(target))
    elif not (
        isinstance(out, np.ndarray)
        and (out.shape, format_of(out.dtype)) == (x.shape, stored)
        and out.flags.writeable
    ):
        raise UsageError(f"out must be a writable {stored} array of shape {x.shape}")
    conversion = Conversion(source, target, stored, rounding)
    words, out_words = as_words(np.asarray(x)), as_words(np.asarray(out))
    return out, convert_words(words, out_words, conversion, **settings)
