"""Tables: a small plain one, and a long one that table.js filters, sorts and shows by the page."""

import json
from collections.abc import Iterable, Sequence
from math import isfinite
from typing import Literal, NamedTuple

from fpconv.render.html.frame import text
from fpconv.report.text import printable

Cell = str | float | None


class Column(NamedTuple):
    """A choice gets a drop-down filter. An alarm is a count that is red unless it is zero."""

    title: str
    kind: Literal["name", "text", "choice", "count", "alarm", "figure"]


def plain(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{text(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll plain">{table}</div>'


def sortable(noun: str, columns: Sequence[Column], rows: Iterable[Sequence[Cell]]) -> str:
    """`noun` is what one row is. The cells go as JSON, which the script shows only as text."""
    cells = [list(map(_compact, row)) for row in rows]
    if not cells:
        return ""
    data = json.dumps({"noun": noun, "columns": columns, "rows": cells}, separators=(",", ":"))
    inert = data.replace("<", "\\u003c")
    return f"""<div class="sortable" data-noun="{text(noun)}">
<p class="controls">
<input type="search" placeholder="Filter by name" aria-label="Filter by {text(noun)} name">
<span class="pages"><button class="previous">Previous</button>
<button class="next">Next</button> <span class="count" role="status"></span></span>
</p>
<div class="scroll" tabindex="0"><table><thead><tr></tr></thead><tbody></tbody></table></div>
<noscript>This table needs JavaScript.</noscript>
<script type="application/json">{inert}</script>
</div>"""


def scientific(value: float | None) -> str:
    """A measurement, as table.js spells it."""
    return "-" if value is None else f"{value:.2e}" if value else "0"


def _compact(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return printable(cell)
    if isinstance(cell, float):
        if not isfinite(cell):
            return str(cell)  # JSON has no such number
        return float(f"{cell:.7g}") if abs(cell) < 1e308 else cell
    return cell
