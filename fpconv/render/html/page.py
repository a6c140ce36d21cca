"""Filling the page's template. Text from files reaches it escaped, or as JSON for `textContent`."""

import json
from base64 import b64encode
from collections.abc import Iterable
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from fpconv.formats import get_format
from fpconv.jobs.stats.report import StatsReport, worst_first
from fpconv.pipeline.report import Report
from fpconv.render import cast, stats
from fpconv.render.html.charts import error_by_layer, histogram, text
from fpconv.render.text import printable

_COSTS = {
    "overflow": "overflow",
    "underflow": "underflow",
    "subnormal": "subnormal",
    "relative_error": "error",
}


def page_of(report: Report | StatsReport) -> str:
    parts = _cast_parts(report) if isinstance(report, Report) else _stats_parts(report)
    template, script, style = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "table.js", "page.css")
    )
    table = json.dumps(parts.pop("table"), separators=(",", ":"), allow_nan=False)
    return Template(template).substitute(
        parts,
        source=text(report.source),
        warnings=_list("warnings", report.warnings),
        table=table.replace("<", "\\u003c"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        style=style,
    )


def _cast_parts(report: Report) -> dict[str, Any]:
    own = {
        "from": "from",
        "to": "to",
        "elements": "values",
        "nan": "NaN",
        "inf": "inf",
        "max_abs": "largest",
    }
    columns = own | _COSTS | {"kept": "kept"}
    worst = sorted(report.tensors, key=cast.severity, reverse=True)
    rows = [_row(facts, [facts[key] for key in columns]) for facts in (t.to_dict() for t in worst)]
    summary = {
        "Output": [report.output or "nothing was written"],
        **cast.summary(report, verbose=True),
    }
    for graph in report.graphs:
        from fpconv.render.onnx import graph_lines

        summary[graph.file] = [line.plain for line in graph_lines(graph)]
    converted = [(tensor.name, tensor.stats) for tensor in report.tensors if not tensor.kept]
    return {
        "command": "cast",
        "summary": _summary(summary),
        "advice": _list("advice", cast.hints(report)),
        "histogram": histogram(report.exponents, [get_format(report.target)]),
        "layers": error_by_layer({report.target: converted}),
        "table": {"columns": ["tensor", "shape", *columns.values()], "rows": rows},
    }


def _stats_parts(report: StatsReport) -> dict[str, Any]:
    own = {
        "from": "format",
        "min": "min",
        "max": "max",
        "mean": "mean",
        "std": "deviation",
        "nan": "NaN",
        "inf": "inf",
    }
    costs = _COSTS | {"spread_error": "error ÷ spread"}
    formats = list(map(get_format, report.targets))
    rows = []
    for tensor in sorted(report.tensors, key=worst_first):
        facts = tensor.to_dict(report.targets)
        figures = [facts["as"][to][key] for to in report.targets for key in costs]
        rows.append(_row(facts, [*(facts[key] for key in own), *figures]))
    by_format = (f"{fmt.short_name} {title}" for fmt in formats for title in costs.values())
    sides = [["cast to", *report.targets], *stats.cost_rows(report)]
    side_by_side = "".join(
        f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in row)}</tr>" for row in sides
    )
    command = f"<pre>{text(report.command)}</pre>" if report.command else ""
    return {
        "command": "stats",
        "summary": _summary({"Holds": stats.contents(report), "Values": stats.values(report)})
        + f'<table class="costs">{side_by_side}</table>',
        "advice": _list("advice", (point for point in report.advice if point != report.command))
        + command,
        "histogram": histogram(report.exponents, formats),
        "layers": error_by_layer(
            {
                to: [(t.name, t.costs[to]) for t in report.tensors if t.costs]
                for to in report.targets
            }
        ),
        "table": {"columns": ["tensor", "shape", *own.values(), *by_format], "rows": rows},
    }


def _row(facts: dict[str, Any], cells: list[Any]) -> list[Any]:
    def compact(cell: Any) -> Any:
        if isinstance(cell, float) and abs(cell) < 1e308:
            return float(f"{cell:.7g}")
        return printable(cell) if isinstance(cell, str) else cell

    return [printable(facts["name"]), "×".join(map(str, facts["shape"])), *map(compact, cells)]


def _summary(sections: dict[str, list[str]]) -> str:
    items = (
        f"<dt>{text(label)}</dt><dd>{'<br>'.join(map(text, lines))}</dd>"
        for label, lines in sections.items()
        if lines
    )
    return f"<dl>{''.join(items)}</dl>"


def _list(kind: str, points: Iterable[str]) -> str:
    items = "".join(f"<li>{text(point)}</li>" for point in points)
    return f'<ul class="{kind}">{items}</ul>' if items else ""
