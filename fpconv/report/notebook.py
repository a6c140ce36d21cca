"""The view of a `Document` in a notebook: no script, no style sheet, and small for any model."""

from collections.abc import Iterator, Sequence

from fpconv.report.document import Banner, Document, Fact, Headline, Section, Steps, Table, walk
from fpconv.report.html import escaped, plain_table

_MOST_ROWS = 10
_MOST_LINES = 6
_LEFT = 'style="text-align:left;vertical-align:top;white-space:normal"'


def notebook_html(document: Document) -> str:
    """Draw the document for `_repr_html_`: all its labelled lines, and then its tables."""
    opening, verdicts, facts, tables = "", [], [], ""
    for block, within in walk(document.blocks):
        match block:
            case Headline():
                opening += f"<p><strong>{escaped(block.text)}</strong></p>"
            case Banner():
                verdicts.append(_labelled(f"{within} {block.label}".strip(), block.lines))
            case Section(named=True):
                facts.append(_labelled("", [block.title]))
            case Fact():
                facts.append(_labelled(block.label, block.lines))
            case Steps():
                lines = [" ".join(filter(None, step)) for step in block.steps]
                facts.append(_labelled(block.label, lines))
            case Table():
                tables += "".join(_table(block))
    rows = "".join([*verdicts, _labelled("Warnings", document.warnings), *facts])
    body = f"{opening}<table>{rows}</table>{tables}"
    return f'<div style="overflow-x:auto;white-space:nowrap">{body}</div>'


def _labelled(label: str, lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES:,} more"] * (len(lines) > _MOST_LINES)
    cell = "<br>".join(map(escaped, [*lines[:_MOST_LINES], *more]))
    return f"<tr><th {_LEFT}>{escaped(label)}</th><td {_LEFT}>{cell}</td></tr>" if cell else ""


def _table(table: Table) -> Iterator[str]:
    yield plain_table(table.main_columns, table.ordered_rows()[:_MOST_ROWS])
    if len(table.rows) > _MOST_ROWS:
        which, noun = "worst" if table.order else "first", escaped(table.noun or "row")
        yield f"<p>The {which} {_MOST_ROWS} of {len(table.rows):,} {noun}s.</p>"
