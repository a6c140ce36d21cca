"""What a format can hold: the facts behind `fpconv formats`."""

from fractions import Fraction
from typing import Any

from fpconv.core.formats import FLOAT64, Format
from fpconv.core.rounding import Rounding
from fpconv.scalar.digits import all_digits
from fpconv.scalar.encode import ExactValue, encode


def named_values(fmt: Format) -> dict[str, Fraction]:
    """Return the limits that numpy.finfo has, under its names, but exact for any format."""
    return {
        "max": fmt.magnitude(fmt.max_code),
        "smallest_normal": fmt.magnitude(fmt.min_normal_code),
        "smallest_subnormal": fmt.magnitude(int(fmt.has_zero)),
        "eps": Fraction(1, 1 << fmt.mantissa_bits),
    }


def decimal_digits(fmt: Format) -> int:
    """Count the significant digits that always survive a trip through the format (C's FLT_DIG)."""
    return len(str(1 << fmt.mantissa_bits)) - 1


def exact_integers(fmt: Format) -> int:
    """Find the integer up to which the format holds every one."""
    return min(2 << fmt.mantissa_bits, int(fmt.magnitude(fmt.max_code)))


def nan_patterns(fmt: Format) -> int:
    if not fmt.has_nan:
        return 0
    codes = fmt.code_mask - fmt.max_code - fmt.has_infinity
    return max(codes << fmt.signed, 1)  # the one NaN in place of -0 takes up no code


def format_to_dict(fmt: Format) -> dict[str, Any]:
    return {
        "name": fmt.name,
        "aliases": list(fmt.aliases),
        "bits": fmt.bits,
        "sign_bits": int(fmt.signed),
        "exponent_bits": fmt.exponent_bits,
        "mantissa_bits": fmt.mantissa_bits,
        "bias": fmt.bias,
        **{name: _number_or_text(limit) for name, limit in named_values(fmt).items()},
        "decimal_digits": decimal_digits(fmt),
        "exact_integers": exact_integers(fmt),
        "has_infinity": fmt.has_infinity,
        "has_nan": fmt.has_nan,
        "has_zero": fmt.has_zero,
        "has_negative_zero": fmt.has_negative_zero,
        "nan_patterns": nan_patterns(fmt),
    }


def _number_or_text(limit: Fraction) -> float | str:
    """JSON readers take numbers as float64, so a limit that float64 lacks goes as text."""
    lost = encode(ExactValue(False, limit), FLOAT64, Rounding()).inexact
    return all_digits(limit) if lost else float(limit)
