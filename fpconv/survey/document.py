"""The report of `fpconv stats`."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from operator import attrgetter

from fpconv.core.errors import counted
from fpconv.core.schemes import ALL_SCHEMES, get_target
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
from fpconv.survey.report import StatsReport, TensorStats, sort_column

_ERROR_VS_STD = "Vs std is the RMS error over a tensor's standard deviation."
_COSTS_NOTE = (
    "Size is that of the output. The other figures are of the tensors that a cast would narrow. "
    f"Error is the RMS error over the RMS value, and leaves out what overflowed. {_ERROR_VS_STD}"
)
_CANDIDATE_COLUMNS = [
    Column("cast to", "name", lambda tried: get_target(tried.target).short_name),
    Column("verdict", "text", attrgetter("verdict")),
    Column("error", "figure", attrgetter("cost.relative_error")),
    Column("overflow", "alarm", attrgetter("cost.overflow")),
    Column("size", "text", lambda tried: size(tried.size)),
    Column("underflow", "count", attrgetter("cost.underflow")),
    Column("worst\nvs std", "figure", attrgetter("spread_error")),
    Column("largest error", "figure", attrgetter("cost.max_abs_error"), detail=True),
    Column("changed", "text", lambda tried: share(tried.cost.inexact, tried.cost.elements), True),
]
# The tensors' columns, by their keys in the JSON.
_TITLES = {"spread_error": "vs std", "relative_error": "error", "max_abs": "largest", "nan": "NaN"}
_FIGURES = ("min", "max", "max_abs", "mean", "std")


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
        order=None if report.sorted_by else partial(_worst_first, report.choice),
        most=top if profile.elements or report.sorted_by else 0,
    )
    advice = report.decision
    cast = [("To cast it:", advice.command)] if advice.command else []
    blocks: list[Block] = [
        Headline(advice.line),
        Fact("Holds", held or ["no tensors"]),
        Fact("Values", _values(report) if profile.elements else []),
        Fact("NaN", _broken(report, "nan"), alarm=True, most=4),
        Fact("Infinity", _broken(report, "inf"), alarm=True, most=4),
        *findings_blocks(report.gates, report.unread, report.dropped),
        Section(
            "What a cast would cost", [Table(_CANDIDATE_COLUMNS, advice.candidates)], _COSTS_NOTE
        ),
        *[magnitudes_section(report.exponents, report.plain_targets)] * bool(report.exponents),
        Detail(partial(_page_blocks, report)),
        Section("Tensors", [table], f"{EVENTS_NOTE} {_ERROR_VS_STD}"),
        Steps("Next", [*cast, *advice.steps]),
    ]
    return Document("stats", report.source, blocks, report.warnings)


def _page_blocks(report: StatsReport) -> Iterator[Block]:
    yield harm_banner("NaN", "found", {t.name: t.profile.nan for t in report.tensors}, report.gates)
    floats = [tensor for tensor in report.tensors if tensor.costs]
    yield layer_errors_section(
        {to: [(t.name, t.costs[to]) for t in floats] for to in report.targets}
    )


def _worst_first(choice: str | None, tensor: TensorStats) -> tuple[float, ...]:
    """Rank a tensor by its broken values, its overflow, and its error in the chosen target."""
    profile, costs = tensor.profile, tensor.costs
    targets = [choice] if choice and choice in costs else costs
    return (
        -(profile.nan + (profile.inf if profile.finite else 0)),  # a mask is all infinite
        -max((cost.overflow for cost in costs.values()), default=0),
        -max((tensor.spread_error(to) or costs[to].relative_error for to in targets), default=0),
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


def _columns(report: StatsReport) -> list[Column]:
    """Order the tensors' columns by how much they bear on the choice. A terminal has the first."""
    targets = [tried.target for tried in report.decision.candidates] or report.targets
    overflowing = [to for to in targets if report.totals.costs[to].overflow]
    main: list[tuple[str | None, str]] = []
    if report.sorted_by and (key := sort_column(report.sorted_by)[1]) != "name":
        is_own = key in ("from", *report.totals.figures())
        main += [(None, key)] if is_own else product(targets, [key])
    main += [(targets[0], "spread_error"), *product(overflowing, ["overflow"])]
    main += product(targets, ["spread_error"])
    main.append((None, "max_abs"))
    details = [
        *product([None], ["nan", "inf"]),
        *product(targets, ["relative_error", "underflow"]),
        *product([None], ["from", *_FIGURES]),
    ]
    first = "tensor" if report.sorted_by else "tensor (worst first)"
    return [
        Column(first, "name", attrgetter("name")),
        *(
            _column(*pair)._replace(detail=pair not in main)
            for pair in dict.fromkeys(main + details)
        ),
        Column("shape", "text", lambda tensor: "×".join(map(str, tensor.shape)), detail=True),
        Column("kept because", "choice", lambda tensor: tensor.kept_in.get(targets[0]), True),
    ]


def _column(target: str | None, key: str) -> Column:
    """Make the column for a figure of the tensor's own, or of its cost in `target`."""

    def cell(tensor: TensorStats) -> Cell:
        if not tensor.profile.elements and key not in ("parameters", "bytes"):
            return None
        if target in ALL_SCHEMES and target in tensor.kept_in:
            return None  # it stays dense, which is not to be scaled with no error
        found: Cell = (tensor.cost_figures(target) if target else tensor.figures())[key]
        return found

    if key == "from":
        return Column("from", "choice", attrgetter("source"))
    title = (f"{get_target(target).short_name}\n" if target else "") + _TITLES.get(key, key)
    if key in ("overflow", "nan", "inf"):
        return Column(title, "alarm", cell)
    return Column(title, "figure" if key in _FIGURES or key.endswith("error") else "count", cell)
