"""What `fpconv formats` prints."""

from collections.abc import Sequence
from fractions import Fraction

from rich.text import Text

from fpconv.core.formats import CATALOGUE, FLOAT32, Format
from fpconv.core.schemes import Scheme
from fpconv.quant.layouts import WRITTEN_PRODUCERS, written_layout
from fpconv.report.columns import LABEL, folded, labelled, table
from fpconv.scalar.digits import all_digits, to_digits
from fpconv.scalar.limits import decimal_digits, exact_integers, named_values

_LEGEND = (
    ("s/e/m", "sign, exponent and mantissa bits"),
    ("eps", "the gap between 1 and the next value"),
    ("digits", "significant decimal digits that always survive"),
    ("integers to", "every integer up to this one is exact"),
)


def report(formats: Sequence[Format], schemes: Sequence[Scheme], width: int) -> list[Text]:
    lines = [Text(), *_formats(formats, width)] if formats else []
    if tuple(formats) == CATALOGUE:
        lines += [Text(), *labelled(_LEGEND, width)]
    if schemes:
        headings = ("scaled scheme", "values", "one scale for", "scale", "bits a value")
        note = "These are for `cast --to` and `stats --to`. A weight is a value times its scale."
        lines += [Text(), *table(headings, list(map(_scheme, schemes)), width)]
        lines += [Text(line, LABEL) for line in folded(note, width)]
    return lines[1:]


def scheme_as_json(scheme: Scheme) -> dict[str, object]:
    return {
        "name": scheme.name,
        "element": scheme.element.name,
        "block": list(scheme.block),
        "scale": scheme.scale.name,
        "has_global_scale": scheme.has_global_scale,
        "bits": scheme.bits,
        "layouts": [name for name in WRITTEN_PRODUCERS if written_layout(name, scheme)],
    }


def _scheme(scheme: Scheme) -> tuple[str, ...]:
    scale = "16 or 32 bits" if scheme.scale == FLOAT32 else scheme.scale.short_name
    scale += " × one fp32" * scheme.has_global_scale
    return scheme.name, scheme.element.short_name, scheme.group, scale, f"{scheme.bits:.3g}"


def _formats(formats: Sequence[Format], width: int) -> list[Text]:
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
