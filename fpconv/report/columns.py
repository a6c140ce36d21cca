"""Styled lines that fit a width. They are built as `Text`, so nothing in them is read as markup."""

from collections.abc import Iterable, Sequence
from textwrap import wrap

from rich.console import Console
from rich.text import Text

GAP = "  "
LABEL = "dim"


class Page:
    """Standard output, coloured only on a terminal and where NO_COLOR allows."""

    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self.width = max(self._console.width, 40)

    def show(self, lines: Iterable[Text]) -> None:
        self._console.print(Text("\n").join(map(_trimmed, lines)), soft_wrap=True)


def folded(text: str, width: int) -> list[str]:
    """Break at spaces, and inside a number only if it is longer than a line."""
    return wrap(text, max(width, 10), break_on_hyphens=False) or [""]


def labelled(rows: Sequence[tuple[str, str]], width: int, label_width: int = 0) -> list[Text]:
    """A label, then text that wraps beside it."""
    indent = max([label_width, *(len(label) for label, _ in rows)]) + len(GAP)
    return [
        Text.assemble(((label if first == 0 else "").ljust(indent), LABEL), part)
        for label, text in rows
        for first, part in enumerate(folded(text, width - indent))
    ]


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[Text]:
    """Columns that do not fit go to a further table below, which repeats the first column."""
    widths = [max(map(len, column)) + len(GAP) for column in zip(headings, *rows, strict=True)]
    parts: list[list[int]] = []
    for column in range(1, len(headings)):
        if not parts or sum(widths[c] for c in (*parts[-1], column)) - len(GAP) > width:
            parts.append([0])
        parts[-1].append(column)
    lines = []
    for part in parts:
        lines.append(Text())
        for row in (headings, *rows):
            cells = "".join(row[column].ljust(widths[column]) for column in part)
            lines.append(Text(cells, LABEL if row is headings else ""))
    return lines[1:]


def _trimmed(line: Text) -> Text:
    line.rstrip()
    return line
