"""Builders of the compiled passes that scale a weight. `NumpyPasses` is their twin.

A strip is one vector.
"""

from typing import Any

import numpy as np

from fpconv.core.formats import FLOAT32, Format
from fpconv.kernels.conversion import word_type
from fpconv.kernels.formulas import as_float, as_word, widen
from fpconv.kernels.numba_ir import Function
from fpconv.kernels.scaled_search import CANDIDATES, QUOTIENT_SHIFT, QUOTIENTS, STRIP, place_offset

_BATCH = 128  # strips: few enough for accurate sums, and for a page or two of the stack


def _magnitudes(words: Any, source: Format) -> Any:
    return as_float(widen(words & source.code_mask, source, FLOAT32))


def peaks_loop(source: Format) -> tuple[str, str]:
    """(words, peaks, strips)."""
    function = Function(word_type(source), np.float32, int)
    words, peaks, strips = function.arguments
    with function.loop(0, strips, 1) as loop:
        strip = words.load(loop.index * STRIP, STRIP)
        peaks[loop.index] = _magnitudes((strip & source.code_mask).max(), source)
    return function.finished()


def errors_loop(source: Format, element: Format) -> tuple[str, str]:
    """(words, divisors, table, rows, errors, strips)."""
    function = Function(word_type(source), np.float32, np.uint16, np.uint8, np.uint16, int)
    words, divisors, table, rows, errors, strips = function.arguments
    entries = function.local(np.int32, _BATCH * STRIP)
    with function.loop(0, strips, _BATCH) as batch:
        first, stop = batch.index, np.minimum(batch.index + _BATCH, strips)
        with function.loop(first, stop, 1) as loop:
            strip = loop.index
            quotients = _magnitudes(words.load(strip * STRIP, STRIP), source) / divisors[strip]
            places = quotients.view(np.int32) + place_offset(element) >> QUOTIENT_SHIFT
            places = np.minimum(np.maximum(places, 0), QUOTIENTS - 1)
            row = rows[strip].astype(np.int32) * QUOTIENTS
            entries[(strip - first) * STRIP] = (places + row) * CANDIDATES
        with function.loop(first, stop, 1) as loop:
            found = (entries[(loop.index - first) * STRIP + lane] for lane in range(STRIP))
            errors[loop.index * CANDIDATES] = sum(
                table.load(entry.astype(np.int64), CANDIDATES) for entry in found
            )
    return function.finished()


def round_loop(source: Format, element: Format, quotient: Format) -> tuple[str, str]:
    """(words, divisors, codes, strips, figures). `NumbaPasses.round` names the figures."""
    function = Function(word_type(source), np.float32, np.uint8, int, np.float64)
    words, divisors, codes, strips, figures = function.arguments
    unit = figures[0].astype(np.float32)
    with function.loop(0, strips, _BATCH) as batch:
        with function.loop(batch.index, np.minimum(batch.index + _BATCH, strips), 1) as loop:
            strip, divisor = words.load(loop.index * STRIP, STRIP), divisors[loop.index]
            before = _magnitudes(strip, source)
            code, rounded = _rounded(as_word(before / divisor), element, quotient)
            negative = strip >= source.sign_mask + (element.bits < 8)
            codes[loop.index * STRIP] = np.where(negative, code | element.sign_mask, code)

            error = abs(rounded * divisor - before)
            error_peak = loop.max(as_word(error))
            sums = (
                loop.count(as_word(before) == 0, np.uint32),
                loop.count(code == 0, np.uint32),
                loop.count(code < element.min_normal_code, np.uint32),
                loop.count(as_word(error) != 0, np.uint32),
                loop.sum_of_squares(before * unit),
                loop.sum_of_squares(error * unit),
            )
        figures[1] = np.maximum(figures[1], as_float(error_peak.max()).astype(np.float64))
        for figure, total in enumerate(sums, 2):
            figures[figure] = figures[figure] + total.sum().astype(np.float64)
    return function.finished()


def _rounded(bits: Any, element: Format, quotient: Format) -> tuple[Any, Any]:
    """The nearest element's code and value, found by adding a power of two."""
    if early := FLOAT32.mantissa_bits - quotient.mantissa_bits:
        bits = bits + (bits >> early & 1) + ((1 << early - 1) - 1) >> early << early
    dropped = FLOAT32.mantissa_bits - element.mantissa_bits
    lowest, largest = np.array([element.smallest_normal, element.max], np.float32).view(np.uint32)
    bits = np.minimum(bits, largest)
    binade = np.maximum(bits & FLOAT32.max_code + 1, lowest)
    addend = binade + (dropped << FLOAT32.mantissa_bits)
    total = as_float(bits) + as_float(addend)
    return as_word(total) - addend + (binade - lowest >> dropped), total - as_float(addend)
