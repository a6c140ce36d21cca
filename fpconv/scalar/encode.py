"""The reference for rounding: slow, exact, and meant to be read. The kernels must agree with it."""

from dataclasses import dataclass
from fractions import Fraction
from math import floor

from fpconv.core.errors import InputError
from fpconv.core.formats import Format
from fpconv.core.rounding import Mode, Rounding
from fpconv.scalar.value import QUIET, Kind, Value


@dataclass(frozen=True)
class Encoded:
    """A bit pattern, and the events that `Stats` counts."""

    bits: int
    inexact: bool = False
    overflow: bool = False
    underflow: bool = False
    subnormal: bool = False


def encode(value: Value, fmt: Format, rounding: Rounding, draw: Fraction = Fraction(0)) -> Encoded:
    """Round `value` to `fmt`. Stochastic rounding needs `draw`, uniform in [0, 1)."""
    rounding.check(fmt)
    sign = fmt.sign_mask if value.negative else 0
    if value.kind is Kind.NAN:
        return Encoded(sign | _nan(value.magnitude, fmt))
    if value.kind is Kind.INFINITY:
        saturated = rounding.saturates(fmt) and not fmt.has_infinity
        return Encoded(sign | (fmt.max_code if saturated else _overflow_code(fmt)))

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
        return Encoded(sign | code, inexact=True, overflow=True)

    # 4. Near the bottom: subnormals may be flushed, and zero may have no sign.
    if rounding.flush_subnormals and code < fmt.min_normal_code:
        code = 0
    if code == 0 and not fmt.has_negative_zero:
        sign = 0
    return Encoded(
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
