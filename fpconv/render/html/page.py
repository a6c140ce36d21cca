"""The pages of `cast` and `stats`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import starmap
from typing import TYPE_CHECKING, Any

from fpconv.casting.report import Report
from fpconv.core.errors import UsageError, some_of
from fpconv.core.formats import Format, get_format
from fpconv.core.stats import Stats
from fpconv.render import cast, stats
from fpconv.render.html import frame, tables
from fpconv.render.html.charts import histogram
from fpconv.render.html.layers import error_by_layer
from fpconv.render.html.tables import Cell, Column
from fpconv.render.html.verdict import notices
from fpconv.report.terminal import UNWRAPPED, labelled_in
from fpconv.survey.report import StatsReport, worst_first

if TYPE_CHECKING:
    from fpconv.checking.report import CheckReport
    from fpconv.onnx.summary import GraphReport
    from fpconv.shifts.report import RescaleReport

# Columns, by their keys in the JSON.
_TENSOR = {"name": Column("tensor", "name"), "shape": Column("shape", "text")}
_BROKEN = {"nan": Column("NaN", "alarm"), "inf": Column("inf", "alarm")}
_COSTS = {
    "overflow": Column("overflow", "alarm"),
    "underflow": Column("underflow", "count"),
    "subnormal": Column("subnormal", "count"),
    "relative_error": Column("relative error", "figure"),
}
_CAST = {
    **_TENSOR,
    "from": Column("from", "choice"),
    "to": Column("to", "choice"),
    **_COSTS,
    **_BROKEN,
    "max_abs": Column("largest", "figure"),
    "elements": Column("values", "count"),
    "kept": Column("kept because", "choice"),
}
_STATS = {
    **_TENSOR,
    "from": Column("format", "choice"),
    **{key: Column(key, "figure") for key in ("min", "max", "mean", "std")},
    **_BROKEN,
}
_STATS_COSTS = _COSTS | {"spread_error": Column("error vs std", "figure")}

_EVENTS = (
    "Worst first. Overflow counts the values too large for the format, underflow those that "
    "became zero, and subnormal those so small that they keep fewer digits. NaN and inf count "
    "those that the source already held. Relative error is the RMS error over the RMS value, and "
    "leaves out what overflowed."
)
_ERROR_VS_STD = "Error vs std is the RMS error over the tensor's standard deviation."
_MOST_NAMES = 12


def page_of(report: "Report | StatsReport | CheckReport") -> str:
    """The report as one self-contained page."""
    if isinstance(report, Report):
        return frame.page("cast", report.source, _cast_parts(report))
    if isinstance(report, StatsReport):
        return frame.page("stats", report.source, _stats_parts(report))
    from fpconv.render.html.check import check_page

    return check_page(report)


def _cast_parts(report: Report) -> Iterator[str]:
    yield from starmap(frame.banner, notices(report))
    unwritten = "nothing was written" + ": it was a dry run" * report.dry_run
    outputs = (report.outputs or [report.output]) if report.output else [unwritten]
    summary = {"Output": [some_of(outputs, _MOST_NAMES)], **cast.summary(report, verbose=True)}
    yield frame.facts(summary | _dropped(report))
    tips = (
        frame.bullets([tip.text]) + (frame.command(tip.command) if tip.command else "")
        for tip in report.tips
    )
    yield frame.section("What to do next", *tips)
    if report.rescale:
        yield _rescaling(report.rescale)
    if report.check:
        from fpconv.render.html.check import check_parts

        yield frame.section("Running the output", *check_parts(report.check))
    yield from (_graph(graph, report.source) for graph in report.graphs)
    if not report.tensors:
        return
    converted: dict[str, list[tuple[str, Stats]]] = {}
    for tensor in report.tensors:
        if not tensor.kept:
            converted.setdefault(tensor.target, []).append((tensor.name, tensor.stats))
    yield _magnitudes(report.exponents, converted or [report.target])
    yield error_by_layer(converted)
    worst = sorted(report.tensors, key=cast.severity, reverse=True)
    rows = (_cells(tensor.to_dict(), _CAST) for tensor in worst)
    yield _tensors(list(_CAST.values()), rows, _EVENTS)


def _stats_parts(report: StatsReport) -> Iterator[str]:
    yield from starmap(frame.banner, notices(report))
    summary = {"Holds": stats.contents(report), "Values": stats.values(report)}
    yield frame.facts(summary | _dropped(report))
    overflow = any(cost.overflow for cost in report.totals.costs.values())
    yield frame.section(
        "What a cast would cost",
        tables.plain(["cast to", *report.targets], stats.cost_rows(report, tables.scientific)),
        frame.note(_ERROR_VS_STD + " The errors leave out the values that overflow." * overflow),
    )
    yield frame.section(
        "What to do next",
        frame.bullets(point for point in report.advice if point != report.command),
        frame.command(report.command) if report.command else "",
    )
    yield _magnitudes(report.exponents, report.targets)
    floats = [tensor for tensor in report.tensors if tensor.costs]
    yield error_by_layer({to: [(t.name, t.costs[to]) for t in floats] for to in report.targets})
    short = {fmt.name: fmt.short_name for fmt in _formats(report.targets)}
    columns = list(_STATS.values())
    for to in report.targets:
        columns += [Column(f"{short.get(to, to)} {c.title}", c.kind) for c in _STATS_COSTS.values()]
    rows = []
    for tensor in sorted(report.tensors, key=worst_first):
        facts = tensor.to_dict(report.targets)
        costs = [facts["as"][to][key] for to in report.targets for key in _STATS_COSTS]
        rows.append(_cells(facts, _STATS) + costs)
    yield _tensors(columns, rows, f"{_EVENTS} {_ERROR_VS_STD}")


def _dropped(report: Report | StatsReport) -> dict[str, list[str]]:
    return {"Dropped": [some_of(report.dropped, _MOST_NAMES)]} if report.dropped else {}


def _rescaling(report: "RescaleReport") -> str:
    from fpconv.render.rescale import summary

    columns = [Column("tensor", "name"), Column("multiplied by", "choice")]
    rows = ((name, str(shift)) for name, shift in report.shifts.items())
    shifts = tables.sortable("shifted tensor", columns, rows)
    return frame.section("Rescaling", frame.facts(summary(report)), shifts)


def _graph(graph: "GraphReport", source: str) -> str:
    from fpconv.render.onnx import graph_lines

    labelled = labelled_in(graph_lines(graph, UNWRAPPED))
    columns = [
        Column("node", "name"),
        Column("operator", "choice"),
        Column("kept because", "choice"),
    ]
    nodes = tables.sortable("node", columns, ((n.name, n.op, n.why) for n in graph.kept))
    title = "The graph" if graph.file == source else f"The graph of {graph.file}"
    meaning = frame.note("These nodes were left in the format that they had.") if nodes else ""
    return frame.section(title, frame.facts(labelled), meaning, nodes)


def _magnitudes(exponents: Mapping[int, int], targets: Iterable[str]) -> str:
    formats = _formats(targets)
    meaning = "How many of the source's values lie between each power of two and the next."
    if formats:
        meaning += " The strips show what each format makes of them."
    return frame.section("Magnitudes", frame.note(meaning), histogram(exponents, formats))


def _formats(targets: Iterable[str]) -> list[Format]:
    """A scaled scheme such as nvfp4 is left out: its range moves with each block's scale."""
    formats = []
    for target in targets:
        with suppress(UsageError):
            formats.append(get_format(target))
    return formats


def _cells(facts: dict[str, Any], columns: Iterable[str]) -> list[Cell]:
    facts = facts | {"shape": "×".join(map(str, facts["shape"]))}
    return [facts[key] for key in columns]


def _tensors(columns: list[Column], rows: Iterable[list[Cell]], meaning: str) -> str:
    table = tables.sortable("tensor", columns, rows)
    return frame.section("Tensors", frame.note(meaning), table) if table else ""
