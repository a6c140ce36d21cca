"""A report as data. A feature builds one `Document`, and each view shows what it has room for.

    block       terminal                    page                    notebook
    Headline    a bold line                 the opening line        the opening line
    Fact        labelled lines              the same                the same
    Banner      labelled lines              a box at the top        labelled lines, first
    Steps       labelled lines              a section near the top  labelled lines
    Table       its notable rows            every row and column    its first ten rows
    Histogram   block characters            a chart
    LayerChart                              a chart
    Curve                                   a chart
    Detail                                  its blocks

Every string is plain text. The views escape it, so a name from a file needs no care here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from fpconv.core.formats import Format
from fpconv.report.text import figure

Tone = Literal["failed", "warning", "passed"]
Cell = str | float | None
ZONES = ("underflow", "subnormal", "normal", "overflow")


class Headline(NamedTuple):
    """The one line that a report opens with."""

    text: str
    good: bool = False


class Fact(NamedTuple):
    """Lines beside a label of up to ten letters. With no lines, it is left out."""

    label: str
    lines: Sequence[str]
    alarm: bool = False
    most: int | None = None  # lines in a terminal, without --verbose
    in_full: Sequence[str] = ()  # what --verbose shows, if `lines` are abridged


class Banner(NamedTuple):
    """A verdict that the reader must not miss. With no lines, it is left out."""

    label: str
    lines: Sequence[str]
    tone: Tone
    most: int | None = None  # lines in a terminal, without --verbose


class Steps(NamedTuple):
    """What to do next: pairs of a sentence and a command. Either may be missing."""

    label: str
    steps: Sequence[tuple[str, str | None]]


class Column(NamedTuple):
    """One column of a `Table`, which `cell` reads from each row."""

    title: str  # a terminal breaks it at a newline
    # On a page, a choice gets a drop-down filter, and an alarm is a count in red.
    kind: Literal["name", "text", "choice", "count", "alarm", "figure"]
    cell: Callable[[Any], Cell]
    detail: bool = False  # only a page shows it

    def spell(self, row: Any) -> str:
        cell = self.cell(row)
        if isinstance(cell, str):
            return cell
        return figure(cell) if cell is None or self.kind == "figure" else f"{cell:,}"


class Table(NamedTuple):
    """Rows of any type, and columns that read them. The first column names the row."""

    columns: Sequence[Column]
    rows: Sequence[Any]
    noun: str | None = None  # what a row is. With one, a page can sort and filter the table.
    order: Callable[[Any], Any] | None = None  # a sort key that puts the worst row first
    notable: Callable[[Any], bool] | None = None  # the rows to show where not all are
    most: int | None = None  # rows in a terminal, without --verbose

    @staticmethod
    def of_text(headings: Sequence[str], rows: Sequence[Sequence[str]], **how: Any) -> "Table":
        """Make a table of cells that are spelled already."""
        columns = [Column(title, "text", itemgetter(at)) for at, title in enumerate(headings)]
        return Table(columns, rows, **how)

    def ordered_rows(self, *, notable: bool = False) -> list[Any]:
        rows = filter(self.notable, self.rows) if notable and self.notable else self.rows
        return sorted(rows, key=self.order) if self.order else list(rows)

    @property
    def main_columns(self) -> list[Column]:
        return [column for column in self.columns if not column.detail]


class Histogram(NamedTuple):
    """How many values lie in each [2^e, 2^(e+1)), above each format's ranges."""

    exponents: Mapping[int, int]
    formats: Sequence[Format]

    def bins(self, most: int) -> dict[int, int]:
        """Count over a run of at most `most` exponents. Values outside it join the nearer end."""
        exponents = self.exponents
        low, high = min(exponents), max(exponents)
        while high - low >= most:
            below = sum(count for exponent, count in exponents.items() if exponent <= low)
            above = sum(count for exponent, count in exponents.items() if exponent >= high)
            low, high = (low + 1, high) if below <= above else (low, high - 1)
        # Any room that is left shows where the formats end, the nearest end first.
        edges = [fmt.max_exponent + 3 for fmt in self.formats]
        edges += [fmt.min_exponent - fmt.mantissa_bits - 4 for fmt in self.formats]
        for edge in sorted(edges, key=lambda edge: abs(2 * edge - low - high)):
            if max(high, edge) - min(low, edge) < most:
                low, high = min(low, edge), max(high, edge)
        counts = dict.fromkeys(range(low, high + 1), 0)
        for exponent, count in exponents.items():
            counts[min(max(exponent, low), high)] += count
        return counts

    @staticmethod
    def zone(exponent: int, fmt: Format) -> str:
        """Say which of `ZONES` the values of a bin fall in, but for those at its very edges."""
        if exponent > fmt.max_exponent:
            return "overflow"
        if exponent >= fmt.min_exponent:
            return "normal"
        return "subnormal" if exponent >= fmt.min_exponent - fmt.mantissa_bits - 1 else "underflow"


class LayerChart(NamedTuple):
    """Each series' value for each layer, on a logarithmic axis, with the worst one labelled.

    Infinity and NaN go in a band at the top, as overflow. Zero and None are not drawn.
    """

    title: str
    layers: Sequence[str]
    series: Mapping[str, Sequence[float | None]]
    limit: tuple[str, float] | None = None  # a line across, and its name
    # By series and layer, how many values overflow and the largest, to rank those that do.
    overflows: Mapping[tuple[str, str], tuple[int, float]] = {}


class Curve(NamedTuple):
    """A value against a size in bytes, on a logarithmic axis, with single points beside it."""

    title: str
    name: str
    points: Sequence[tuple[int, float]]
    marks: Mapping[str, tuple[int, float]]


class Section(NamedTuple):
    """Blocks that belong together. A page heads them with `title` and `note`."""

    title: str
    blocks: Sequence["Block"]
    note: str = ""  # explains them to a stranger
    named: bool = False  # it is one of several, so every view needs the title


class Detail(NamedTuple):
    """Blocks that only a page has room for. No other view pays for building them."""

    build: Callable[[], Iterable["Block"]]


Block = Headline | Fact | Banner | Steps | Table | Histogram | LayerChart | Curve | Section | Detail


class Document(NamedTuple):
    """The report of `fpconv COMMAND` on `subject`."""

    command: str
    subject: str
    blocks: Sequence[Block]
    warnings: Sequence[str] = ()


def walk(blocks: Iterable[Block], within: str = "") -> Iterator[tuple[Block, str]]:
    """Yield every block at any depth, with the title of the named section that it is in."""
    for block in blocks:
        yield block, within
        if isinstance(block, Section):
            yield from walk(block.blocks, block.title if block.named else within)
