"""What `fpconv formats` prints."""

from collections.abc import Sequence
from fractions import Fraction

from rich.text import Text

from fpconv.formats import Format
from fpconv.render.columns import table
from fpconv.scalar.digits import all_digits, to_digits
from fpconv.scalar.limits import decimal_digits, exact_integers, named_values


def report(formats: Sequence[Format], width: int) -> list[Text]:
    layout = ("format", "also", "bits", "s/e/m", "bias", "special values")
    limits = ("", "max", "min normal", "min subnormal", "eps", "digits", "integers to")
    return [
        *table(layout, [_layout(fmt) for fmt in formats], width),
        Text(),
        *table(limits, [_limits(fmt) for fmt in formats], width),
    ]


def _layout(fmt: Format) -> tuple[str, ...]:
    specials = {"inf": fmt.has_infinity, "nan": fmt.has_nan, "-0": fmt.has_negative_zero}
    present = " ".join(name for name, has in specials.items() if has)
    return (
        fmt.name,
        " ".join(fmt.aliases) or "-",
        str(fmt.bits),
        f"{fmt.signed:d}/{fmt.exponent_bits}/{fmt.mantissa_bits}",
        str(fmt.bias),
        present if fmt.has_zero else f"{present}, no zero",
    )


def _limits(fmt: Format) -> tuple[str, ...]:
    values = {name: _brief(limit) for name, limit in named_values(fmt).items()}
    integers = exact_integers(fmt)
    return (
        fmt.short_name,
        values["max"],
        values["smallest_normal"],
        values["smallest_subnormal"] if fmt.has_zero else "-",
        values["eps"],
        str(decimal_digits(fmt)),
        str(integers) if integers < 10**9 else _large(integers),
    )


def _large(integer: int) -> str:
    power = integer.bit_length()
    return f"2^{power - 1}" if integer.bit_count() == 1 else f"2^{power} - {2**power - integer}"


def _brief(limit: Fraction) -> str:
    digits = all_digits(limit)
    return digits if len(digits) <= 9 else to_digits(limit, 3)
