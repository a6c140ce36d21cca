"""Builders of compiled loops. Only the compiler imports this; `numba_calls` runs them."""

from typing import Any

import numpy as np

from fpconv.formats import FLOAT32, Format
from fpconv.kernels import formulas
from fpconv.kernels.conversion import Conversion, word_type
from fpconv.kernels.numba_dialect import (
    SCALARS,
    add_product,
    as_float,
    as_word,
    c_function,
    define,
    where,
)
from fpconv.rounding import Mode

# Sums run in the carrier's precision for one block, which is short enough to keep them accurate.
BLOCK = 2048


def conversion_loop(conversion: Conversion, measure: bool) -> Any:
    """Convert and measure in one pass. `numba_calls.ConversionFigures` names the figures."""
    carrier = conversion.carrier
    U: Any = word_type(carrier).type
    F: Any = np.dtype(carrier.name).type
    S: Any = np.dtype(f"i{carrier.bits // 8}").type
    zero, binade, infinity = U(0), U(carrier.min_normal_code), U(carrier.max_code + 1)
    largest = np.array(F(conversion.target.max)).view(U)[()]
    stochastic = conversion.rounding.mode is Mode.STOCHASTIC
    draw = formulas.draw(SCALARS)

    def block_loop(in_range: bool) -> Any:
        convert = formulas.convert(conversion, SCALARS, in_range=in_range)

        def run(words: Any, out: Any, start: int, stop: int, figures: Any) -> bool:
            first, low_key = np.uint32(figures[0]), np.uint32(figures[1])
            high_key, value_scale, error_scale = np.uint32(figures[2]), F(figures[3]), F(figures[4])
            nan = inf = beyond = zeros = vanished = tiny = changed = zero
            value_peak = error_peak = zero
            lifted_max = S(binade)
            value_squares = error_squares = F(0)
            for i in range(start, stop):
                noise = (
                    draw(np.uint32(first + np.uint32(i)), low_key, high_key) if stochastic else zero
                )
                result = convert(words[i], U(noise))
                out[i] = result.bits
                if measure or in_range:
                    value_peak = np.maximum(value_peak, result.before)
                if not measure:
                    continue
                # Testing for a range instead would make LLVM give up on vectorising.
                zeros = U(zeros + U(result.magnitude == zero))
                vanished = U(vanished + U(result.vanished))
                tiny = U(tiny + U(result.tiny))
                changed = U(changed + U(result.before != result.after))
                value = as_float(result.before)
                error = abs(as_float(result.after) - value)
                error_peak = np.maximum(error_peak, as_word(error))
                if not in_range:
                    nan = U(nan + U(result.magnitude > infinity))
                    inf = U(inf + U(result.magnitude == infinity))
                    beyond = U(beyond + U(result.beyond))
                    # One binade up, what is not finite wraps around to negative and drops out.
                    lifted_max = np.maximum(lifted_max, S(result.magnitude + binade))
                    value, error = value * value_scale, error * error_scale
                value_squares = add_product(value, value, value_squares)
                error_squares = add_product(error, error, error_squares)
            if in_range and value_peak > largest:
                return False
            figures[5] += nan
            figures[6] += inf
            figures[7] += U(beyond - U(nan + inf))
            figures[8] += U(vanished - zeros)
            figures[9] += U(tiny - vanished)
            figures[10] += changed
            max_abs = U(U(lifted_max) - binade)
            figures[11] = np.maximum(figures[11], as_float(np.maximum(max_abs, value_peak)))
            figures[12] = np.maximum(figures[12], as_float(value_peak))
            figures[13] += value_squares
            figures[14] = np.maximum(figures[14], as_float(error_peak))
            figures[15] += error_squares
            return True

        return define(run)

    quickly, carefully = block_loop(in_range=True), block_loop(in_range=False)

    def loop(words: Any, out: Any, count: int, figures: Any) -> None:
        unscaled = figures[3] == 1 and figures[4] == 1
        start = 0
        while start < count:
            stop = min(start + BLOCK, count)
            if not (unscaled and quickly(words, out, start, stop, figures)):
                carefully(words, out, start, stop, figures)
            start = stop

    return c_function(
        loop, word_type(conversion.source), word_type(conversion.stored), int, np.float64
    )


def profile_loop(fmt: Format) -> Any:
    """Describe values that float32 holds. `numba_calls.ProfileFigures` names the figures.

    `histogram` is four tables of 256 exponents: neighbours often share an exponent, and would
    wait for each other on one counter.
    """
    widen = formulas.widen_bits(fmt, FLOAT32, SCALARS)
    U, S = np.uint32, np.int32
    zero, infinity, code_mask = U(0), U(FLOAT32.max_code + 1), U(FLOAT32.code_mask)

    def flip(bits: Any) -> Any:
        """Between a float's bits and a signed integer that orders as the float does."""
        return U(bits ^ U(U(S(S(bits) >> S(31))) & code_mask))

    def exponent(word: Any) -> Any:
        return U(U(widen(U(word)) & code_mask) >> U(23))

    ordered, bin_of = define(flip), define(exponent)

    def loop(words: Any, histogram: Any, count: int, figures: Any) -> None:
        pivot = as_word(np.float32(figures[0]))
        low = high = S(ordered(pivot))
        start = 0
        while start < count:
            stop = min(start + BLOCK, count)
            centre = as_float(pivot)
            nan = inf = zeros = zero
            total = squares = np.float32(0)
            for i in range(start, stop):
                bits = widen(U(words[i]))
                magnitude = U(bits & code_mask)
                nan = U(nan + U(magnitude > infinity))
                inf = U(inf + U(magnitude == infinity))
                zeros = U(zeros + U(magnitude == zero))
                bits = where(magnitude < infinity, bits, pivot)
                low, high = np.minimum(low, S(ordered(bits))), np.maximum(high, S(ordered(bits)))
                offset = as_float(bits) - centre
                total = add_product(offset, np.float32(1), total)
                squares = add_product(offset, offset, squares)
            figures[1] += nan
            figures[2] += inf
            figures[3] += zeros
            figures[6] += total
            figures[7] += squares
            while start + 4 <= stop:
                histogram[bin_of(words[start])] += 1
                histogram[bin_of(words[start + 1]) + 256] += 1
                histogram[bin_of(words[start + 2]) + 512] += 1
                histogram[bin_of(words[start + 3]) + 768] += 1
                start += 4
            for i in range(start, stop):
                histogram[bin_of(words[i])] += 1
            start = stop
        figures[4], figures[5] = as_float(ordered(U(low))), as_float(ordered(U(high)))

    return c_function(loop, word_type(fmt), np.uint32, int, np.float64)
