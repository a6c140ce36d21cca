"""Many values of one format, one a line, each with its conversions."""

from collections.abc import Sequence

from rich.text import Text

from fpconv.core.formats import Format
from fpconv.render.bits import fields
from fpconv.render.explain import abridged, class_name, outcome
from fpconv.report.columns import table
from fpconv.scalar.describe import Result
from fpconv.scalar.digits import hex_bits
from fpconv.scalar.inspection import format_of

_MOST_DIGITS = 20
_MOST_BITS = 16
_UNLIMITED = 1000


def value_table(results: Sequence[Result], width: int) -> list[Text]:
    fullest = max(results, key=len)  # a NaN may lack a conversion
    fmt, *targets = map(format_of, fullest)
    values = [result[0] for result in results]
    columns = {"from": [found.reading or "" for found in values]} if values[0].reading else {}
    columns["hex"] = [hex_bits(found.bits, fmt) for found in values]
    if fmt.bits <= _MOST_BITS:
        columns["bits"] = [" ".join(f.digits(found.bits) for f in fields(fmt)) for found in values]
    columns[f"{fmt.short_name} value"] = [abridged(f.exact, fmt, _MOST_DIGITS) for f in values]
    columns["class"] = list(map(class_name, values))
    for target in targets:
        # As one column, so that a table which is split to fit keeps these three together.
        rows = [_converted(result, target) for result in results]
        heading, *cells = table((target.short_name, "value", "rounded"), rows, _UNLIMITED)
        columns[heading.plain.rstrip()] = [cell.plain.rstrip() for cell in cells]
    return table(list(columns), list(zip(*columns.values(), strict=True)), width)


def _converted(result: Result, target: Format) -> tuple[str, str, str]:
    if found := next((found for found in result[1:] if format_of(found) == target), None):
        value = abridged(found.exact, target, _MOST_DIGITS)
        return hex_bits(found.bits, target), value, outcome(found)
    return "-", "has no NaN", "-"
