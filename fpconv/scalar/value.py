"""An exact number, and the reading of a bit pattern as one."""

from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction

from fpconv.core.formats import Format, Specials


class Kind(StrEnum):
    FINITE = "finite"
    INFINITY = "infinity"
    NAN = "nan"


@dataclass(frozen=True)
class Value:
    """Sign and magnitude stand apart, so that -0 and -NaN can be said.

    A NaN's `magnitude` is its mantissa field as a fraction of one. Its top bits then mean the
    same in every format, and 1/2 is the plain quiet NaN.
    """

    negative: bool
    magnitude: Fraction = Fraction(0)
    kind: Kind = Kind.FINITE


QUIET = Fraction(1, 2)


def decode(bits: int, fmt: Format) -> Value:
    negative = bool(bits & fmt.sign_mask)
    code = bits & fmt.code_mask
    if fmt.specials is Specials.SIGN_NAN and bits == fmt.nan_bits:
        return Value(False, QUIET, Kind.NAN)
    if code <= fmt.max_code:
        return Value(negative, fmt.magnitude(code))
    if not fmt.has_infinity:
        return Value(negative, QUIET, Kind.NAN)
    mantissa = code - (fmt.max_code + 1)
    kind = Kind.NAN if mantissa else Kind.INFINITY
    return Value(negative, Fraction(mantissa, 1 << fmt.mantissa_bits), kind)
