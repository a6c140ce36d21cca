"""Drawing inspections in a terminal: one in full, several side by side, or a table of values."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from fpconv.core.formats import Format
from fpconv.core.rounding import Rounding
from fpconv.report.columns import GAP, LABEL, folded, labelled, table
from fpconv.report.text import shortened
from fpconv.scalar.describe import Result
from fpconv.scalar.explain import (
    abridged,
    class_name,
    facts,
    outcome,
    signed_figure,
    what_rounding_did,
)
from fpconv.scalar.inspection import Inspection, RoundingStep

_STEP_DIGITS = 24
_INDENT = "    "

_TABLE_DIGITS = 20
_TABLE_BITS = 16
_UNLIMITED = 1000

COLOURS = {"sign": "bright_blue", "exponent": "green", "mantissa": "yellow"}


def draw_result(result: Result, rounding: Rounding, width: int) -> list[Text]:
    """Draw one value: in full for one format or one conversion, or else side by side."""
    first, last = result[0], result[-1]
    fmt = last.fmt
    if len(result) == 1:
        where, bits, rows = f" in {fmt}", under_ruler(last.bits, fmt, width), []
    elif len(result) == 2 and last.from_:
        where, bits = f" from {first.format} to {fmt}", _aligned_bits(result, width)
        rounded = ", the input rounded" * (first.rounded in ("up", "down") and not first.steps)
        source = f"{first.exact}  ({first.hex_bits} in {first.format}"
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
        *labelled(rows + facts(last, rounding), width),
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


def _aligned_bits(result: Result, width: int) -> list[Text]:
    aligned = BitColumns([found.fmt for found in result], width)
    rows = (aligned.row(found.bits, found.fmt) for found in result)
    return [aligned.heading(), *(line for row in rows for line in row)]


def _side_by_side(result: Result, width: int) -> list[Text]:
    errors = [
        (
            found.fmt.short_name,
            found.hex_bits,
            class_name(found),
            outcome(found),
            *map(signed_figure, (found.error, found.relative_error, found.ulp_error)),
        )
        for found in result
    ]
    headings = ("", "hex", "class", "rounded", "error", "relative", "ULP")
    return [
        *_aligned_bits(result, width),
        Text(),
        *_values(result, width),
        Text(),
        *table(headings, errors, width),
    ]


def _values(result: Result, width: int) -> list[Text]:
    """List each format's shortest and exact value. Exact values wrap, and are never cut."""
    # A shortest form that would squeeze that column takes a line of its own.
    name_width = max(len(found.fmt.short_name) for found in result)
    lengths = [len(found.shortest) for found in result]
    short_width = max([len("shortest"), *(n for n in lengths if n <= width // 3)])
    indent = name_width + short_width + 2 * len(GAP)

    def left(name: str, short: str) -> str:
        return f"{name:{name_width}}{GAP}{short}".ljust(indent)

    lines = [Text(left("", "shortest") + "exact", LABEL)]
    for found in result:
        start = left(found.fmt.short_name, found.shortest)
        if len(found.shortest) > short_width:
            lines += labelled([(found.fmt.short_name, found.shortest)], width, name_width)
            start = ""
        for part in folded(found.exact, width - indent):
            lines.append(Text(start.ljust(indent) + part))
            start = ""
    return lines


def step_lines(steps: Sequence[RoundingStep], rounding: Rounding, width: int) -> list[Text]:
    """List the steps of an expression, each with what rounding did to it."""
    lines = []
    for number, (unrounded, found) in enumerate(steps, start=1):
        fmt = found.fmt
        why = None if found.rounded == "exact" else what_rounding_did(found, rounding, verb=True)
        stored = abridged(found.exact, fmt, _STEP_DIGITS)
        worked = shortened(found.input, 2 * _STEP_DIGITS + 7)
        if unrounded != found.input:
            digits = abridged(unrounded, fmt, _STEP_DIGITS)
            worked += f" ≈ {digits[1:]}" if digits[0] == "≈" else f" = {digits}"
        worked += f", stored as {stored}" if why else ""
        for index, line in enumerate(folded(worked, width - len(_INDENT))):
            lines.append(Text(("" if index else f"{number}.").ljust(len(_INDENT)) + line))
        if why:
            lines += [Text(_INDENT + line, LABEL) for line in folded(why, width - len(_INDENT))]
    return lines


def value_table(results: Sequence[Result], width: int) -> list[Text]:
    """Tabulate many values of one format, one a line, each with its conversions."""
    fullest = max(results, key=len)  # a NaN may lack a conversion
    fmt, *targets = (found.fmt for found in fullest)
    values = [result[0] for result in results]
    columns = {"from": [found.reading or "" for found in values]} if values[0].reading else {}
    columns["hex"] = [found.hex_bits for found in values]
    if fmt.bits <= _TABLE_BITS:
        columns["bits"] = [" ".join(f.digits(found.bits) for f in fields(fmt)) for found in values]
    columns[f"{fmt.short_name} value"] = [abridged(f.exact, fmt, _TABLE_DIGITS) for f in values]
    columns["class"] = list(map(class_name, values))
    for target in targets:
        # As one column, so that a table which is split to fit keeps these three together.
        rows = [_conversion_cells(result, target) for result in results]
        heading, *cells = table((target.short_name, "value", "rounded"), rows, _UNLIMITED)
        columns[heading.plain.rstrip()] = [cell.plain.rstrip() for cell in cells]
    return table(list(columns), list(zip(*columns.values(), strict=True)), width)


def _conversion_cells(result: Result, target: Format) -> tuple[str, str, str]:
    if found := next((found for found in result[1:] if found.fmt == target), None):
        value = abridged(found.exact, target, _TABLE_DIGITS)
        return found.hex_bits, value, outcome(found)
    return "-", "has no NaN", "-"


class BitField(NamedTuple):
    name: str
    indices: range  # of its bits, from the highest down

    def digits(self, bits: int) -> str:
        return "".join(str(bits >> index & 1) for index in self.indices)


def fields(fmt: Format) -> list[BitField]:
    top = fmt.exponent_bits + fmt.mantissa_bits - 1
    every = (
        BitField("sign", range(fmt.bits - 1, top, -1)),
        BitField("exponent", range(top, fmt.mantissa_bits - 1, -1)),
        BitField("mantissa", range(fmt.mantissa_bits - 1, -1, -1)),
    )
    return [field for field in every if field.indices]


def binary(bits: int, fmt: Format) -> str:
    return "0b" + "_".join(field.digits(bits) for field in fields(fmt))


def under_ruler(bits: int, fmt: Format, width: int) -> list[Text]:
    """Draw bits under their numbers and above their fields' names, wrapping to fit."""
    bands: list[list[Text]] = []
    for name, indices in fields(fmt):
        for start in range(0, len(indices), width):
            piece = BitField(name, indices[start : start + width])
            span = max(len(piece.indices), len(name))
            if not bands or len(bands[-1][0]) + span > width:
                bands.append([Text() for _ in range(4)])
            rows = (_numbers(piece.indices), _ticks(piece.indices), piece.digits(bits), name)
            styles = (LABEL, LABEL, f"bold {COLOURS[name]}", COLOURS[name])
            for line, row, style in zip(bands[-1], rows, styles, strict=True):
                line.append(row.ljust(span) + GAP, style)
    return [line for band in bands for line in band]


def _ticks(indices: range) -> str:
    if len(indices) == 1:
        return "╷"
    return "┌" + "".join("─" if index % 4 else "┬" for index in indices[1:-1]) + "┐"


def _numbers(indices: range) -> str:
    """Number both ends of a field, then every eighth bit that has room."""
    first, last = str(indices[0]), str(indices[-1])
    if len(first) + len(last) >= len(indices):
        return first
    row = first + last.rjust(len(indices) - len(first))
    for column, index in enumerate(indices):
        end = column + len(str(index))
        if column and index % 8 == 0 and row[column - 1 : end + 1] == " " * (end - column + 2):
            row = row[:column] + str(index) + row[end:]
    return row


class BitColumns:
    """Where each bit of several formats goes, so that their binary points line up."""

    def __init__(self, formats: Sequence[Format], width: int) -> None:
        self.width = width
        self.name_width = max(len(fmt.short_name) for fmt in formats)
        self._sign = self.name_width + len(GAP)
        exponents = max(len("exponent"), *(fmt.exponent_bits for fmt in formats))
        self.mantissa_column = self._sign + 2 + exponents + 1

    def place(self, fmt: Format, index: int) -> tuple[int, int]:
        """Find the line and column of a bit. A long mantissa wraps under its own start."""
        past_point = fmt.mantissa_bits - 1 - index
        if past_point >= 0:
            line, column = divmod(past_point, max(self.width - self.mantissa_column, 8))
            return line, self.mantissa_column + column
        is_sign = fmt.signed and index == fmt.bits - 1
        return 0, self._sign if is_sign else self.mantissa_column - 1 + past_point

    def heading(self) -> Text:
        return Text.assemble(
            ("sign".rjust(self._sign + 1), COLOURS["sign"]),
            ("exponent ".rjust(self.mantissa_column - self._sign - 1), COLOURS["exponent"]),
            ("mantissa", COLOURS["mantissa"]),
        )

    def row(self, bits: int, fmt: Format) -> list[Text]:
        lines = [Text(fmt.short_name)]
        for name, indices in fields(fmt):
            for index in indices:
                line, column = self.place(fmt, index)
                if line == len(lines):
                    lines.append(Text())
                lines[line].pad_right(column - len(lines[line]))
                lines[line].append(str(bits >> index & 1), COLOURS[name])
        return lines
