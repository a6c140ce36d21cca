"""The Numba back end at run time: calling a compiled loop, and reading its figures."""

import ctypes
from math import frexp

import numpy as np

from fpconv.kernels.conversion import Words
from fpconv.kernels.noise import Noise
from fpconv.kernels.numba_loader import Loop
from fpconv.kernels.stats import Norm, Stats


def _doubles(names: str) -> list[tuple[str, type[ctypes.c_double]]]:
    return [(name, ctypes.c_double) for name in names.split()]


class ConversionFigures(ctypes.Structure):
    _fields_ = _doubles(
        "first low_key high_key value_scale error_scale "  # inputs
        "nan inf overflow underflow subnormal changed "
        "max_abs value_peak value_squares error_peak error_squares"
    )


class ProfileFigures(ctypes.Structure):
    _fields_ = _doubles("pivot nan inf zeros low high total squares")  # the pivot is the input


def call(loop: Loop, words: Words, out: Words, figures: ctypes.Structure) -> None:
    loop(words.ctypes.data, out.ctypes.data, words.size, ctypes.byref(figures))


def convert_chunk(loop: Loop, words: Words, out: Words, noise: Noise | None) -> Stats:
    noise = noise or Noise()
    got = ConversionFigures(*noise, 1, 1)
    call(loop, words, out, got)
    scales = _scale(got.value_peak), _scale(got.error_peak)
    if scales != (1, 1):  # the squares left the carrier's range, or nearly
        got = ConversionFigures(*noise, *scales)
        call(loop, words, out, got)
    counts = (
        got.nan,
        got.inf,
        got.overflow,
        got.underflow,
        got.subnormal,
        got.changed + got.overflow,
    )
    nan, inf, overflow, underflow, subnormal, inexact = map(int, counts)
    value_norm = _norm(got.value_peak, got.value_squares, got.value_scale)
    error_norm = _norm(got.error_peak, got.error_squares, got.error_scale)
    return Stats(
        words.size,
        nan,
        inf,
        overflow,
        underflow,
        subnormal,
        inexact,
        got.max_abs,
        value_norm,
        error_norm,
    )


def scale_rows(loop: Loop, rows: Words, out: Words, width: int, scales: Words) -> None:
    figures = np.concatenate([(rows.shape[1], width), scales.reshape(-1)], dtype=np.float64)
    loop(rows.ctypes.data, out.ctypes.data, rows.size, figures.ctypes.data)


def _scale(peak: float) -> float:
    """A power of two that brings an extreme peak near one, and that its carrier can hold."""
    exponent = frexp(peak)[1]
    if abs(exponent) < 45:
        return 1.0
    limit = 126 if abs(exponent) < 150 else 1022
    return 2.0 ** -max(-limit, min(exponent, limit))


def _norm(peak: float, squares: float, scale: float) -> Norm:
    return Norm(peak, squares / (peak * scale) ** 2) if peak else Norm()
