"""Builders of the compiled loops that encode and decode scaled weights.

The encoding loops do what `NumpyPasses` does, with a strip of values as one vector.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fpconv.core.formats import FLOAT32, Format
from fpconv.kernels.conversion import word_type
from fpconv.kernels.formulas import as_float, as_word, widen
from fpconv.kernels.numba_ir import Function
from fpconv.kernels.scaled_rules import CANDIDATES, QUOTIENT_SHIFT, QUOTIENTS, STRIP, place_offset

_BATCH = 128  # strips: few enough for accurate sums, and for a page or two of the stack


def _magnitudes(words: Any, source: Format) -> Any:
    return as_float(widen(words & source.code_mask, source, FLOAT32))


def amax_loop(source: Format) -> str:
    """Build loop(words, amaxes, strips), which finds each strip's largest magnitude."""
    function = Function(word_type(source), np.float32, int)
    words, amaxes, strips = function.arguments
    with function.loop(0, strips, 1) as loop:
        strip = words.load(loop.index * STRIP, STRIP)
        amaxes[loop.index] = _magnitudes((strip & source.code_mask).max(), source)
    return function.finish()


def errors_loop(source: Format, element: Format) -> str:
    """Build loop(words, divisors, table, rows, errors, strips), which scores candidate scales."""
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
    return function.finish()


def best_loop() -> str:
    """Build loop(errors, best, strips), which does what `best_candidates` does."""
    function = Function(np.uint16, np.uint8, int)
    errors, best, strips = function.arguments
    places = function.constant(np.arange(CANDIDATES, dtype=np.uint32))
    with function.loop(0, strips, 1) as loop:
        own = errors.load(loop.index * CANDIDATES, CANDIDATES).astype(np.uint32)
        best[loop.index] = (own * CANDIDATES + places).min() & CANDIDATES - 1
    return function.finish()


def round_loop(source: Format, element: Format, quotient: Format) -> str:
    """Build loop(words, divisors, codes, strips, figures). `NumbaPasses` names the figures."""
    function = Function(word_type(source), np.float32, np.uint8, int, np.float64)
    words, divisors, codes, strips, figures = function.arguments
    unit = figures[0].astype(np.float32)
    with function.loop(0, strips, _BATCH) as batch:
        with function.loop(batch.index, np.minimum(batch.index + _BATCH, strips), 1) as loop:
            strip, divisor = words.load(loop.index * STRIP, STRIP), divisors[loop.index]
            before = _magnitudes(strip, source)
            code, rounded = _round_to_element(as_word(before / divisor), element, quotient)
            negative = strip >= source.sign_mask + (element.bits < 8)
            codes[loop.index * STRIP] = np.where(negative, code | element.sign_mask, code)

            error = abs(rounded * divisor - before)
            max_error = loop.max(as_word(error))
            sums = (
                loop.count(as_word(before) == 0, np.uint32),
                loop.count(code == 0, np.uint32),
                loop.count(code < element.min_normal_code, np.uint32),
                loop.count(as_word(error) != 0, np.uint32),
                loop.sum_of_squares(before * unit),
                loop.sum_of_squares(error * unit),
            )
        figures[1] = np.maximum(figures[1], as_float(max_error.max()).astype(np.float64))
        for figure, total in enumerate(sums, 2):
            figures[figure] = figures[figure] + total.sum().astype(np.float64)
    return function.finish()


def _round_to_element(bits: Any, element: Format, quotient: Format) -> tuple[Any, Any]:
    """Find the nearest element's code and value, by adding a power of two."""
    if early := FLOAT32.mantissa_bits - quotient.mantissa_bits:
        bits = bits + (bits >> early & 1) + ((1 << early - 1) - 1) >> early << early
    dropped = FLOAT32.mantissa_bits - element.mantissa_bits
    lowest, largest = np.array([element.smallest_normal, element.max], np.float32).view(np.uint32)
    bits = np.minimum(bits, largest)
    binade = np.maximum(bits & FLOAT32.max_code + 1, lowest)
    addend = binade + (dropped << FLOAT32.mantissa_bits)
    total = as_float(bits) + as_float(addend)
    return as_word(total) - addend + (binade - lowest >> dropped), total - as_float(addend)


def scaling_loop(element: Format | int) -> str:
    """Build the loop that multiplies rows of codes, one to a byte, by their blocks' scales.

    An int `element` is the width of an integer code. Each row has `length` codes, in blocks of
    `width`, and `scale_starts` gives its first scale.
    """
    function = Function(np.uint8, np.float64, np.int64, np.float64, int, int, int)
    codes, scales, scale_starts, out, rows, length, width = function.arguments
    vector = function.cpu.vector_bytes // 4

    def value_of(code: Any) -> Any:
        if isinstance(element, int):
            return code.astype(np.float64) - float(1 << element - 1)
        bits = widen(code, element, FLOAT32)
        return as_float(bits).astype(np.float64)

    def scale_range(start: Any, stop: Any, scale_at: Callable[[Any, int], Any]) -> None:
        whole = start + (stop - start & -vector)
        for first, last, lanes in ((start, whole, vector), (whole, stop, 1)):
            with function.when(first < last), function.loop(first, last, lanes) as loop:
                at = loop.index
                out[at] = value_of(codes.load(at, lanes)) * scale_at(at, lanes)

    with function.loop(0, rows, 1) as row:
        start, first = row.index * length, scale_starts[row.index]
        end = start + length
        with function.when(width == 1):
            scale_range(start, end, lambda at, lanes: scales.load(first + at - start, lanes))
        with function.when(width > 1), function.loop(start, end, width) as block:
            scale = scales[block.carry(first, first, lambda index: index + 1) - 1]
            scale_range(block.index, np.minimum(block.index + width, end), lambda *_: scale)
    return function.finish()
