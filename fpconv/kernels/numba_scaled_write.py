"""Builders of the compiled passes that scale a weight. `NumpyPasses` is their twin."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fpconv.formats import FLOAT32, Format
from fpconv.kernels import formulas
from fpconv.kernels.conversion import word_type
from fpconv.kernels.numba_dialect import (
    SCALARS,
    add_product,
    as_float,
    as_word,
    c_function,
    define,
)
from fpconv.kernels.scaled_search import BATCH, QUOTIENT_SHIFT, QUOTIENTS, STRIP, first_quotient

U, S, F = np.uint32, np.int32, np.float32


def _magnitude(source: Format) -> Any:
    widen, code_mask = formulas.widen_bits(source, FLOAT32, SCALARS), U(FLOAT32.code_mask)
    return define(lambda word: U(widen(U(word)) & code_mask))


# Left to itself, LLVM vectorises across strips, with gathers and scatters. These two take a strip
# as one vector.


def _strip_at(builder: Any, pointer: Any, index: Any, item: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(item, STRIP).as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    vector = ir.Constant(ir.VectorType(value.type, STRIP), ir.Undefined)
    for lane in range(STRIP):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


@intrinsic
def _fill_strip(context: Any, room: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        room, index, value = args
        builder.store(
            _repeated(builder, value), _strip_at(builder, room, index, value.type), align=1
        )

    return types.void(room, index, value), emit


@intrinsic
def _masked_max(context: Any, words: Any, index: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words, index, mask = args
        vector = builder.load(_strip_at(builder, words, index, mask.type), align=1)
        name, kind = f"llvm.vector.reduce.umax.v{STRIP}{mask.type}", [vector.type]
        largest = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(mask.type, kind), name
        )
        return builder.call(largest, [builder.and_(vector, _repeated(builder, mask))])

    return mask(words, index, mask), emit


@define
def _spread(divisors: Any, first: int, stop: int, room: Any) -> None:
    """A divisor for each value, so that one flat loop can be vectorised."""
    for strip in range(first, stop):
        _fill_strip(room, (strip - first) * STRIP, divisors[strip])


def peaks_loop(source: Format) -> Any:
    W, magnitude = word_type(source).type, _magnitude(source)
    code_mask = W(source.code_mask)

    def loop(words: Any, peaks: Any, strips: int) -> None:
        for strip in range(strips):
            peaks[strip] = magnitude(_masked_max(words, strip * STRIP, code_mask))

    return c_function(loop, W, U, int)


def errors_loop(source: Format, element: Format) -> Any:
    """The table and the errors are seen as 64-bit words, which add four candidates at once."""
    magnitude = _magnitude(source)
    offset = S((1 << QUOTIENT_SHIFT - 1) - (first_quotient(element) << QUOTIENT_SHIFT))

    def loop(
        words: Any, divisors: Any, table: Any, rows: Any, errors: Any, strips: int, room: Any
    ) -> None:
        first = 0
        while first < strips:
            stop = min(first + BATCH, strips)
            _spread(divisors, first, stop, room)
            for i in range((stop - first) * STRIP):
                quotient = as_float(magnitude(words[first * STRIP + i])) / room[i]
                place = S(S(S(as_word(quotient)) + offset) >> S(QUOTIENT_SHIFT))
                room[i] = as_float(U(np.minimum(np.maximum(place, S(0)), S(QUOTIENTS - 1))))
            for strip in range(first, stop):
                low = high = np.uint64(0)
                row = np.int64(rows[strip]) * QUOTIENTS
                for lane in range(STRIP):
                    entry = 2 * (row + np.int64(as_word(room[(strip - first) * STRIP + lane])))
                    low, high = low + table[entry], high + table[entry + 1]
                errors[2 * strip], errors[2 * strip + 1] = low, high
            first = stop

    return c_function(loop, word_type(source), F, np.uint64, np.uint8, np.uint64, int, F)


def round_loop(source: Format, element: Format, quotient: Format) -> Any:
    """One code to a byte. `NumbaPasses.round` names the figures."""
    magnitude, zero = _magnitude(source), U(0)
    early = U(FLOAT32.mantissa_bits - quotient.mantissa_bits)
    under_half, kept = U((1 << int(early)) - 1 >> 1), U(FLOAT32.code_mask >> early << early)
    dropped = U(FLOAT32.mantissa_bits - element.mantissa_bits)
    largest, lowest = F(element.max).view(U), F(element.smallest_normal).view(U)
    exponent_mask, lift = U(FLOAT32.max_code + 1), U(dropped << 23)
    first_normal, sign_mask = U(element.min_normal_code), U(element.sign_mask)
    first_negative = U(source.sign_mask + (element.bits < 8))

    def loop(words: Any, divisors: Any, codes: Any, strips: int, room: Any, figures: Any) -> None:
        unit, first = F(figures[0]), 0
        while first < strips:
            stop = min(first + BATCH, strips)
            _spread(divisors, first, stop, room)
            zeros = vanished = tiny = changed = error_peak = zero
            value_squares = error_squares = F(0)
            for i in range((stop - first) * STRIP):
                word = words[first * STRIP + i]
                before = magnitude(word)
                bits = as_word(as_float(before) / room[i])
                if early:
                    bits = U(U(U(bits + under_half) + U(U(bits >> early) & U(1))) & kept)
                bits = np.minimum(bits, largest)
                binade = np.maximum(U(bits & exponent_mask), lowest)
                addend = U(binade + lift)
                total = as_float(bits) + as_float(addend)
                code = U(U(as_word(total) - addend) + U(U(binade - lowest) >> dropped))
                codes[first * STRIP + i] = U(code | U(U(U(word) >= first_negative) * sign_mask))

                error = abs((total - as_float(addend)) * room[i] - as_float(before))
                zeros = U(zeros + U(before == zero))
                vanished = U(vanished + U(code == zero))
                tiny = U(tiny + U(code < first_normal))
                changed = U(changed + U(as_word(error) != zero))
                error_peak = np.maximum(error_peak, as_word(error))
                value, error = as_float(before) * unit, error * unit
                value_squares = add_product(value, value, value_squares)
                error_squares = add_product(error, error, error_squares)
            figures[1] += U(vanished - zeros)
            figures[2] += U(tiny - vanished)
            figures[3] += changed
            figures[4] += value_squares
            figures[5] += error_squares
            figures[6] = np.maximum(figures[6], as_float(error_peak))
            first = stop

    return c_function(loop, word_type(source), F, np.uint8, int, F, np.float64)
