"""Exact numbers as text. Everything written here is text that `parse` reads back."""

from bisect import bisect_left
from decimal import MAX_EMAX, MIN_EMIN, ROUND_DOWN, ROUND_HALF_EVEN, ROUND_UP, Context, Decimal
from fractions import Fraction

from fpconv.core.formats import Format
from fpconv.core.rounding import Rounding
from fpconv.scalar.encode import Category, ExactValue, decode, encode, floor_log2

Real = Fraction | Decimal

ROUNDED_DIGITS = 17  # how much is shown of a decimal that never ends


def decimal_context(digits: int = 40, rounding: str = ROUND_HALF_EVEN) -> Context:
    """Make a decimal context with no practical limit on the exponent."""
    return Context(digits, rounding, MIN_EMIN, MAX_EMAX)


def to_decimal(number: Real, digits: int = 40) -> Decimal:
    if isinstance(number, Decimal):
        return decimal_context(digits).plus(number)
    return decimal_context(digits).divide(number.numerator, number.denominator)


def all_digits(number: Fraction) -> str:
    """Write every digit of a decimal that ends, and ROUNDED_DIGITS of one that does not."""
    places = number.denominator.bit_length()
    if pow(10, places, number.denominator):
        return to_digits(number, ROUNDED_DIGITS)
    return _decimal_text(to_decimal(number, number.numerator.bit_length() + places))


def to_digits(number: Real, digits: int) -> str:
    return _decimal_text(to_decimal(number, digits), plain_below=min(max(digits, 6), 16))


def exact(value: ExactValue) -> str:
    sign = "-" if value.negative else ""
    words = {Category.INFINITY: "inf", Category.NAN: "nan"}
    return sign + (words.get(value.kind) or all_digits(value.magnitude))


def shortest(bits: int, fmt: Format) -> str:
    """Write the decimal with the fewest digits that rounds to `bits`; of two, the nearer."""
    value = decode(bits, fmt)
    if value.kind is not Category.FINITE or not value.magnitude or not fmt.has_zero:
        return exact(value)
    stored = Decimal(all_digits(value.magnitude))

    def round_trips(digits: int) -> Decimal | None:
        # Below a power of two the gap is narrower, so the nearest may miss where the other hits.
        nearest, *either_side = (
            decimal_context(digits, way).plus(stored)
            for way in (ROUND_HALF_EVEN, ROUND_DOWN, ROUND_UP)
        )
        for candidate in dict.fromkeys([nearest, *either_side]):
            back = encode(ExactValue(value.negative, Fraction(candidate)), fmt, Rounding())
            if back.bits == bits and not back.overflow:
                return candidate
        return None

    lengths = range(1, fmt.mantissa_bits // 3 + 4)  # a digit is worth more than three bits
    fewest = lengths[bisect_left(lengths, True, key=lambda n: round_trips(n) is not None)]
    return ("-" if value.negative else "") + _decimal_text(round_trips(fewest) or stored)


def hex_float(value: ExactValue) -> str:
    """Write a value as C's %a does, always with a leading 1."""
    if value.kind is not Category.FINITE:
        return exact(value)
    exponent = floor_log2(value.magnitude) if value.magnitude else 0
    significand = value.magnitude / Fraction(2) ** exponent
    places = (significand.denominator.bit_length() + 2) // 4
    digits = f"{int(significand * 16**places):x}"
    return f"{'-' if value.negative else ''}0x{_with_point(digits)}p{exponent:+}"


def hex_bits(bits: int, fmt: Format) -> str:
    return f"0x{bits:0{(fmt.bits + 3) // 4}x}"


def _decimal_text(number: Decimal, plain_below: int = 16) -> str:
    """Write a decimal plainly or with an exponent, choosing as Python's floats do."""
    if number.is_infinite():
        return "-inf" if number.is_signed() else "inf"
    if not number:
        return "0"
    trimmed = number.normalize(decimal_context(len(number.as_tuple().digits)))
    if -4 <= trimmed.adjusted() < plain_below:
        return f"{trimmed:f}"
    return f"{f'{trimmed:e}'.partition('e')[0]}e{trimmed.adjusted():+03}"


def _with_point(digits: str) -> str:
    return f"{digits[0]}.{digits[1:]}".rstrip(".")
