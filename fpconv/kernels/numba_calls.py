"""The Numba back end at run time: calling a compiled loop, and reading its figures."""

import ctypes
from enum import IntEnum
from math import frexp
from typing import Any

import numpy as np

from fpconv.core.stats import Norm, Stats
from fpconv.kernels.conversion import Words
from fpconv.kernels.noise import Noise
from fpconv.kernels.numba_loader import Loop


class Figure(IntEnum):
    """Places in the doubles that a conversion loop takes. It reads the first five."""

    FIRST, LOW_KEY, HIGH_KEY, VALUE_SCALE, ERROR_SCALE = range(5)
    NAN, INF, BEYOND, ZEROS, VANISHED, TINY, CHANGED = range(5, 12)
    MAX_ABS, VALUE_PEAK, ERROR_PEAK, VALUE_SQUARES, ERROR_SQUARES = range(12, 17)


class ProfileFigure(IntEnum):
    """The same for a profile loop. The first three start at a typical value."""

    PIVOT, LOW, HIGH, NAN, INF, ZEROS, TOTAL, SQUARES = range(8)


# Tables of 256 exponents: neighbours often share one, and would wait for each other on one counter.
TALLIES = 4

_Figures = ctypes.c_double * len(Figure)
_ProfileFigures = ctypes.c_double * len(ProfileFigure)


def address_of(words: Words) -> int:
    """The first field of an array in NumPy's C ABI. `words.ctypes.data` is four times slower."""
    assert isinstance(words, np.ndarray) and words.flags.c_contiguous
    return ctypes.c_size_t.from_address(id(words) + object.__basicsize__).value


def convert(loop: Loop, words: int, out: int, count: int, noise: Noise | None) -> None:
    """Run a loop that does not measure, on memory at these addresses."""
    loop(words, out, count, noise and _Figures(*noise))


def convert_and_measure(loop: Loop, words: int, out: int, count: int, noise: Noise | None) -> Any:
    """Run a loop that does. Gives its figures, for `stats_of`."""
    key = noise or (0, 0, 0)
    figures = _Figures(*key, 1, 1)
    loop(words, out, count, figures)
    scales = _scale(figures[Figure.VALUE_PEAK]), _scale(figures[Figure.ERROR_PEAK])
    if scales != (1, 1):  # the squares left the carrier's range, or nearly
        figures = _Figures(*key, *scales)
        loop(words, out, count, figures)
    return figures


def stats_of(count: int, figures: Any) -> Stats:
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
        _norm(value_peak, value_squares, value_scale),
        _norm(error_peak, error_squares, error_scale),
    )


def profile(loop: Loop, words: Words, pivot: float) -> tuple[list[float], Words]:
    """The figures from LOW on, with sums of offsets from `pivot`, and the tally of exponents."""
    figures, tallies = _ProfileFigures(pivot, pivot, pivot), np.zeros((TALLIES, 256), np.uint32)
    loop(address_of(words), address_of(tallies), words.size, figures)
    return figures[ProfileFigure.LOW :], tallies.sum(axis=0, dtype=np.int64)


def _scale(peak: float) -> float:
    """A power of two that brings an extreme peak near one, and that its carrier can hold."""
    exponent = frexp(peak)[1]
    if abs(exponent) < 45:
        return 1.0
    limit = 126 if abs(exponent) < 150 else 1022
    return 2.0 ** -max(-limit, min(exponent, limit))


def _norm(peak: float, squares: float, scale: float) -> Norm:
    return Norm(peak, squares / (peak * scale) ** 2) if peak else Norm()
