"""The converter's two panels: every format's bits, and the selected format's details."""

from decimal import Decimal
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.geometry import Region
from textual.message import Message
from textual.widgets import Static

from fpconv.core.formats import Format
from fpconv.core.rounding import Rounding
from fpconv.report.columns import GAP, LABEL, folded, labelled
from fpconv.report.text import printable
from fpconv.scalar.describe import MAX_LISTED_BITS
from fpconv.scalar.digits import decimal_context
from fpconv.scalar.explain import abridged, facts, outcome
from fpconv.scalar.inspection import Inspection
from fpconv.scalar.view import BitColumns, step_lines
from fpconv.tui.state import Converter

_OUTCOMES = {"up": "↑", "down": "↓", "exact": "=", "-": ""}
_SHOWN_ABOVE = ("hex", "hex float", "previous", "next")  # in the bits panel, or on the number line

_MARGIN = 3
_INPUT = "bold magenta"


class _Panel(VerticalScroll, inherit_bindings=False):
    """Lines of text, drawn afresh for the width that there is."""

    def __init__(self, converter: Converter) -> None:
        super().__init__()
        self.converter = converter
        self.body = Static()

    def compose(self) -> ComposeResult:
        yield self.body

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        width = max(self.scrollable_content_region.width, 40)
        self.body.update(Text("\n").join(self.lines(width)))

    def lines(self, width: int) -> list[Text]:
        raise NotImplementedError


class BitsPanel(_Panel):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "move(1)", "Bit", key_display="←→"),
        Binding("right,l", "move(-1)", show=False),
        Binding("home", "move(128)", show=False),
        Binding("end", "move(-128)", show=False),
        Binding("space,enter", "flip", "Flip", key_display="space"),
    ]

    class Changed(Message):
        """The cursor moved, or a bit was flipped."""

    def __init__(self, converter: Converter) -> None:
        super().__init__(converter)
        self.cells: dict[tuple[Format, int], tuple[int, int]] = {}  # column and line of each bit
        self._line_formats: list[Format | None] = []  # of each line

    def redraw(self) -> None:
        super().redraw()
        self.set_class(self.converter.problem is not None, "stale")
        _, line = self.cells[self.converter.selected, self.converter.bit]
        around = Region(0, line - 1, 1, 3)
        self.call_after_refresh(self.scroll_to_region, around, animate=False)

    def lines(self, width: int) -> list[Text]:
        state = self.converter
        aligned = BitColumns(state.formats, width)
        lines = [aligned.heading()]
        focused = self.screen.focused is self
        if focused:
            lines[0].append(f"bit {state.bit}".rjust(width - len(lines[0])), LABEL)
        self.cells, self._line_formats = {}, [None]
        for fmt in state.formats:
            for bit in range(fmt.bits):
                line, column = aligned.place(fmt, bit)
                self.cells[fmt, bit] = column, len(lines) + line
            row = self._row(fmt, aligned)
            lines += row
            self._line_formats += [fmt] * len(row)
        if focused:
            column, line = self.cells[state.selected, state.bit]
            lines[line].stylize("reverse bold", column, column + 1)
        return lines

    def _row(self, fmt: Format, aligned: BitColumns) -> list[Text]:
        found = self.converter.results.get(fmt)
        if isinstance(found, Inspection):
            row = aligned.row(found.bits, fmt)
            _append_summary(row, found, aligned)
        else:
            row = aligned.row(0, fmt)
            for line in row:
                name, bits = line.plain[: aligned.name_width], line.plain[aligned.name_width :]
                line.plain = name + bits.replace("0", "·")
        if fmt == self.converter.selected:
            row[0].stylize("reverse bold", 0, len(fmt.short_name))
        return row

    def on_click(self, event: events.Click) -> None:
        spot = event.screen_offset - self.body.region.offset
        under = [cell for cell, place in self.cells.items() if place == spot]
        if under:
            self.converter.select(*under[0])
            self.converter.flip()
        elif 0 <= spot.y < len(self._line_formats) and (fmt := self._line_formats[spot.y]):
            self.converter.select(fmt)
        self.post_message(self.Changed())

    def action_move(self, step: int) -> None:
        self.converter.select(self.converter.selected, self.converter.bit + step)
        self.post_message(self.Changed())

    def action_flip(self) -> None:
        self.converter.flip()
        self.post_message(self.Changed())


