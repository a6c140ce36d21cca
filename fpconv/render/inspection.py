"""What `fpconv inspect` prints: one format in full, or several side by side."""

from rich.text import Text

from fpconv.core.formats import Format
from fpconv.core.rounding import Rounding
from fpconv.render.bits import Aligned, under_ruler
from fpconv.render.explain import class_name, facts, outcome, signed_figure
from fpconv.render.steps import step_lines
from fpconv.report.columns import GAP, LABEL, folded, labelled, table
from fpconv.report.text import shortened
from fpconv.scalar.describe import Result
from fpconv.scalar.digits import hex_bits
from fpconv.scalar.inspection import Inspection, format_of


def report(result: Result, rounding: Rounding, width: int) -> list[Text]:
    first, last = result[0], result[-1]
    fmt = format_of(last)
    if len(result) == 1:
        where, bits, rows = f" in {fmt}", under_ruler(last.bits, fmt, width), []
    elif len(result) == 2 and last.from_:
        where, bits = f" from {first.format} to {fmt}", _aligned(result, width)
        rounded = ", the input rounded" * (first.rounded in ("up", "down") and not first.steps)
        source = f"{first.exact}  ({hex_bits(first.bits, format_of(first))} in {first.format}"
        rows = [("from", f"{source}{rounded})")]
    else:
        where = f" from {first.format}" if last.from_ else ""
        steps = _steps(result, rounding, width)
        return [*_title(first, where, width), *steps, *_side_by_side(result, width)]
    return [
        *_title(first, where, width),
        *(_steps(result, rounding, width) or [Text()]),
        *bits,
        Text(),
        *labelled(rows + facts(last, fmt, rounding), width),
    ]


def _title(found: Inspection, where: str, width: int) -> list[Text]:
    reading = f" ({found.reading})" if found.reading else ""
    name = shortened(found.input, width - len(where))
    return [Text(line, "bold") for line in folded(name + reading + where, width)]


def _steps(result: Result, rounding: Rounding, width: int) -> list[Text]:
    rules = Rounding() if result[-1].from_ else rounding  # the options are the conversion's
    lines = []
    for found in result:
        if found.steps:
            lines += [Text(), Text(f"Each step, rounded to {found.format}:", LABEL)]
            lines += step_lines(found.steps, rules, width)
    return [*lines, Text()] if lines else []


def _aligned(result: Result, width: int) -> list[Text]:
    aligned = Aligned(list(map(format_of, result)), width)
    rows = (aligned.row(found.bits, format_of(found)) for found in result)
    return [aligned.heading(), *(line for row in rows for line in row)]


def _side_by_side(result: Result, width: int) -> list[Text]:
    results = [(format_of(found), found) for found in result]
    errors = [
        (
            fmt.short_name,
            hex_bits(found.bits, fmt),
            class_name(found),
            outcome(found),
            *map(signed_figure, (found.error, found.relative_error, found.ulp_error)),
        )
        for fmt, found in results
    ]
    headings = ("", "hex", "class", "rounded", "error", "relative", "ULP")
    return [
        *_aligned(result, width),
        Text(),
        *_values(results, width),
        Text(),
        *table(headings, errors, width),
    ]


def _values(results: list[tuple[Format, Inspection]], width: int) -> list[Text]:
    """Exact values are never cut, so they wrap in their column."""
    # A shortest form that would squeeze that column takes a line of its own.
    name_width = max(len(fmt.short_name) for fmt, _ in results)
    lengths = [len(found.shortest) for _, found in results]
    short_width = max([len("shortest"), *(n for n in lengths if n <= width // 3)])
    indent = name_width + short_width + 2 * len(GAP)

    def left(name: str, short: str) -> str:
        return f"{name:{name_width}}{GAP}{short}".ljust(indent)

    lines = [Text(left("", "shortest") + "exact", LABEL)]
    for fmt, found in results:
        start = left(fmt.short_name, found.shortest)
        if len(found.shortest) > short_width:
            lines += labelled([(fmt.short_name, found.shortest)], width, name_width)
            start = ""
        for part in folded(found.exact, width - indent):
            lines.append(Text(start.ljust(indent) + part))
            start = ""
    return lines
