"""The two building blocks of the reports on files: labelled sections and tables of tensors."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from rich.text import Text

from fpconv.report.columns import GAP, LABEL, folded
from fpconv.report.text import printable, shortened, shortened_apart

INDENT = 11
UNWRAPPED = 500  # a width for lines that a browser will wrap
_NAME_WIDTH = 20  # at the least


def section(
    label: str, paragraphs: Sequence[str], width: int, *, alarm: bool = False
) -> list[Text]:
    lines = [line for text in paragraphs for line in folded(printable(text), width - INDENT)]
    style = "bold yellow" if alarm else "bold"
    return [
        Text.assemble((("" if index else label).ljust(INDENT), style), line)
        for index, line in enumerate(lines)
    ]


def labelled_in(lines: Iterable[Text]) -> dict[str, list[str]]:
    """The sections before the first blank line, by label, so that HTML can use the same words."""
    labelled: dict[str, list[str]] = {}
    label = ""
    for line in takewhile(len, lines):
        label = line.plain[:INDENT].strip() or label
        labelled.setdefault(label, []).append(line.plain[INDENT:])
    return labelled


def named_table(headings: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[Text]:
    """Names, shortened to fit, then figures. A heading may have two lines."""
    split = [heading.split("\n") for heading in headings]
    depth = max(map(len, split))
    head = list(zip(*([""] * (depth - len(parts)) + parts for parts in split), strict=True))
    cells = [list(map(printable, row)) for row in (*head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    room = max(
        min(widths[0], width - sum(w + len(GAP) for w in widths[1:])), min(widths[0], _NAME_WIDTH)
    )
    names = [shortened(row[0], room) for row in head]
    names += shortened_apart((row[0] for row in rows), room)
    return [
        Text(
            GAP.join([names[index].ljust(room), *map(str.rjust, row[1:], widths[1:])]),
            LABEL if index < depth else "",
        )
        for index, row in enumerate(cells)
    ]


def and_more(hidden: int, what: str = "") -> list[Text]:
    return [Text(f"and {hidden:,} more{what}; --verbose lists all", LABEL)] if hidden > 0 else []
