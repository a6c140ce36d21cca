"""Exact arithmetic.

A result is a Fraction. Only one that is far outside every format, such as 1e999999999, is a
rounded Decimal, since its digits would not fit in memory. Along the way -0 is a Decimal too, as
a Fraction cannot say it.
"""

from decimal import Decimal
from fractions import Fraction
from functools import cache

from fpconv.core.errors import UsageError
from fpconv.scalar.digits import Real, decimal_context, to_decimal

MAX_DECIMAL_EXPONENT = 6000  # no format reaches this power of ten, or its reciprocal
TOO_LONG = "too many digits to work out exactly; use smaller exponents"
ZERO = Fraction(0)
_MOST_BITS = 140_000
_CONSTANT_DIGITS = 200


def is_negative(number: Real) -> bool:
    return number.is_signed() if isinstance(number, Decimal) else number < 0


def _size(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _bounded(number: Fraction) -> Real:
    return number if _size(number) <= _MOST_BITS else _check_out_of_range(to_decimal(number))


def _check_out_of_range(number: Decimal) -> Decimal:
    """Accept a rounded result only where its digits cannot change what a format stores."""
    if not number or abs(number.adjusted()) <= MAX_DECIMAL_EXPONENT:
        raise UsageError(TOO_LONG)
    return number


def plus(left: Real, right: Real) -> Real:
    left, right = left or ZERO, right or ZERO
    if isinstance(left, Decimal) or isinstance(right, Decimal):
        raise UsageError(TOO_LONG)
    return _bounded(left + right)


def times(left: Real, right: Real) -> Real:
    if not (left and right):
        return Decimal("-0") if is_negative(left) != is_negative(right) else ZERO
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return _bounded(left * right)
    return _check_out_of_range(decimal_context().multiply(to_decimal(left), to_decimal(right)))


def power(base: Real, exponent: Real, may_round: bool = False) -> Real:
    base, exponent = base or ZERO, exponent or ZERO
    if isinstance(exponent, Decimal) or abs(exponent) >= 10**17:
        raise UsageError("the exponent has more than 17 digits; use a smaller one")
    if exponent.denominator != 1:
        raise UsageError("the power is not a whole number, so the result cannot be exact")
    count = exponent.numerator
    if isinstance(base, Fraction) and (
        base in (-1, 0, 1) or _size(base) * abs(count) <= _MOST_BITS
    ):
        return base**count
    rounded = decimal_context(_CONSTANT_DIGITS).power(to_decimal(base, _CONSTANT_DIGITS), count)
    if (
        may_round and abs(rounded.adjusted()) <= MAX_DECIMAL_EXPONENT
    ):  # e^709 was never going to be exact
        return Fraction(rounded)
    return _check_out_of_range(rounded)


@cache
def euler() -> Fraction:
    return Fraction(decimal_context(_CONSTANT_DIGITS).exp(1))


@cache
def pi() -> Fraction:
    """Euler's series, pi = 2 + 1/3 (2 + 2/5 (2 + 3/7 (...))), which gains a bit a term."""
    unit = total = 10**_CONSTANT_DIGITS
    for n in range(4 * _CONSTANT_DIGITS, 0, -1):
        total = 2 * unit + total * n // (2 * n + 1)
    return Fraction(total, unit)
