"""Conversion as branch-free integer formulas, written once for both back ends.

NumPy runs them on whole arrays, and `numba_ir` turns them into vector instructions with the
formats' constants folded in. A value is first widened, exactly, to a *carrier* (float32 or
float64), and then rounded once. Loops that go through Numba's front end use them too, so every
step is cast back to the carrier's word with `U`: Numba would widen it to 64 bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fpconv.formats import Format, Specials
from fpconv.kernels.conversion import Conversion, carrier_of, word_type
from fpconv.rounding import Mode

Formula = Callable[..., Any]
DRAW_BITS = 31
DRAW_FACTORS = (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9)


def as_float(words: Any) -> Any:
    """The same bits, read as floats."""
    return words.view(f"f{words.itemsize}")


def as_word(floats: Any) -> Any:
    return floats.view(f"u{floats.itemsize}")


class Dialect(NamedTuple):
    """The few operations that are spelled differently for arrays and for compiled code."""

    where: Formula
    as_float: Formula = as_float
    as_word: Formula = as_word
    define: Callable[[Formula], Formula] = lambda formula: formula
    converter: Callable[[Any], Formula] = lambda scalar_type: scalar_type


def _word(fmt: Format, dialect: Dialect) -> Formula:
    return dialect.converter(word_type(fmt).type)


def largest_code(conversion: Conversion) -> int:
    """The carrier's code for the target's largest value. Nothing up to it can overflow."""
    target, carrier = conversion.target, conversion.carrier
    rebias = carrier.bias - target.bias << carrier.mantissa_bits
    return rebias + (target.max_code << carrier.mantissa_bits - target.mantissa_bits)


def widen_code(fmt: Format, carrier: Format, dialect: Dialect) -> Formula:
    """Finite code of `fmt` -> the carrier's code for the same magnitude."""
    where, as_float, as_word, define, _ = dialect
    U, F = _word(carrier, dialect), np.dtype(carrier.name).type
    pad = U(carrier.mantissa_bits - fmt.mantissa_bits)
    rebias = U(carrier.bias - fmt.bias << carrier.mantissa_bits)
    smallest_normal = F(fmt.smallest_normal)

    if fmt.min_exponent == carrier.min_exponent:
        return define(lambda code: U(code << pad))
    if not fmt.has_zero:
        lowest = smallest_normal.view(word_type(carrier))
        return define(lambda code: where(code == U(0), lowest, U(U(code << pad) + rebias)))

    def widen(code: Any) -> Any:
        # Read as a normal number, a subnormal lies halfway from its value to the smallest normal.
        # Doubling that distance lowers it to its value, and raises all that are normal.
        normal = as_float(U(U(code << pad) + rebias))
        return np.minimum(as_word(normal), as_word(normal + (normal - smallest_normal)))

    return define(widen)


def widen_bits(fmt: Format, carrier: Format, dialect: Dialect) -> Formula:
    """Any pattern of `fmt`, in a word of the carrier's size -> the carrier's pattern."""
    where, define = dialect.where, dialect.define
    U = _word(carrier, dialect)
    pad = U(carrier.mantissa_bits - fmt.mantissa_bits)
    if fmt.has_infinity and fmt.exponent_bits == carrier.exponent_bits:
        return define(lambda bits: U(bits << pad))

    finite = widen_code(fmt, carrier, dialect)
    code_mask, sign_mask, max_code = U(fmt.code_mask), U(fmt.sign_mask), U(fmt.max_code)
    sign_shift = U(carrier.bits - fmt.bits)
    quiet_nan, sign_is_nan = U(carrier.nan_bits), fmt.specials is Specials.SIGN_NAN
    special = U(carrier.max_code + 1) if fmt.has_infinity else quiet_nan
    payload_mask = U(fmt.min_normal_code - 1 if fmt.has_infinity else 0)

    def widen(bits: Any) -> Any:
        code = U(bits & code_mask)
        wide = where(code > max_code, U(special | U(U(code & payload_mask) << pad)), finite(code))
        wide = U(wide | U(U(bits & sign_mask) << sign_shift))
        return where(bits == sign_mask, quiet_nan, wide) if sign_is_nan else wide

    return define(widen)


def round_code(conversion: Conversion, dialect: Dialect) -> Formula:
    """(carrier's code, sign, draw) -> target's code, as if its exponent had no upper limit."""
    define = dialect.define
    target, carrier = conversion.target, conversion.carrier
    U = _word(carrier, dialect)
    zero, one, widest = U(0), U(1), U(carrier.bits - 1)
    mantissa_bits, dropped = (
        U(carrier.mantissa_bits),
        U(carrier.mantissa_bits - target.mantissa_bits),
    )
    first_normal_exponent = U(carrier.bias - target.bias + 1)
    same_range = target.bias == carrier.bias
    draw_shift = U(carrier.bits - 1 - DRAW_BITS)

    # Each mode is a number to add before the low bits, which `mask` covers, are shifted out.
    increments: dict[Mode, Formula] = {
        Mode.NEAREST_EVEN: lambda mask, odd, sign, draw: U(U(mask >> one) + odd),
        Mode.NEAREST_AWAY: lambda mask, odd, sign, draw: U(U(mask + one) >> one),
        Mode.TOWARD_ZERO: lambda mask, odd, sign, draw: zero,
        Mode.UP: lambda mask, odd, sign, draw: U(mask & U(U(sign >> widest) - one)),
        Mode.DOWN: lambda mask, odd, sign, draw: U(mask & U(zero - U(sign >> widest))),
        Mode.STOCHASTIC: lambda mask, odd, sign, draw: draw,
    }
    increment = define(increments[conversion.rounding.mode])
    stochastic = conversion.rounding.mode is Mode.STOCHASTIC

    def rounded(code: Any, sign: Any, draw: Any) -> Any:
        shift = dropped
        if not same_range:
            # Re-bias. Below the target's normal range this leaves the bare significand, which
            # loses one more bit for each binade that it lies lower.
            exponent = np.minimum(np.maximum(U(code >> mantissa_bits), one), first_normal_exponent)
            code = U(code - U(U(exponent - one) << mantissa_bits))
            needed = U(U(dropped + first_normal_exponent) - exponent)
            shift = np.minimum(needed, widest)
            if stochastic:
                code = U(code >> np.minimum(U(needed - shift), widest))
        if stochastic:
            draw = U(U(draw << draw_shift) >> U(widest - shift))
        mask = U(U(one << shift) - one)
        odd = U(U(code >> shift) & (one if dropped else U(mask & one)))
        return U(U(code + increment(mask, odd, sign, draw)) >> shift)

    return define(rounded)


