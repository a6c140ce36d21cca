"""The pieces of HTML that the page and the notebook share. Each escapes the text that it takes."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from fpconv.report.document import Column
from fpconv.report.text import printable


def escaped(text: str) -> str:
    return escape(printable(text))


def note(sentence: str) -> str:
    return f'<p class="note">{escaped(sentence)}</p>' if sentence else ""


def heading_of(column: Column) -> str:
    return column.title.replace("\n", " ")


def plain_table(columns: Sequence[Column], rows: Iterable[Any]) -> str:
    def cell(tag: str, column: Column, text: str) -> str:
        style = ' class="text"' * (column.kind == "name")
        return f"<{tag}{style}>{escaped(text)}</{tag}>"

    head = "".join(cell("th", column, heading_of(column)) for column in columns)
    cells = ("".join(cell("td", column, column.spell(row)) for column in columns) for row in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if body else ""
