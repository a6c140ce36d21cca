"""The report of `fpconv stats`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from operator import attrgetter

from fpconv.core.errors import counted
from fpconv.core.formats import get_format
from fpconv.core.schemes import SCHEMES
from fpconv.report.document import (
    Block,
    Cell,
    Column,
    Detail,
    Document,
    Fact,
    Headline,
    Section,
    Steps,
    Table,
)
from fpconv.report.sections import (
    EVENTS_NOTE,
    findings_blocks,
    harm_banner,
    layer_errors_section,
    magnitudes_section,
)
from fpconv.report.text import figure, share, shortened_apart, size
from fpconv.survey.report import StatsReport, TensorStats, sort_column, worst_first

_ERROR_VS_STD = "Error vs std is the RMS error over the tensor's standard deviation."
# Columns, by their keys in the JSON.
_TITLES = {
    "spread_error": "error vs std",
    "relative_error": "error",
    "max_abs": "largest",
    "nan": "NaN",
}
_OWN_KEYS = ("from", "min", "max", "max_abs", "mean", "std", "nan", "inf")
_COST_KEYS = ("overflow", "underflow", "subnormal", "relative_error", "spread_error")


def stats_document(report: StatsReport, top: int) -> Document:
    """Build the report. A terminal lists `top` tensors."""
    profile = report.totals.profile
    held = [
        f"{name}: {counted(of['tensors'], 'tensor')}, {counted(of['parameters'], 'parameter')}, "
        f"{size(of['bytes'])}"
        for name, of in report.formats().items()
    ]
    table = Table(
        _columns(report),
        report.tensors,
        "tensor",
        order=None if report.sorted_by else worst_first,
        most=top if profile.elements or report.sorted_by else 0,
    )
    advice = [(point, None) for point in report.advice if point != report.command]
    blocks: list[Block] = [
        Headline(report.source),
        Fact("Holds", held or ["no tensors"]),
        Fact("Values", _values(report) if profile.elements else []),
        Fact("NaN", _broken(report, "nan"), alarm=True, most=4),
        Fact("Infinity", _broken(report, "inf"), alarm=True, most=4),
        *findings_blocks(report.gates, report.unread, report.dropped),
        Section("What a cast would cost", [_costs(report)] * bool(profile.finite), _ERROR_VS_STD),
        magnitudes_section(report.exponents, report.plain_targets),
        Detail(partial(_page_blocks, report)),
        Section("Tensors", [table], f"{EVENTS_NOTE} {_ERROR_VS_STD}"),
        Steps("Advice", [*advice, ("", report.command)]),
    ]
    return Document("stats", report.source, blocks, report.warnings)


def _page_blocks(report: StatsReport) -> Iterator[Block]:
    yield harm_banner("NaN", "found", {t.name: t.profile.nan for t in report.tensors}, report.gates)
    floats = [tensor for tensor in report.tensors if tensor.costs]
    yield layer_errors_section(
        {to: [(t.name, t.costs[to]) for t in floats] for to in report.targets}
    )


def _values(report: StatsReport) -> list[str]:
    profile = report.totals.profile
    moments = (
        f"from {figure(profile.low)} to {figure(profile.high)}, mean {figure(profile.mean)}, "
        f"std {figure(profile.std)}"
    )
    counts = (
        f"{profile.zeros:,} zero ({share(profile.zeros, profile.elements)}), {profile.nan:,} NaN, "
        f"{profile.inf:,} infinite"
    )
    return [moments, counts] if profile.finite else [counts]


def _broken(report: StatsReport, event: str) -> list[str]:
    broken = [tensor for tensor in report.tensors if getattr(tensor.profile, event)]
    return [
        f"{getattr(t.profile, event):,} in {name}, "
        f"first at {t.place(getattr(t.profile, f'first_{event}'))}"
        for t, name in zip(broken, shortened_apart((t.name for t in broken), 40), strict=True)
    ]


def _costs(report: StatsReport) -> Table:
    costs = report.totals.costs
    measures: dict[str, Callable[[str], str]] = {
        "size": lambda to: size(report.size_as(to)),
        "overflow": lambda to: f"{costs[to].overflow:,}",
        "underflow": lambda to: f"{costs[to].underflow:,}",
        "subnormal": lambda to: f"{costs[to].subnormal:,}",
        "changed": lambda to: share(costs[to].inexact, costs[to].elements),
        "relative error": lambda to: figure(costs[to].relative_error),
        "largest error": lambda to: figure(costs[to].max_abs_error),
        "worst error vs std": lambda to: figure(
            max((t.spread_error(to) or 0 for t in report.tensors), default=0)
        ),
    }
    rows = [[name, *map(measure, report.targets)] for name, measure in measures.items()]
    return Table.of_text(["cast to", *report.targets], rows)


def _columns(report: StatsReport) -> list[Column]:
    """Choose the tensors' columns. A terminal has room for the few that matter most."""
    main = ["min", "max", "spread_error"]
    if any(cost.overflow for cost in report.totals.costs.values()):
        main = ["max_abs", "overflow", "spread_error"]
    pairs: list[tuple[str | None, str]] = [(None, key) for key in _OWN_KEYS]
    pairs += product(report.targets, _COST_KEYS)
    if report.sorted_by and (key := sort_column(report.sorted_by)[1]) != "name":
        main.append(key)
        is_own = key in ("from", *report.totals.figures())
        pairs[:0] = [(None, key)] if is_own else product(report.targets, [key])
    first = "tensor" if report.sorted_by else "tensor (worst first)"
    columns = [Column(first, "name", attrgetter("name"))]
    for to, key in dict.fromkeys(pairs):
        above = f"{to if to in SCHEMES else get_format(to).short_name}\n" if to else ""
        columns.append(_column(above, to, key)._replace(detail=key not in main))
    shape = Column("shape", "text", lambda tensor: "×".join(map(str, tensor.shape)), detail=True)
    return [*columns, shape]


def _column(above: str, target: str | None, key: str) -> Column:
    def cell(tensor: TensorStats) -> Cell:
        if key == "from":
            return tensor.source
        if target and not tensor.costs:
            return None
        found: Cell = (tensor.cost_figures(target) if target else tensor.figures())[key]
        return found

    title = above + _TITLES.get(key, key)
    if key == "from":
        return Column(title, "choice", cell)
    if key in ("overflow", "nan", "inf"):
        return Column(title, "alarm", cell)
    is_figure = key in ("min", "max", "max_abs", "mean", "std") or key.endswith("error")
    return Column(title, "figure" if is_figure else "count", cell)
