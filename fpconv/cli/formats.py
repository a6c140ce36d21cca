"""The `formats` command: tables of the float formats and the scaled schemes."""

from collections.abc import Sequence
from fractions import Fraction

import click

from fpconv.cli.options import completing, json_option
from fpconv.core.formats import BY_NAME, CATALOGUE, FLOAT32, Format, get_format
from fpconv.core.schemes import ALL_SCHEMES, Scheme
from fpconv.report.text import print_json
from fpconv.scalar.digits import all_digits, to_digits
from fpconv.scalar.limits import decimal_digits, exact_integers, format_to_dict, named_values

_LEGEND = (
    ("s/e/m", "sign, exponent and mantissa bits"),
    ("eps", "the gap between 1 and the next value"),
    ("digits", "significant decimal digits that always survive"),
    ("integers to", "every integer up to this one is exact"),
)


@click.command("formats", short_help="List the float formats and their limits.")
@click.argument(
    "names", metavar="[FMT]...", nargs=-1, shell_complete=completing((*BY_NAME, *ALL_SCHEMES))
)
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """List the float formats with their limits, and the scaled schemes, or just those named.

    e4m3 means float8_e4m3fn. Any other eXmY is an IEEE-style format with X exponent bits and Y
    mantissa bits.

    \b
    Examples:
      fpconv formats
      fpconv formats fp16 bf16 e6m9
      fpconv formats nvfp4 --json
    """
    schemes = [ALL_SCHEMES[name.lower()] for name in names if name.lower() in ALL_SCHEMES]
    formats = [get_format(name) for name in names if name.lower() not in ALL_SCHEMES]
    if not names:
        # Readers of the JSON list expect a format's keys in every object.
        formats, schemes = list(CATALOGUE), [] if as_json else list(ALL_SCHEMES.values())
    if as_json:
        print_json([*map(format_to_dict, formats), *map(_scheme_to_dict, schemes)])
    else:
        _print_tables(formats, schemes)


def _print_tables(formats: Sequence[Format], schemes: Sequence[Scheme]) -> None:
    from rich.text import Text

    from fpconv.report.columns import LABEL, Page, folded, labelled, table

    page, lines = Page(), []
    if formats:
        fields = ("format", "also", "bits", "s/e/m", "bias", "special values")
        limits = ("", "max", "min normal", "min subnormal", "eps", "digits", "integers to")
        lines += [Text(), *table(fields, list(map(_fields_row, formats)), page.width)]
        lines += [Text(), *table(limits, list(map(_limits_row, formats)), page.width)]
    if tuple(formats) == CATALOGUE:
        lines += [Text(), *labelled(_LEGEND, page.width)]
    if schemes:
        headings = ("scaled scheme", "values", "one scale for", "scale", "bits a value")
        note = "These are for `cast --to` and `stats --to`. A weight is a value times its scale."
        lines += [Text(), *table(headings, list(map(_scheme_row, schemes)), page.width)]
        lines += [Text(line, LABEL) for line in folded(note, page.width)]
    page.show(lines[1:])


def _scheme_to_dict(scheme: Scheme) -> dict[str, object]:
    from fpconv.quant import layouts_for

    return {
        "name": scheme.name,
        "element": scheme.element.name,
        "block": list(scheme.block),
        "scale": scheme.scale.name,
        "has_global_scale": scheme.has_global_scale,
        "bits": scheme.bits,
        "layouts": layouts_for(scheme),
    }


def _scheme_row(scheme: Scheme) -> tuple[str, ...]:
    scale = "16 or 32 bits" if scheme.scale == FLOAT32 else scheme.scale.short_name
    scale += " × one fp32" * scheme.has_global_scale
    return scheme.name, scheme.element.short_name, scheme.group, scale, f"{scheme.bits:.3g}"


def _fields_row(fmt: Format) -> tuple[str, ...]:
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


def _limits_row(fmt: Format) -> tuple[str, ...]:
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
