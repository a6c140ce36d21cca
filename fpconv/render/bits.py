"""Bit patterns, drawn: one under a ruler, or several with their fields aligned."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from fpconv.core.formats import Format
from fpconv.report.columns import GAP, LABEL

COLOURS = {"sign": "bright_blue", "exponent": "green", "mantissa": "yellow"}


class Field(NamedTuple):
    name: str
    indices: range  # of its bits, from the highest down

    def digits(self, bits: int) -> str:
        return "".join(str(bits >> index & 1) for index in self.indices)


def fields(fmt: Format) -> list[Field]:
    top = fmt.exponent_bits + fmt.mantissa_bits - 1
    every = (
        Field("sign", range(fmt.bits - 1, top, -1)),
        Field("exponent", range(top, fmt.mantissa_bits - 1, -1)),
        Field("mantissa", range(fmt.mantissa_bits - 1, -1, -1)),
    )
    return [field for field in every if field.indices]


def binary(bits: int, fmt: Format) -> str:
    return "0b" + "_".join(field.digits(bits) for field in fields(fmt))


def under_ruler(bits: int, fmt: Format, width: int) -> list[Text]:
    """Bit numbers, ticks, bits and field names. What does not fit continues below."""
    bands: list[list[Text]] = []
    for name, indices in fields(fmt):
        for start in range(0, len(indices), width):
            piece = Field(name, indices[start : start + width])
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


class Aligned:
    """Where each bit of several formats goes, so that their binary points line up."""

    def __init__(self, formats: Sequence[Format], width: int) -> None:
        self.width = width
        self.name_width = max(len(fmt.short_name) for fmt in formats)
        self._sign = self.name_width + len(GAP)
        exponents = max(len("exponent"), *(fmt.exponent_bits for fmt in formats))
        self.mantissa_column = self._sign + 2 + exponents + 1

    def place(self, fmt: Format, index: int) -> tuple[int, int]:
        """The line and column of a bit. A long mantissa wraps under its own start."""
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
