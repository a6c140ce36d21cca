"""Converting chunks of values, on whichever back end pays, and counting what it cost."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import pairwise, starmap
from math import frexp
from typing import Any

from fpconv.core.rounding import Mode
from fpconv.core.stats import Norm, Stats
from fpconv.kernels import numpy_convert
from fpconv.kernels.compiled import CompiledLoop, LoopSpec, address_of, compiled_loop
from fpconv.kernels.conversion import Conversion, Noise, Words, word_type
from fpconv.kernels.numpy_convert import BLOCK, CACHED_BLOCK, InPlaceConverter
from fpconv.options import check_backend

CHUNK = 1 << 18  # values: a power of two (see Noise) whose buffers fit a core's cache
_CALL_SECONDS = 2e-5  # what NumPy takes for a few values
_FEW = 256  # values: NumPy's share of one call for many is less than a compiled call


class Figure(IntEnum):
    """Places in the doubles that a conversion loop takes. It reads the first five."""

    FIRST, LOW_KEY, HIGH_KEY, VALUE_SCALE, ERROR_SCALE = range(5)
    NAN, INF, BEYOND, ZEROS, VANISHED, TINY, CHANGED = range(5, 12)
    MAX_ABS, VALUE_PEAK, ERROR_PEAK, VALUE_SQUARES, ERROR_SQUARES = range(12, 17)


_Figures = ctypes.c_double * len(Figure)


class Kernel:
    """One conversion, ready to run on chunks from any thread.

    `elements` is the size of the whole job, by which `auto` picks the back end. Without `measure`,
    a kernel may return empty statistics, and is quicker.
    """

    def __init__(
        self, conversion: Conversion, backend: str, elements: int, *, measure: bool = True
    ) -> None:
        self.conversion, self.measure = conversion, measure
        self.in_type, self.out_type = word_type(conversion.source), word_type(conversion.stored)
        self.stochastic = conversion.rounding.mode is Mode.STOCHASTIC
        self._backend = check_backend(backend)
        self._in_place = (
            InPlaceConverter(conversion) if InPlaceConverter.suits(conversion) else None
        )
        self._spec = LoopSpec("numba_convert.conversion_loop", (conversion, measure))
        self.loop: CompiledLoop | None = None
        self.plain_loop: CompiledLoop | None = None  # the same, if it needs no figures
        self.expect(elements)

    def expect(self, elements: int) -> None:
        """Pick the back end again, for another job of this size."""
        if not self.loop and self._backend != "numpy":
            saving = _CALL_SECONDS + elements * (1e-9 if self._in_place else 1e-8)
            saving *= 2 if self.measure else 1
            self.loop = compiled_loop(self._spec, self._backend, saving)
            self.plain_loop = None if self.measure or self.stochastic else self.loop

    def convert(self, words: Words, out: Words, noise: Noise | None = None) -> Stats:
        """Convert `words` into `out`. Both are contiguous, aligned, not empty, and apart."""
        noise = (noise or Noise()) if self.stochastic else None
        if self.loop:
            assert words.flags.c_contiguous and out.flags.c_contiguous
            return self.convert_at(address_of(words), address_of(out), words.size, noise) or Stats()
        # The last digits of the statistics must not depend on the threads.
        block = BLOCK if self.measure or threading.active_count() > 1 else CACHED_BLOCK
        if words.size > block:
            return self.convert_chunks(
                (words[at : at + block], out[at : at + block], noise and noise.after(at))
                for at in range(0, words.size, block)
            )
        if self._in_place and self._in_place.can_run():
            return self._in_place.convert(words, out, noise, self.measure)
        draws = noise and numpy_convert.draw_chunk(noise, words.size)
        return numpy_convert.convert_drawn(self.conversion, words, out, draws)

    def convert_at(self, words: int, out: int, count: int, noise: Noise | None) -> Stats | None:
        """Convert between addresses, which needs `self.loop`. Return None without `measure`."""
        assert self.loop
        if self.measure:
            return _read_stats(count, _run_measuring(self.loop, words, out, count, noise))
        self.loop(words, out, count, noise and _Figures(*noise))
        return None

    def convert_chunks(self, chunks: Iterable[tuple[Words, Words, Noise | None]]) -> Stats:
        """Convert each chunk in turn, finishing one before asking for the next."""
        if not (self.loop and self.measure):
            return Stats.total(starmap(self.convert, chunks))
        # A chunk drives the interpreter out of the cache, so Python is far quicker afterwards.
        measured = [
            (w.size, _run_measuring(self.loop, address_of(w), address_of(out), w.size, noise))
            for w, out, noise in chunks
        ]
        return Stats.total(starmap(_read_stats, measured))

    def convert_segments(
        self, words: Words, out: Words, starts: Sequence[int], noises: Sequence[Noise] | None
    ) -> list[Stats]:
        """Convert several tensors that lie end to end, and measure each.

        NumPy takes them all in one call, which for small ones is far quicker than a call each.
        """
        if len(starts) > 1 and not (self.loop and words.size > _FEW * len(starts)):
            return numpy_convert.convert_segments(self.conversion, words, out, starts, noises)
        return [
            self.convert(words[start:stop], out[start:stop], noises[n] if noises else None)
            for n, (start, stop) in enumerate(pairwise((*starts, words.size)))
        ]


def _run_measuring(
    loop: CompiledLoop, words: int, out: int, count: int, noise: Noise | None
) -> Any:
    """Run a loop that measures, and return its figures."""
    key = noise or (0, 0, 0)
    figures = _Figures(*key, 1, 1)
    loop(words, out, count, figures)
    scales = _safe_scale(figures[Figure.VALUE_PEAK]), _safe_scale(figures[Figure.ERROR_PEAK])
    if scales != (1, 1):  # the squares left the carrier's range, or nearly
        figures = _Figures(*key, *scales)
        loop(words, out, count, figures)
    return figures


def _read_stats(count: int, figures: Any) -> Stats:
    value_scale, error_scale, *counts = figures[Figure.VALUE_SCALE : Figure.MAX_ABS]
    nan, inf, beyond, zeros, vanished, tiny, changed = map(int, counts)
    max_abs, value_peak, error_peak, value_squares, error_squares = figures[Figure.MAX_ABS :]
    overflow = beyond - nan - inf
    return Stats(
        count,
        nan,
        inf,
        overflow,
        vanished - zeros,
        tiny - vanished,
        changed + overflow,
        max_abs,
        zeros,
        _norm(value_peak, value_squares, value_scale),
        _norm(error_peak, error_squares, error_scale),
    )


def _safe_scale(peak: float) -> float:
    """Choose a power of two that brings an extreme peak near one, and that its carrier holds."""
    exponent = frexp(peak)[1]
    if abs(exponent) < 45:
        return 1.0
    limit = 126 if abs(exponent) < 150 else 1022
    return 2.0 ** -max(-limit, min(exponent, limit))


def _norm(peak: float, squares: float, scale: float) -> Norm:
    return Norm(peak, squares / (peak * scale) ** 2) if peak else Norm()
