"""Many values of one format, one a line, each with its conversions."""

from collections.abc import Sequence

from rich.text import Text

from fpconv.render.bits import fields
from fpconv.render.columns import table
from fpconv.render.explain import abridged, class_name, outcome
from fpconv.scalar.describe import Result
from fpconv.scalar.digits import hex_bits
from fpconv.scalar.inspection import format_of

_MOST_DIGITS = 20
_MOST_BITS = 16


def value_table(results: Sequence[Result], width: int) -> list[Text]:
    fullest = max(results, key=len)  # a NaN may lack a conversion
    fmt, *targets = map(format_of, fullest)
    headings = ["hex", *["bits"] * (fmt.bits <= _MOST_BITS), f"{fmt.short_name} value", "class"]
    headings += [title for to in targets for title in (to.short_name, "value", "rounded")]
    rows = []
    for found, *conversions in results:
        bits = " ".join(field.digits(found.bits) for field in fields(fmt))
        row = [hex_bits(found.bits, fmt), *[bits] * (fmt.bits <= _MOST_BITS)]
        row += [abridged(found.exact, fmt, _MOST_DIGITS), class_name(found)]
        by_format = {format_of(converted): converted for converted in conversions}
        for to in targets:
            if new := by_format.get(to):
                row += [hex_bits(new.bits, to), abridged(new.exact, to, _MOST_DIGITS), outcome(new)]
            else:
                row += ["-", "has no NaN", "-"]
        rows.append(row)
    if results[0][0].reading:
        headings = ["from", *headings]
        rows = [[result[0].reading or "", *row] for result, row in zip(results, rows, strict=True)]
    return table(headings, rows, width)
