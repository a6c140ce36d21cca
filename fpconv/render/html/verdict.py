"""What a reader of a report must not miss, the gravest first."""

from collections.abc import Iterator
from typing import NamedTuple

from fpconv.errors import counted
from fpconv.jobs.diff.report import DiffReport
from fpconv.jobs.stats.report import StatsReport
from fpconv.pipeline.report import Report
from fpconv.render.html.frame import Tone


class Notice(NamedTuple):
    title: str
    lines: list[str]
    kind: Tone = "warning"


def notices(report: Report | StatsReport | DiffReport) -> Iterator[Notice]:
    if isinstance(report, Report):
        counts = [tensor.stats.overflow for tensor in report.tensors if tensor.stats.overflow]
        if counts:
            title = (
                f"{counted(sum(counts), 'value')} overflowed in {counted(len(counts), 'tensor')}"
            )
            yield Notice(title, ["The error figures leave out what overflowed."], "failed")
    if report.warnings:
        yield Notice(counted(len(report.warnings), "warning"), report.warnings)
