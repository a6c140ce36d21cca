"""A report as a notebook shows it: a summary and the worst tensors, with no script."""

from collections.abc import Mapping, Sequence

from fpconv.casting.report import Report
from fpconv.compare.report import DiffReport
from fpconv.render import cast, diff, stats
from fpconv.render.html import tables
from fpconv.render.html.frame import text
from fpconv.render.html.tables import scientific
from fpconv.render.html.verdict import notices
from fpconv.report.terminal import UNWRAPPED, labelled_in
from fpconv.report.text import share
from fpconv.survey.report import StatsReport, worst_first

_MOST_TENSORS = 10
_MOST_LINES = 6
_BOX = "overflow-x:auto;white-space:nowrap"
_LEFT = 'style="text-align:left;vertical-align:top;white-space:normal"'


def notebook_html(report: Report | StatsReport | DiffReport) -> str:
    """For `_repr_html_`. Its size does not grow with the model's."""
    if isinstance(report, Report):
        parts = _cast(report)
    else:
        parts = _stats(report) if isinstance(report, StatsReport) else _diff(report)
    if len(report.tensors) > _MOST_TENSORS:
        count = f"The worst {_MOST_TENSORS} of {len(report.tensors):,} tensors"
        parts.append(f"<p>{count}; <code>.tensors</code> has all.</p>")
    alerts = {notice.title: notice.lines or [" "] for notice in notices(report)}
    return f'<div style="{_BOX}">{_summary(alerts)}{"".join(parts)}</div>'


def _cast(report: Report) -> list[str]:
    headings = ("tensor", "from", "to", "overflow", "underflow", "NaN", "relative error")
    rows = (
        (
            tensor.name,
            tensor.source,
            "kept" if tensor.kept else tensor.target,
            *(f"{n:,}" for n in (tensor.stats.overflow, tensor.stats.underflow, tensor.stats.nan)),
            scientific(tensor.stats.relative_error),
        )
        for tensor in sorted(report.tensors, key=cast.severity, reverse=True)[:_MOST_TENSORS]
    )
    ends = {"Source": [report.source], "Output": [report.output] if report.output else []}
    summaries = [ends | cast.summary(report, verbose=False)]
    for graph in report.graphs[:_MOST_LINES]:
        from fpconv.render.onnx import graph_lines

        summaries.append({"Graph": [graph.file]} | labelled_in(graph_lines(graph, UNWRAPPED)))
    return [*map(_summary, summaries), tables.plain(headings, rows)]


def _stats(report: StatsReport) -> list[str]:
    headings = ["tensor", "format", "min", "max", "NaN"]
    for to in report.targets:
        headings += [f"{to} overflow", f"{to} error vs std"]
    rows = []
    for tensor in sorted(report.tensors, key=worst_first)[:_MOST_TENSORS]:
        facts = tensor.to_dict(report.targets)
        row = [tensor.name, tensor.source, scientific(facts["min"]), scientific(facts["max"])]
        row.append(f"{facts['nan']:,}")
        for cost in facts["as"].values():
            row += [f"{cost['overflow']:,}", scientific(cost["spread_error"])]
        rows.append(row)
    summary = {"Holds": stats.contents(report), "Values": stats.values(report)}
    return [
        _summary({"Source": [report.source], **summary, "Advice": report.advice}),
        tables.plain(["cast to", *report.targets], stats.cost_rows(report, scientific)),
        tables.plain(headings, rows),
    ]


def _diff(report: DiffReport) -> list[str]:
    rows = (
        (
            tensor.name,
            *tensor.formats,
            tensor.mismatch or share(tensor.difference.different, tensor.difference.elements),
            scientific(None if tensor.mismatch else tensor.difference.max_abs_error),
            scientific(None if tensor.mismatch else tensor.difference.relative_error),
        )
        for tensor in sorted(report.tensors, key=diff.severity, reverse=True)[:_MOST_TENSORS]
    )
    lines = diff.diff_lines(report, UNWRAPPED, verbose=False)
    headings = ("tensor", "A", "B", "values that differ", "largest error", "relative error")
    return [_summary(labelled_in(lines)), tables.plain(headings, rows)]


def _summary(labelled: Mapping[str, Sequence[str]]) -> str:
    rows = ""
    for label, lines in labelled.items():
        more = [f"and {len(lines) - _MOST_LINES:,} more"] * (len(lines) > _MOST_LINES)
        if cell := "<br>".join(map(text, [*lines[:_MOST_LINES], *more])):
            rows += f"<tr><th {_LEFT}>{text(label)}</th><td {_LEFT}>{cell}</td></tr>"
    return f"<table>{rows}</table>" if rows else ""
