"""A page and its plain parts. Each function escapes the text that it takes, and returns HTML."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from typing import Literal

from fpconv.report.text import printable

Tone = Literal["failed", "passed", "warning"]


def text(value: object) -> str:
    return escape(printable(str(value)))


def page(command: str, source: str, parts: Iterable[str]) -> str:
    """The whole document, which loads nothing from elsewhere. `parts` are HTML."""
    template, script, style = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "table.js", "page.css")
    )
    return Template(template).substitute(
        command=text(command),
        source=text(source),
        body="\n".join(filter(None, parts)),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        style=style,
    )


def section(title: str, *parts: str) -> str:
    """`parts` are HTML. A section with none is left out."""
    body = "\n".join(filter(None, parts))
    return f"<section><h2>{text(title)}</h2>\n{body}</section>" if body else ""


def banner(title: str, lines: Iterable[str] = (), kind: Tone = "warning") -> str:
    return f'<div class="banner {kind}"><strong>{text(title)}</strong>{bullets(lines)}</div>'


def facts(labelled: Mapping[str, Sequence[str]]) -> str:
    """Labels, each beside its lines. A label with no lines is left out."""
    items = "".join(
        f"<dt>{text(label)}</dt><dd>{'<br>'.join(map(text, lines))}</dd>"
        for label, lines in labelled.items()
        if lines
    )
    return f"<dl>{items}</dl>" if items else ""


def note(sentence: str) -> str:
    return f'<p class="note">{text(sentence)}</p>'


def bullets(points: Iterable[str]) -> str:
    items = "".join(f"<li>{text(point)}</li>" for point in points)
    return f"<ul>{items}</ul>" if items else ""


def command(line: str) -> str:
    """A command to paste. One click selects all of it."""
    return f"<pre>{text(line)}</pre>"
