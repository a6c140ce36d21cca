"""What `fpconv inspect` prints: one format in full, or several side by side."""

from collections.abc import Mapping

from rich.text import Text

from fpconv.formats import Format
from fpconv.render.bits import Aligned, under_ruler
from fpconv.render.columns import GAP, LABEL, folded, labelled, table
from fpconv.render.explain import facts, outcome, signed_figure
from fpconv.render.text import shortened
from fpconv.rounding import Rounding
from fpconv.scalar.describe import Inspection
from fpconv.scalar.digits import hex_bits


def report(results: Mapping[Format, Inspection], rounding: Rounding, width: int) -> list[Text]:
    fmt, found = next(iter(results.items()))
    if len(results) > 1:
        title = Text(shortened(found.input, width), "bold")
        return [title, *_side_by_side(results, width)]
    suffix = f" in {fmt}"
    return [
        Text(shortened(found.input, width - len(suffix)) + suffix, "bold"),
        Text(),
        *under_ruler(found.bits, fmt, width),
        Text(),
        *labelled(facts(found, fmt, rounding), width),
    ]


def _side_by_side(results: Mapping[Format, Inspection], width: int) -> list[Text]:
    aligned = Aligned(list(results), width)
    patterns = [line for fmt, found in results.items() for line in aligned.row(found.bits, fmt)]
    errors = [
        (
            fmt.short_name,
            hex_bits(found.bits, fmt),
            _class(found),
            outcome(found),
            *map(signed_figure, (found.error, found.relative_error, found.ulp_error)),
        )
        for fmt, found in results.items()
    ]
    headings = ("", "hex", "class", "rounded", "error", "relative", "ULP")
    return [
        aligned.heading(),
        *patterns,
        Text(),
        *_values(results, aligned.name_width, width),
        Text(),
        *table(headings, errors, width),
    ]


def _class(found: Inspection) -> str:
    return {None: found.class_, True: "quiet nan", False: "signalling nan"}[found.quiet]


def _values(results: Mapping[Format, Inspection], name_width: int, width: int) -> list[Text]:
    """Exact values are never cut, so they wrap in their column."""
    # A shortest form that would squeeze that column takes a line of its own.
    lengths = [len(found.shortest) for found in results.values()]
    short_width = max([len("shortest"), *(n for n in lengths if n <= width // 3)])
    indent = name_width + short_width + 2 * len(GAP)

    def left(name: str, short: str) -> str:
        return f"{name:{name_width}}{GAP}{short}".ljust(indent)

    lines = [Text(left("", "shortest") + "exact", LABEL)]
    for fmt, found in results.items():
        start = left(fmt.short_name, found.shortest)
        if len(found.shortest) > short_width:
            lines += labelled([(fmt.short_name, found.shortest)], width, name_width)
            start = ""
        for part in folded(found.exact, width - indent):
            lines.append(Text(start.ljust(indent) + part))
            start = ""
    return lines