def beyond_range(conversion: Conversion, dialect: Dialect) -> Formula:
    """(carrier's code, sign) -> the target's pattern for a NaN, an infinity or an overflow."""
    where, define = dialect.where, dialect.define
    target, carrier, rounding = conversion.target, conversion.carrier, conversion.rounding
    U = _word(carrier, dialect)
    zero, infinity = U(0), U(carrier.max_code + 1)
    dropped = U(carrier.mantissa_bits - target.mantissa_bits)
    nan, largest, top = U(target.nan_bits), U(target.max_code), U(target.max_code + 1)
    payload_mask = U(target.min_normal_code - 1 if target.has_infinity else 0)
    past = top if target.has_infinity else nan
    saturates = rounding.saturates(target)
    for_infinity = largest if saturates and not target.has_infinity else past
    for_positive = largest if saturates or rounding.mode in (Mode.TOWARD_ZERO, Mode.DOWN) else past
    for_negative = largest if saturates or rounding.mode in (Mode.TOWARD_ZERO, Mode.UP) else past

    def special(code: Any, sign: Any) -> Any:
        payload = U(U(code >> dropped) & payload_mask)
        for_nan = where(payload == zero, nan, U(top | payload))
        for_finite = where(sign == zero, for_positive, for_negative)
        return where(code > infinity, for_nan, where(code == infinity, for_infinity, for_finite))

    return define(special)


class Outcome(NamedTuple):
    """What became of a value. The magnitudes are carrier codes, which order as their values do."""

    bits: Any
    magnitude: Any
    beyond: Any  # a NaN, an infinity or an overflow
    vanished: Any  # the result is zero
    tiny: Any  # the result is zero or subnormal
    before: Any  # the magnitude, or zero if beyond
    after: Any  # the result's magnitude, or zero if beyond


def convert(conversion: Conversion, dialect: Dialect, *, in_range: bool = False) -> Formula:
    """(source's pattern, draw) -> Outcome. `in_range` is quicker, and wrong for what is beyond."""
    where, define = dialect.where, dialect.define
    target, carrier = conversion.target, conversion.carrier
    U = _word(carrier, dialect)
    widen, rounded = (
        widen_bits(conversion.source, carrier, dialect),
        round_code(conversion, dialect),
    )
    special, decoded = beyond_range(conversion, dialect), widen_code(target, carrier, dialect)
    zero, code_mask, sign_mask = U(0), U(carrier.code_mask), U(carrier.sign_mask)
    max_code, first_normal = U(target.max_code), U(target.min_normal_code)
    sign_shift = U(carrier.bits - target.bits)
    flush, unsigned_zero = conversion.rounding.flush_subnormals, not target.has_negative_zero
    widened = conversion.stored != target
    # If the pattern is the carrier's top bits, the sign can stay on: no carry reaches it.
    top_bits = (target.exponent_bits, target.bias) == (carrier.exponent_bits, carrier.bias)
    keeps_sign = in_range and top_bits and not (flush or unsigned_zero)
    target_mask = U(target.code_mask)
    store = widen_bits(target, carrier_of(target), dialect)
    Stored = _word(carrier_of(target), dialect)

    def outcome(bits: Any, draw: Any) -> Any:
        wide = widen(U(bits))
        magnitude, sign = U(wide & code_mask), U(wide & sign_mask)
        if keeps_sign:
            signed = rounded(wide, sign, draw)
            code = U(signed & target_mask)
        else:
            code = rounded(magnitude, sign, draw)
        if flush:
            code = where(code < first_normal, zero, code)
        vanished, tiny = code == zero, code < first_normal
        beyond, before, after = code > max_code, magnitude, decoded(code)
        if not in_range:
            before, after = where(beyond, zero, before), where(beyond, zero, after)
            code = where(beyond, special(magnitude, sign), code)
        if unsigned_zero:
            sign = where(vanished, zero, sign)
        result = signed if keeps_sign else U(code | U(sign >> sign_shift))
        if widened:
            result = U(store(Stored(result)))
        return Outcome(result, magnitude, beyond, vanished, tiny, before, after)

    return define(outcome)


def draw(dialect: Dialect) -> Formula:
    """(index, two key words) -> DRAW_BITS uniform bits: a keyed multiply-and-fold hash."""
    U = dialect.converter(np.uint32)
    first, second, golden = map(U, DRAW_FACTORS)

    def hashed(index: Any, low_key: Any, high_key: Any) -> Any:
        x = U(U(index * golden) + low_key)
        x = U(U(x ^ U(x >> U(16))) * first)
        x = U(U(U(x ^ U(x >> U(13))) + high_key) * second)
        x = U(U(x ^ U(x >> U(16))) * first)
        return U(U(x ^ U(x >> U(15))) >> U(32 - DRAW_BITS))

    return dialect.define(hashed)