def _append_summary(row: list[Text], found: Inspection, aligned: BitColumns) -> None:
    """Put the hex and the value beside the bits, or below them where there is no room."""
    word = outcome(found)
    summary = Text.assemble(
        (found.hex_bits.ljust(10) + GAP, LABEL),
        abridged(found.exact, found.fmt, max(found.fmt.bits // 2, 18)),
        (f" {_OUTCOMES.get(word, word)}", LABEL if word in _OUTCOMES else "red"),
    )
    beside = aligned.mantissa_column + 25  # clear of a float32 mantissa
    if len(row[-1]) + len(GAP) > beside or beside + len(summary) > aligned.width:
        row.append(Text())
    start = max(min(beside, aligned.width - len(summary)), 0)
    row[-1].pad_right(start - len(row[-1]))
    row[-1].append(summary)


class DetailsPanel(_Panel, can_focus=False):
    def lines(self, width: int) -> list[Text]:
        state = self.converter
        fmt, found = state.selected, state.current
        self.border_title = fmt.name + " (^l lists its values)" * (fmt.bits <= MAX_LISTED_BITS)
        if state.problem or not found:
            message = printable(state.problem or str(state.results[fmt]))
            return [Text(), *(Text(line, "yellow") for line in folded(message, width))]
        rows = [row for row in facts(found, state.rounding) if row[0] not in _SHOWN_ABOVE]
        rows.sort(key=lambda row: row[0] == "exact" and len(row[1]) > width)  # it can fill pages
        if found.steps:  # the input may then lie far from the line's three values
            rules = Rounding() if state.source else state.rounding
            lines = [*step_lines(found.steps, rules, width), *labelled(rows, width)]
        else:
            lines = [*number_line(found, width), *labelled(rows, width)]
        if len(lines) > self.size.height:
            self.border_title = f"{fmt} (page down for more)"
        return lines


def number_line(found: Inspection, width: int) -> list[Text]:
    """Draw the input, to scale, among the stored value and its two neighbours."""
    if found.class_ == "nan":
        return [Text(), Text("NaN has no place on the number line".center(width), LABEL), Text()]
    below, above = _gap(found.previous, found.exact), _gap(found.next, found.exact)
    longest = max(filter(None, (below, above)), default=Decimal(1))
    middle = width // 2
    reach = middle - _MARGIN

    def column(offset: Decimal) -> int:
        """Place a point on the axis, or in a margin if it lies beyond the ends."""
        share = decimal_context().divide(offset, longest)
        if share.copy_abs() > 1:
            return 0 if share < 0 else width - 1
        return middle + round(float(share) * reach)

    places = {
        "previous": column((below or longest).copy_negate()),
        "stored": middle,
        "next": column(above or longest),
    }

    axis = ["─"] * width
    values = Text()
    labels = _labels(found, room=width // 3 - 1)
    for name, label in labels.items():
        place = places[name]
        axis[place] = "●" if place == middle else "┼"
        end = middle - len(labels["stored"]) // 2 - 1 if name == "previous" else width
        start = min(max(place - len(label) // 2, len(values) + bool(values)), end - len(label))
        values.pad_right(start - len(values))
        values.append(label, "bold" if place == middle else LABEL)

    offset = Decimal(found.error or 0).copy_negate()
    if offset.is_infinite() and found.class_ == "infinity":
        # Anything that overflowed lies between the largest value and infinity.
        offset = decimal_context().divide(longest.copy_sign(offset), 2)
    return [_marker(column(offset), width), Text("".join(axis)), values]


def _labels(found: Inspection, room: int) -> dict[str, str]:
    """Label the points by value, or by name if too few digits fit to tell them apart."""
    values = {"previous": found.previous, "stored": found.exact, "next": found.next}
    labels = {name: abridged(value, found.fmt, room) for name, value in values.items() if value}
    distinct = len({label.lstrip("≈") for label in labels.values()}) == len(labels)
    return labels if distinct else {name: name for name in labels}


def _gap(neighbour: str | None, stored: str) -> Decimal | None:
    if neighbour is None:
        return None
    gap = decimal_context().subtract(Decimal(neighbour), Decimal(stored)).copy_abs()
    return gap if gap.is_finite() else None


def _marker(column: int, width: int) -> Text:
    if column in (0, width - 1):
        return Text("◀ input" if column == 0 else "input ▶".rjust(width), _INPUT)
    if column > width // 2:
        return Text("input ▼".rjust(column + 1), _INPUT)
    return Text(" " * column + "▼ input", _INPUT)
