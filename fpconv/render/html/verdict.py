"""What a reader of a report must not miss, the gravest first."""

from collections.abc import Iterator
from typing import NamedTuple

from fpconv.casting.report import Report
from fpconv.compare.report import DiffReport
from fpconv.core.errors import counted, some_of
from fpconv.render.html.frame import Tone
from fpconv.survey.report import StatsReport

_MOST_LINES = 20


class Notice(NamedTuple):
    title: str
    lines: list[str]
    kind: Tone = "warning"


def notices(report: Report | StatsReport | DiffReport) -> Iterator[Notice]:
    failed = [gate for gate in report.gates if not gate.passed]
    yield from (Notice(f"{gate.gate} failed", [gate.cause or ""], "failed") for gate in failed)
    for (noun, what), counts in _harm(report).items():
        names = [name for name, count in counts.items() if count]
        if names and not any(gate.tensors == names for gate in failed):
            title = f"{counted(sum(counts.values()), noun)} {what}"
            yield Notice(title, [f"In {some_of(names)}"], "failed")
    if unread := [f"{item.name}: {item.reason}" for item in report.unread]:
        yield Notice("Not read, so no figure here covers it", _first(unread))
    if report.warnings:
        yield Notice(counted(len(report.warnings), "warning"), _first(report.warnings))
    if passed := [gate.gate for gate in report.gates if gate.passed]:
        yield Notice(f"Passed: {', '.join(passed)}", [], "passed")


def _harm(report: Report | StatsReport | DiffReport) -> dict[tuple[str, str], dict[str, int]]:
    """Each tensor's count of the events that matter whether or not there is a gate."""
    if isinstance(report, Report):
        return {
            ("value", "overflowed"): {t.name: t.stats.overflow for t in report.tensors},
            ("NaN", "came from the source"): {t.name: t.stats.nan for t in report.tensors},
        }
    if isinstance(report, StatsReport):
        return {("NaN", "found"): {t.name: t.profile.nan for t in report.tensors}}
    return {}


def _first(lines: list[str]) -> list[str]:
    hidden = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {hidden:,} more, which --json lists"] * (hidden > 0)
