"""The builder of the compiled loop that describes values."""

from typing import Any

import numpy as np

from fpconv.core.formats import FLOAT32, Format
from fpconv.kernels import formulas
from fpconv.kernels.conversion import word_type
from fpconv.kernels.formulas import as_float, as_word
from fpconv.kernels.numba_ir import Function
from fpconv.kernels.profile import TALLIES, ProfileFigure

_BLOCK = 512  # short enough for accurate sums, and for its bins to fit in a page of the stack
_INFINITY = FLOAT32.max_code + 1


def _sort_key(bits: Any) -> Any:
    """Turn a float's bits into a signed integer that orders as the float does, or back."""
    signed = bits.view(np.int32)
    return signed ^ (signed >> 31 & FLOAT32.code_mask)


def profile_loop(fmt: Format) -> str:
    """Build loop(words, tallies, count, figures), for values that float32 holds."""
    function = Function(word_type(fmt), np.uint32, int, np.float64)
    words, tallies, count, figures = function.arguments
    bins = function.local(np.uint32, _BLOCK)
    pivot = figures[ProfileFigure.PIVOT].astype(np.float32)

    def describe(start: Any, stop: Any, lanes: int) -> None:
        tables = function.constant(np.arange(lanes, dtype=np.uint32) % TALLIES * 256)
        with function.loop(start, stop, lanes) as loop:
            bits = formulas.widen(words.load(loop.index, lanes), fmt, FLOAT32)
            magnitude = bits & FLOAT32.code_mask
            bins[loop.index - start] = (magnitude >> FLOAT32.mantissa_bits) + tables
            bits = np.where(magnitude < _INFINITY, bits, as_word(pivot))
            low, high = loop.min(_sort_key(bits)), loop.max(_sort_key(bits))
            offset = as_float(bits) - pivot
            sums = {
                ProfileFigure.NAN: loop.count(magnitude > _INFINITY, np.uint32),
                ProfileFigure.INF: loop.count(magnitude == _INFINITY, np.uint32),
                ProfileFigure.ZEROS: loop.count(magnitude == 0, np.uint32),
                ProfileFigure.TOTAL: loop.sum(offset),
                ProfileFigure.SQUARES: loop.sum_of_squares(offset),
            }
        for figure, total in sums.items():
            figures[figure] = figures[figure] + total.sum().astype(np.float64)
        for figure, pick, end in (
            (ProfileFigure.LOW, np.minimum, low.min()),
            (ProfileFigure.HIGH, np.maximum, high.max()),
        ):
            figures[figure] = pick(figures[figure], as_float(_sort_key(end)).astype(np.float64))
        with function.loop(0, stop - start, lanes) as loop:
            for lane in range(lanes):
                place = bins[loop.index + lane].astype(np.int64)
                tallies[place] = tallies[place] + 1

    lanes = function.cpu.vector_bytes // 4
    whole = count & -lanes
    with function.when(whole > 0), function.loop(0, whole, _BLOCK) as blocks:
        describe(blocks.index, np.minimum(blocks.index + _BLOCK, whole), lanes)
    with function.when(whole < count):
        describe(whole, count, 1)
    return function.finish()
