"""The report of `fpconv stats`."""

from collections.abc import Callable
from itertools import product

from rich.text import Text

from fpconv.core.errors import counted
from fpconv.core.formats import get_format
from fpconv.core.schemes import SCHEMES
from fpconv.render.findings import findings_lines
from fpconv.render.histogram import histogram_lines
from fpconv.report.columns import folded
from fpconv.report.terminal import INDENT, and_more, named_table, section
from fpconv.report.text import figure, printable, share, shortened_apart, size
from fpconv.survey.report import StatsReport, TensorStats, sort_column, worst_first

TOP = 5
_MOST_BROKEN = 4


def stats_lines(report: StatsReport, width: int, top: int | None, sort: str | None) -> list[Text]:
    """`top` tensors are listed, or all. With `sort`, the report's own order stands."""
    lines = [Text(printable(report.source), "bold")]
    lines += section("Holds", contents(report) or ["no tensors"], width)
    profile = report.totals.profile
    if profile.elements:
        lines += section("Values", values(report), width)
        for event, label in (("nan", "NaN"), ("inf", "Infinity")):
            lines += section(label, _broken(report, event, top), width, alarm=True)
    lines += findings_lines(report.gates, report.unread, report.dropped, width)
    if profile.finite:
        lines += [Text(), *_costs(report, width)]
    if report.exponents:
        lines += [
            Text(),
            *histogram_lines(report.exponents, report.plain_targets, width),
        ]
    tensors = report.tensors if sort else sorted(report.tensors, key=worst_first)
    if shown := tensors[:top] if profile.elements or sort or top is None else []:
        lines += [
            Text(),
            *_tensors(shown, report.targets, sort, width),
            *and_more(len(tensors) - len(shown)),
        ]
    if report.advice:
        lines += [Text(), *_advice(report, width)]
    return lines


def contents(report: StatsReport) -> list[str]:
    return [
        f"{name}: {counted(held['tensors'], 'tensor')}, "
        f"{counted(held['parameters'], 'parameter')}, {size(held['bytes'])}"
        for name, held in report.formats().items()
    ]


def values(report: StatsReport) -> list[str]:
    profile = report.totals.profile
    counts = (
        f"{profile.zeros:,} zero ({share(profile.zeros, profile.elements)}), {profile.nan:,} NaN, "
        f"{profile.inf:,} infinite"
    )
    if not profile.finite:
        return [counts]
    return [
        f"from {figure(profile.low)} to {figure(profile.high)}, mean {figure(profile.mean)}, "
        f"std {figure(profile.std)}",
        counts,
    ]


def cost_rows(
    report: StatsReport, figure: Callable[[float | None], str] = figure
) -> list[list[str]]:
    totals = report.totals
    measures: dict[str, Callable[[str], str]] = {
        "size": lambda to: size(report.size_as(to)),
        "overflow": lambda to: f"{totals.costs[to].overflow:,}",
        "underflow": lambda to: f"{totals.costs[to].underflow:,}",
        "subnormal": lambda to: f"{totals.costs[to].subnormal:,}",
        "changed": lambda to: share(totals.costs[to].inexact, totals.costs[to].elements),
        "relative error": lambda to: figure(totals.costs[to].relative_error),
        "largest error": lambda to: figure(totals.costs[to].max_abs_error),
        "worst error vs std": lambda to: figure(
            max((t.spread_error(to) or 0 for t in report.tensors), default=0)
        ),
    }
    return [[name, *map(measure, report.targets)] for name, measure in measures.items()]


def _costs(report: StatsReport, width: int) -> list[Text]:
    rows, lines = cost_rows(report), []
    at_once = max((width - 22) // 16, 1)
    for first in range(0, len(report.targets), at_once):
        picked = slice(first + 1, first + 1 + at_once)
        headings = ["cast to", *report.targets[first : first + at_once]]
        lines += [Text(), *named_table(headings, [[row[0], *row[picked]] for row in rows], width)]
    return lines[1:]


def _broken(report: StatsReport, event: str, top: int | None) -> list[str]:
    broken = [tensor for tensor in report.tensors if getattr(tensor.profile, event)]
    rows = [
        f"{getattr(t.profile, event):,} in {name}, "
        f"first at {t.place(getattr(t.profile, f'first_{event}'))}"
        for t, name in zip(broken, shortened_apart((t.name for t in broken), 40), strict=True)
    ]
    if top is None or len(rows) <= _MOST_BROKEN:
        return rows
    return [*rows[:_MOST_BROKEN], f"and in {counted(len(rows) - _MOST_BROKEN, 'more tensor')}"]


def _tensors(
    tensors: list[TensorStats], targets: list[str], sort: str | None, width: int
) -> list[Text]:
    own, per_format = ["min", "max"], ["spread_error"]
    if any(cost.overflow for tensor in tensors for cost in tensor.costs.values()):
        own, per_format = ["max_abs"], ["overflow", "spread_error"]
    if sort and (name := sort_column(sort)[1]) not in ("name", *own, *per_format):
        own, per_format = (
            ([name, *own], per_format) if name in ("from", *tensors[0].figures()) else (own, [name])
        )
    titles = {"spread_error": "vs std", "relative_error": "error", "max_abs": "largest"}

    def cell(value: str | float | None) -> str:
        return (
            value
            if isinstance(value, str)
            else f"{value:,}"
            if isinstance(value, int)
            else figure(value)
        )

    def row(tensor: TensorStats, shown: list[str]) -> list[str]:
        facts = tensor.to_dict(shown)
        costs = (facts["as"][to][c] if tensor.costs else None for to in shown for c in per_format)
        return [tensor.name, *(cell(facts[column]) for column in own), *map(cell, costs)]

    def table(shown: list[str]) -> list[Text]:
        headings = ["tensor" if sort else "tensor (worst first)", *(titles.get(c, c) for c in own)]
        for to, column in product(shown, per_format):
            above = (to if to in SCHEMES else get_format(to).short_name) + (
                " error" if column == "spread_error" else ""
            )
            headings.append(f"{above}\n{titles.get(column, column)}")
        return named_table(headings, [row(tensor, shown) for tensor in tensors], width)

    # As many formats as fit.
    tables = (table(targets[:count]) for count in range(len(targets), 1, -1))
    return next((lines for lines in tables if len(lines[0]) <= width), None) or table(targets[:1])


def _advice(report: StatsReport, width: int) -> list[Text]:
    lines: list[Text] = []
    for point in report.advice:
        if point == report.command:  # never wrapped, so that it pastes whole
            lines += [Text(), Text(printable(point), "bold")]
            continue
        for index, line in enumerate(folded(printable(point), width - INDENT - 2)):
            label = ("" if lines else "Advice").ljust(INDENT)
            lines.append(Text.assemble((label, "bold"), "  " if index else "- ", line))
    return lines
