"""A report as plain text, for `print`."""

import shutil

from fpconv.casting.report import Report
from fpconv.checking.report import CheckReport
from fpconv.compare.report import DiffReport
from fpconv.render.cast import cast_lines
from fpconv.render.check import check_lines
from fpconv.render.diff import diff_lines
from fpconv.render.rescale import rescale_lines
from fpconv.render.stats import TOP, stats_lines
from fpconv.report.text import printable
from fpconv.shifts.report import RescaleReport
from fpconv.survey.report import StatsReport


def text_of(report: Report | StatsReport | DiffReport | CheckReport | RescaleReport) -> str:
    width = max(shutil.get_terminal_size().columns, 40)
    if isinstance(report, Report):
        lines = cast_lines(report, width, verbose=False)
    elif isinstance(report, StatsReport):
        lines = stats_lines(report, width, TOP, report.sorted_by)
    elif isinstance(report, CheckReport):
        lines = check_lines(report, width)
    elif isinstance(report, RescaleReport):
        lines = rescale_lines(report, width)
    else:
        lines = diff_lines(report, width, verbose=False)
    warnings = [f"warning: {printable(warning)}" for warning in report.warnings]
    return "\n".join([*warnings, *(line.plain.rstrip() for line in lines)])
