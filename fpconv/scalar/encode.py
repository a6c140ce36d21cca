"""Exact values, and their bit patterns. This is the reference for rounding: slow, and plain.

The kernels must agree with it. Rounding and overflow follow IEEE 754-2019, clauses 4.3 and 7.4.
"""

from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction
from math import floor

from fpconv.core.errors import InputError
from fpconv.core.formats import Format, Specials
from fpconv.core.rounding import Mode, Rounding

QUIET = Fraction(1, 2)  # the plain quiet NaN's mantissa


class Category(StrEnum):
    FINITE = "finite"
    INFINITY = "infinity"
    NAN = "nan"


@dataclass(frozen=True)
class ExactValue:
    """A number, an infinity or a NaN, with its sign apart so that -0 and -NaN can be said.

    A NaN's `magnitude` is its mantissa field as a fraction of one, so that its top bits mean the
    same in every format.
    """

    negative: bool
    magnitude: Fraction = Fraction(0)
    kind: Category = Category.FINITE


def decode(bits: int, fmt: Format) -> ExactValue:
    """Read a bit pattern as its exact value."""
    negative = bool(bits & fmt.sign_mask)
    code = bits & fmt.code_mask
    if fmt.specials is Specials.SIGN_NAN and bits == fmt.nan_bits:
        return ExactValue(False, QUIET, Category.NAN)
    if code <= fmt.max_code:
        return ExactValue(negative, fmt.magnitude(code))
    if not fmt.has_infinity:
        return ExactValue(negative, QUIET, Category.NAN)
    mantissa = code - (fmt.max_code + 1)
    kind = Category.NAN if mantissa else Category.INFINITY
    return ExactValue(negative, Fraction(mantissa, 1 << fmt.mantissa_bits), kind)


@dataclass(frozen=True)
class StoredBits:
    """A bit pattern, and the events that `Stats` counts."""

    bits: int
    inexact: bool = False
    overflow: bool = False
    underflow: bool = False
    subnormal: bool = False


def encode(
    value: ExactValue, fmt: Format, rounding: Rounding, draw: Fraction = Fraction(0)
) -> StoredBits:
    """Round `value` to `fmt`. Stochastic rounding needs `draw`, uniform in [0, 1)."""
    rounding.check(fmt)
    sign = fmt.sign_mask if value.negative else 0
    if value.kind is Category.NAN:
        return StoredBits(sign | _nan(value.magnitude, fmt))
    if value.kind is Category.INFINITY:
        saturated = rounding.saturates(fmt) and not fmt.has_infinity
        return StoredBits(sign | (fmt.max_code if saturated else _overflow_code(fmt)))

    # 1. Find the code at or below the magnitude, as if the exponent had no upper limit.
    exponent = floor_log2(max(value.magnitude, fmt.magnitude(fmt.min_normal_code)))
    steps = value.magnitude / Fraction(2) ** (exponent - fmt.mantissa_bits)
    code = ((exponent - fmt.min_exponent) << fmt.mantissa_bits) + floor(steps)
    remainder = steps - floor(steps)

    # 2. Choose between it and the next. A full mantissa carries into the exponent by itself.
    if remainder and _rounds_away(rounding.mode, remainder, code, value.negative, draw):
        code += 1

    # 3. Past the top: a mode that rounds toward zero stops at the largest value, as in IEEE 754.
    if code > fmt.max_code:
        inward = (Mode.TOWARD_ZERO, Mode.UP if value.negative else Mode.DOWN)
        stops = rounding.saturates(fmt) or rounding.mode in inward
        code = fmt.max_code if stops else _overflow_code(fmt)
        return StoredBits(sign | code, inexact=True, overflow=True)

    # 4. Near the bottom: subnormals may be flushed, and zero may have no sign.
    if rounding.flush_subnormals and code < fmt.min_normal_code:
        code = 0
    if code == 0 and not fmt.has_negative_zero:
        sign = 0
    return StoredBits(
        sign | code,
        inexact=fmt.magnitude(code) != value.magnitude,
        underflow=code == 0 and value.magnitude != 0,
        subnormal=0 < code < fmt.min_normal_code,
    )


def floor_log2(positive: Fraction) -> int:
    guess = positive.numerator.bit_length() - positive.denominator.bit_length()
    return guess if positive >= Fraction(2) ** guess else guess - 1


def _rounds_away(
    mode: Mode, remainder: Fraction, code: int, negative: bool, draw: Fraction
) -> bool:
    half = Fraction(1, 2)
    match mode:
        case Mode.NEAREST_EVEN:
            return remainder > half or (remainder == half and code % 2 == 1)
        case Mode.NEAREST_AWAY:
            return remainder >= half
        case Mode.TOWARD_ZERO:
            return False
        case Mode.UP:
            return not negative
        case Mode.DOWN:
            return negative
        case Mode.STOCHASTIC:
            return remainder + draw >= 1


def _overflow_code(fmt: Format) -> int:
    return fmt.max_code + 1 if fmt.has_infinity else _nan(QUIET, fmt)


def _nan(payload: Fraction, fmt: Format) -> int:
    if not fmt.has_nan:
        raise InputError(f"{fmt} has no NaN; choose a format that has one")
    mantissa = floor(payload * (1 << fmt.mantissa_bits))
    # With no payload bit left, the pattern would read as infinity.
    return fmt.max_code + 1 + mantissa if fmt.has_infinity and mantissa else fmt.nan_bits
