"""The view of a `Document` as one page, which loads nothing from elsewhere."""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from itertools import groupby, takewhile
from math import isfinite
from string import Template
from typing import get_args

from fpconv.core.errors import counted
from fpconv.report.charts import draw_curve, draw_histogram, draw_layers
from fpconv.report.document import (
    Banner,
    Block,
    Cell,
    Curve,
    Detail,
    Document,
    Fact,
    Headline,
    Histogram,
    LayerChart,
    Section,
    Steps,
    Table,
    Tone,
    walk,
)
from fpconv.report.html import escaped, heading_of, note, plain_table
from fpconv.report.text import printable

_MOST_BANNER_LINES = 20


def page_html(document: Document) -> str:
    """Draw the document. Wherever its verdicts and its next steps stand, they come first."""
    blocks = list(_with_details(document.blocks))
    opening = list(takewhile(lambda block: isinstance(block, Headline | Fact | Banner), blocks))
    warnings = Banner(counted(len(document.warnings), "warning"), document.warnings, "warning")
    everything = list(walk([*blocks, warnings]))
    parts = [
        *(f'<p class="lead">{escaped(b.text)}</p>' for b in blocks if isinstance(b, Headline)),
        *(
            _banner(block, within)
            for tone in get_args(Tone)
            for block, within in everything
            if isinstance(block, Banner) and block.tone == tone and block.lines
        ),
        *_draw(opening),
        _section("What to do next", [_steps(b) for b, _ in everything if isinstance(b, Steps)]),
        *_draw(blocks[len(opening) :]),
    ]
    template, script, style = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "table.js", "page.css")
    )
    return Template(template).substitute(
        command=escaped(document.command),
        source=escaped(document.subject),
        body="\n".join(filter(None, parts)),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        style=style,
    )


def _with_details(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, Detail):
            yield from _with_details(block.build())
        elif isinstance(block, Section):
            yield block._replace(blocks=list(_with_details(block.blocks)))
        else:
            yield block


def _draw(blocks: Iterable[Block]) -> Iterator[str]:
    """Draw the blocks that stay in their place."""
    staying = (block for block in blocks if not isinstance(block, Headline | Banner | Steps))
    for _, run in groupby(staying, type):
        facts = ""
        for block in run:
            match block:
                case Fact() if block.lines:
                    lines = "<br>".join(map(escaped, block.lines))
                    tone = ' class="alarm"' * block.alarm
                    facts += f"<dt{tone}>{escaped(block.label)}</dt><dd>{lines}</dd>"
                case Table(noun=str(noun)):
                    yield _sortable(block, noun)
                case Table() if rows := block.ordered_rows(notable=True):
                    table = plain_table(block.columns, rows)
                    yield f'<div class="scroll plain" tabindex="0">{table}</div>'
                case Histogram():
                    yield draw_histogram(block)
                case LayerChart():
                    yield draw_layers(block)
                case Curve():
                    yield draw_curve(block)
                case Section():
                    yield _section(block.title, _draw(block.blocks), block.note)
        yield f"<dl>{facts}</dl>" if facts else ""


def _section(title: str, parts: Iterable[str], meaning: str = "") -> str:
    body = "\n".join(filter(None, parts))
    return f"<section><h2>{escaped(title)}</h2>\n{note(meaning)}{body}</section>" if body else ""


def _banner(banner: Banner, within: str) -> str:
    title = f"{within}: {banner.label}" if within else banner.label
    lines, hidden = banner.lines[:_MOST_BANNER_LINES], len(banner.lines) - _MOST_BANNER_LINES
    items = _bullets([*lines, *[f"and {hidden:,} more, which --json lists"] * (hidden > 0)])
    return f'<div class="banner {banner.tone}"><strong>{escaped(title)}</strong>{items}</div>'


def _bullets(points: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escaped(point)}</li>' for point in points)}</ul>"


def _steps(block: Steps) -> str:
    return "".join(
        (_bullets([text]) if text else "") + (f"<pre>{escaped(command)}</pre>" if command else "")
        for text, command in block.steps
    )


def _sortable(table: Table, noun: str) -> str:
    """Embed the cells as JSON, which table.js filters, sorts and shows only as text.

    Autocomplete is off, or Back would restore the filter's text without running it.
    """
    rows = [[_compact(c.cell(row)) for c in table.columns] for row in table.ordered_rows()]
    if not rows:
        return ""
    # Counts of what never happened, and columns of blanks, would push the rest off the screen.
    used = [at for at in range(len(table.columns)) if not at or any(row[at] for row in rows)]
    used += [at for at in range(len(table.columns)) if at not in used]
    rows = [[row[at] for at in used] for row in rows]
    columns = [(heading_of(table.columns[at]), table.columns[at].kind) for at in used]
    data = json.dumps({"noun": noun, "columns": columns, "rows": rows}, separators=(",", ":"))
    inert = data.replace("<", "\\u003c")
    return f"""<div class="sortable" data-noun="{escaped(noun)}">
<p class="controls">
<input type="search" autocomplete="off" placeholder="Filter by name"
 aria-label="Filter by {escaped(noun)} name">
<span class="pages"><button class="previous">Previous</button>
<button class="next">Next</button> <span class="count" role="status"></span></span>
</p>
<div class="scroll" tabindex="0"><table><thead><tr></tr></thead><tbody></tbody></table></div>
<noscript>This table needs JavaScript.</noscript>
<script type="application/json">{inert}</script>
</div>"""


def _compact(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return printable(cell)
    if isinstance(cell, float):
        if not isfinite(cell):
            return str(cell)  # JSON has no such number
        return float(f"{cell:.7g}") if abs(cell) < 1e308 else cell
    return cell
