"""The converter's two panels: every format's bits, and the selected format's details."""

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
from fpconv.render.bits import Aligned
from fpconv.render.explain import abridged, facts, outcome
from fpconv.render.number_line import number_line
from fpconv.render.steps import step_lines
from fpconv.report.columns import GAP, LABEL, folded, labelled
from fpconv.report.text import printable
from fpconv.scalar.describe import MAX_LISTED_BITS
from fpconv.scalar.digits import hex_bits
from fpconv.scalar.inspection import Inspection
from fpconv.tui.state import Converter

_OUTCOMES = {"up": "↑", "down": "↓", "exact": "=", "-": ""}
_SHOWN_ABOVE = ("hex", "hex float", "previous", "next")  # in the bits panel, or on the number line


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
        aligned = Aligned(state.formats, width)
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

    def _row(self, fmt: Format, aligned: Aligned) -> list[Text]:
        found = self.converter.results.get(fmt)
        if isinstance(found, Inspection):
            row = aligned.row(found.bits, fmt)
            _append_summary(row, found, fmt, aligned)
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


def _append_summary(row: list[Text], found: Inspection, fmt: Format, aligned: Aligned) -> None:
    """The hex and the value go beside the bits, or below them where there is no room."""
    word = outcome(found)
    summary = Text.assemble(
        (hex_bits(found.bits, fmt).ljust(10) + GAP, LABEL),
        abridged(found.exact, fmt, max(fmt.bits // 2, 18)),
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
        rows = [row for row in facts(found, fmt, state.rounding) if row[0] not in _SHOWN_ABOVE]
        rows.sort(key=lambda row: row[0] == "exact" and len(row[1]) > width)  # it can fill pages
        if found.steps:  # the input may then lie far from the line's three values
            rules = Rounding() if state.source else state.rounding
            lines = [*step_lines(found.steps, rules, width), *labelled(rows, width)]
        else:
            lines = [*number_line(found, fmt, width), *labelled(rows, width)]
        if len(lines) > self.size.height:
            self.border_title = f"{fmt} (page down for more)"
        return lines
