"""The view of a `Document` in a terminal.

It writes its few colours itself: importing rich would take longer than a small cast does.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil, log1p
from textwrap import wrap
from typing import NamedTuple

from fpconv.report.document import (
    Banner,
    Block,
    Document,
    Fact,
    Headline,
    Histogram,
    Section,
    Steps,
    Table,
)
from fpconv.report.text import printable, shortened_apart

_INDENT = 11  # of the text beside a label
_GAP = "  "
_NARROWEST = 40
_NAME_WIDTH = 20  # at the least
_CHART_HEIGHT = 4
_BARS = " ▁▂▃▄▅▆▇█"

# Select Graphic Rendition codes, from ECMA-48.
_BOLD, _DIM, _RED, _GREEN, _YELLOW, _CYAN = "1", "2", "31", "32", "33", "36"
_ZONE_MARKS = {
    "underflow": ("0", _RED),
    "subnormal": ("-", _YELLOW),
    "normal": ("=", _GREEN),
    "overflow": ("!", _RED),
}


def terminal_text(
    document: Document, width: int = 80, *, verbose: bool = False, colour: bool = False
) -> str:
    """Lay the document out in `width` columns. Its warnings are left for standard error."""
    view = _View(max(width, _NARROWEST), verbose, colour)
    paragraphs = filter(None, view.paragraphs(document.blocks))
    return "\n\n".join("\n".join(line.rstrip() for line in lines) for lines in paragraphs)


class _View(NamedTuple):
    width: int
    verbose: bool
    colour: bool

    def paragraphs(self, blocks: Iterable[Block], title: str = "") -> Iterator[list[str]]:
        """Yield the runs of lines that blank lines part. Labelled lines in a row are one run."""
        run = [self._paint(printable(title), _BOLD)] if title else []
        after_verdict = False
        for block in blocks:
            match block:
                case Headline():
                    style = f"{_BOLD};{_GREEN}" if block.good else _BOLD
                    run.append(self._paint(printable(block.text), style))
                case Fact() | Banner():
                    run += self._fact(block)
                    after_verdict = isinstance(block, Banner) and bool(block.lines)
                case Steps() if after_verdict:
                    run += self._steps(block)
                case Steps() | Table() | Histogram() | Section():
                    if apart := list(filter(None, self._apart(block))):
                        yield from (run, *apart)
                        run, after_verdict = [], False
        yield run

    def _apart(self, block: Steps | Table | Histogram | Section) -> Iterable[list[str]]:
        match block:
            case Steps():
                return [list(self._steps(block))]
            case Table():
                return self._table(block)
            case Histogram():
                return [list(self._histogram(block))]
            case Section():
                return self.paragraphs(block.blocks, block.title if block.named else "")

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.colour and text else text

    def _label(self, label: str, style: str = _BOLD) -> str:
        return self._paint(label, style) + " " * max(_INDENT - len(label), 1)

    def _wrap(self, text: str) -> list[str]:
        return wrap(printable(text), self.width - _INDENT, break_on_hyphens=False)

    def _beside(self, label: str, lines: Iterable[str], style: str = _BOLD) -> Iterator[str]:
        for number, line in enumerate(lines):
            yield self._label("" if number else printable(label), style) + line

    def _fact(self, fact: Fact | Banner) -> Iterator[str]:
        shown = list(fact.lines if self.verbose else fact.lines[: fact.most])
        shown += _and_more(len(fact.lines) - len(shown))
        if self.verbose and isinstance(fact, Fact):
            shown = list(fact.in_full) or shown
        alarm = fact.alarm if isinstance(fact, Fact) else fact.tone != "passed"
        lines = (line for text in shown for line in self._wrap(text))
        return self._beside(fact.label, lines, f"{_BOLD};{_YELLOW}" if alarm else _BOLD)

    def _steps(self, block: Steps) -> Iterator[str]:
        lines = []
        for text, command in block.steps:
            lines += self._wrap(text)
            if command:  # never wrapped, so that it pastes whole
                lines.append(_GAP * bool(text) + self._paint(printable(command), _BOLD))
        return self._beside(block.label, lines)

    def _table(self, table: Table) -> Iterator[list[str]]:
        """Shorten the names to fit. Columns that still do not fit go to a further table."""
        rows = table.ordered_rows(notable=not self.verbose)
        shown = rows if self.verbose else rows[: table.most]
        if not shown:
            return
        titles = [list(map(printable, column.title.split("\n"))) for column in table.main_columns]
        depth = max(map(len, titles))
        names, *others = (
            [""] * (depth - len(title)) + title + [printable(column.spell(row)) for row in shown]
            for title, column in zip(titles, table.main_columns, strict=True)
        )
        if _width_of([names, *others]) > self.width:  # names need the room more than zeros do
            others[1:] = [cells for cells in others[1:] if set(cells[depth:]) - {"0", "-"}]
        room = self.width - min(_width_of([names]), _NAME_WIDTH)
        parts = [others] if self.verbose else _split_to_fit(others, room)
        for part in parts:
            room = max(self.width - _width_of([[""], *part]), _NAME_WIDTH)
            first = names if self.verbose else names[:depth] + shortened_apart(names[depth:], room)
            columns = [_padded(first, "<"), *(_padded(cells, ">") for cells in part)]
            lines = list(map(_GAP.join, zip(*columns, strict=True)))
            lines[:depth] = [self._paint(line.rstrip(), _DIM) for line in lines[:depth]]
            more = _and_more(len(rows) - len(shown)) if part is parts[-1] else []
            yield lines + [self._paint(line, _DIM) for line in more]

    def _histogram(self, histogram: Histogram) -> Iterator[str]:
        if not histogram.exponents:
            return
        counts = histogram.bins(min(self.width, 120) - _INDENT - 4)
        tallest = log1p(max(counts.values()))
        eighths = [ceil(8 * _CHART_HEIGHT * log1p(count) / tallest) for count in counts.values()]
        labels = iter([self._label("Exponents"), self._label("log scale", _DIM)])
        for row in reversed(range(_CHART_HEIGHT)):
            bars = "".join(_BARS[min(max(height - 8 * row, 0), 8)] for height in eighths)
            yield next(labels, self._label("")) + self._paint(bars.rstrip(), _CYAN)
        axis = ""
        for column, exponent in enumerate(counts):
            if exponent % 8 == 0:
                axis = f"{axis:<{column}}2^{exponent}"
        yield self._label("") + self._paint(axis, _DIM)
        marks = {zone: self._paint(*mark) for zone, mark in _ZONE_MARKS.items()}
        for fmt in histogram.formats:
            strip = "".join(marks[histogram.zone(exponent, fmt)] for exponent in counts)
            yield fmt.short_name.ljust(_INDENT) + strip
        keys = (f"{mark} {self._paint(zone, _DIM)}" for zone, mark in marks.items())
        yield self._label("") + _GAP.join(keys)


def _and_more(hidden: int) -> list[str]:
    return [f"and {hidden:,} more; --verbose lists all"] if hidden else []


def _width_of(columns: Sequence[Sequence[str]]) -> int:
    return sum(max(map(len, cells)) + len(_GAP) for cells in columns) - len(_GAP)


def _padded(cells: Sequence[str], side: str) -> list[str]:
    width = _width_of([cells])
    return [f"{cell:{side}{width}}" for cell in cells]


def _split_to_fit(columns: list[list[str]], width: int) -> list[list[list[str]]]:
    parts: list[list[list[str]]] = [[]]
    for cells in columns:
        if parts[-1] and _width_of([[""], *parts[-1], cells]) > width:
            parts.append([])
        parts[-1].append(cells)
    return parts
