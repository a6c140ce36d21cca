"""The histogram of exponents, for a terminal."""

from collections.abc import Mapping, Sequence
from math import ceil, log1p

from rich.text import Text

from fpconv.core.formats import Format
from fpconv.render.ranges import columns, zone
from fpconv.report.columns import LABEL
from fpconv.report.terminal import INDENT

_HEIGHT = 4
_BARS = " ▁▂▃▄▅▆▇█"
_MARKS = {
    "underflow": ("0", "red"),
    "subnormal": ("-", "yellow"),
    "normal": ("=", "green"),
    "overflow": ("!", "red"),
}


def histogram_lines(
    exponents: Mapping[int, int], formats: Sequence[Format], width: int
) -> list[Text]:
    if not exponents:
        return []
    counts = columns(exponents, formats, min(width, 120) - INDENT - 4)
    tallest = log1p(max(counts.values()))
    eighths = [ceil(8 * _HEIGHT * log1p(count) / tallest) for count in counts.values()]
    labels = [("Exponents", "bold"), ("log scale", LABEL), ("", ""), ("", "")]
    lines = []
    for (label, style), row in zip(labels, reversed(range(_HEIGHT)), strict=True):
        bars = "".join(_BARS[min(max(height - 8 * row, 0), 8)] for height in eighths)
        lines.append(Text.assemble((label.ljust(INDENT), style), (bars, "cyan")))
    axis = ""
    for column, exponent in enumerate(counts):
        if exponent % 8 == 0:
            axis = f"{axis:<{column}}2^{exponent}"
    lines.append(Text(" " * INDENT + axis, LABEL))
    for fmt in formats:
        strip = (_MARKS[zone(exponent, fmt)] for exponent in counts)
        lines.append(Text.assemble(fmt.short_name.ljust(INDENT), *strip))
    legend = (part for name, mark in _MARKS.items() for part in (mark, (f" {name}  ", LABEL)))
    return [*lines, Text.assemble(" " * INDENT, *legend)]
