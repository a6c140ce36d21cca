"""A cast's report: totals, then the tensors that need attention, then what to do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from operator import attrgetter

from fpconv.casting.report import Report
from fpconv.core.errors import some_of
from fpconv.core.formats import BY_NAME
from fpconv.core.schemes import ALL_SCHEMES
from fpconv.core.stats import Stats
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
from fpconv.report.text import figure, share, shortened, size
from fpconv.stream.report import TensorReport

_NOTABLE_ERROR = 0.01
_NOTABLE_COPIES = 0.05  # of the output


def cast_document(report: Report) -> Document:
    blocks = [_headline(report), *_summary(report)]
    if report.calibration:
        blocks += report.calibration.blocks()
    if report.rescale:
        blocks += report.rescale.document().blocks
    # The sections of the check and of rescaling give their own verdicts.
    told = {"--check": report.check, "--rescale": report.rescale and not report.rescale.ok}
    gates = [verdict for verdict in report.gates if not told.get(verdict.gate)]
    blocks += findings_blocks(gates, report.unread, report.dropped)
    if report.graphs:
        from fpconv.onnx.document import graph_section

        blocks += [graph_section(graph, report.source) for graph in report.graphs]
    table = Table(_columns(report), report.tensors, "tensor", _worst_first, _suffered, most=6)
    blocks += [Detail(partial(_page_blocks, report)), Section("Tensors", [table], EVENTS_NOTE)]
    if report.check:
        blocks.append(Section("Running the output", report.check.document().blocks))
    ways_out = dict.fromkeys(gate.way_out for gate in gates if not gate.passed and gate.way_out)
    # A tip says what a gate's way out does, and has the command too.
    steps = [(f"{way[0].upper()}{way[1:]}.", None) for way in ways_out]
    blocks.append(Steps("Next", report.tips or steps))
    return Document("cast", report.source, blocks, report.warnings)


def _headline(report: Report) -> Headline:
    if not report.output:
        return Headline("Dry run: nothing was written" if report.dry_run else "Nothing was written")
    where = "standard output" if report.output == "-" else some_of(report.outputs, 2)
    return Headline(f"Wrote {where or report.output}", good=True)


def _summary(report: Report) -> Iterator[Block]:
    if not (report.tensors or report.bytes_in):  # it stopped before the cast
        return
    totals = report.totals
    yield Fact("Size", [_sizes(report)])
    yield Fact("Tensors", _conversions(report.tensors))
    cast = Stats.total(tensor.stats for tensor in report.tensors if not tensor.kept)
    if totals.elements:
        yield Fact("Values", _events(totals, cast), alarm=bool(cast.overflow or totals.nan))
        yield Fact("Error", [_error(totals, cast), *_typical_error(report.tensors, totals)])
    if not any(graph.file == report.source for graph in report.graphs):  # which says so itself
        yield _kept(report.tensors)
    by_topic = defaultdict(list)
    for notice in report.notes:
        by_topic[notice.topic or "Note"].append(notice.detail)
    yield from (Fact(topic, lines) for topic, lines in by_topic.items())


def _page_blocks(report: Report) -> Iterator[Block]:
    tensors, gates = report.tensors, report.gates
    overflowed = {tensor.name: tensor.stats.overflow for tensor in tensors if not tensor.kept}
    yield harm_banner("value", "overflowed", overflowed, gates)
    yield harm_banner("NaN", "came from the source", {t.name: t.stats.nan for t in tensors}, gates)
    by_target = defaultdict(list)
    for tensor in tensors:
        if not tensor.kept or tensor.stats.is_ruined:  # the chart shows why it was kept
            target = report.target if tensor.kept else tensor.target
            by_target[target].append((tensor.name, tensor.stats))
    if report.exponents:
        # A scheme is left out, as its range moves with each block's scale.
        formats = [BY_NAME[to] for to in by_target or [report.target] if to in BY_NAME]
        yield magnitudes_section(report.exponents, formats)
    yield layer_errors_section(by_target)


def _events(totals: Stats, cast: Stats) -> list[str]:
    """Count the events. Those of a tensor that was kept for its range did not come to pass."""
    counts = (
        f"{totals.elements:,}: {cast.overflow:,} overflow, {cast.underflow:,} underflow, "
        f"{totals.nan:,} NaN, {totals.inf:,} infinite"
    )
    spared = [
        f"{count:,} {'more ' * bool(getattr(cast, event))}would {event}"
        for event in ("overflow", "underflow")
        if (count := getattr(totals, event) - getattr(cast, event))
    ]
    return (
        [counts, f"in the tensors that were kept, {' and '.join(spared)}"] if spared else [counts]
    )


def _sizes(report: Report) -> str:
    rate = (
        f" ({size(report.bytes_in / report.seconds)}/s)"
        if report.bytes_in > 1e7 and report.seconds
        else ""
    )
    copied = report.bytes_copied
    before, after = report.bytes_in - report.bytes_omitted + copied, report.bytes_out + copied
    change = f" → {size(after)}" if report.bytes_out else ""
    line = f"{size(before)}{change} in {report.seconds:.2f} s{rate}"
    if copied > _NOTABLE_COPIES * after:
        line += f", with {size(copied)} of files that are only copied"
    if report.bytes_omitted:
        line += f", not counting the {size(report.bytes_omitted)} left out"
    elif any(item.left_out for item in report.unread):
        line += ", not counting what was left out"
    return line


def _conversions(tensors: list[TensorReport]) -> list[str]:
    def outcome(tensor: TensorReport) -> str:
        if tensor.kept:
            return "kept" if tensor.source in BY_NAME else f"{tensor.source} copied"
        if tensor.source == tensor.target:
            return f"already {tensor.target}"
        return f"{'scaled ' if tensor.scaled else ''}{tensor.source} → {tensor.target}"

    counts = Counter(map(outcome, tensors)).most_common()
    return [some_of((f"{count:,} {what}" for what, count in counts), 6) or "none"]


def _error(totals: Stats, cast: Stats) -> str:
    if not cast.inexact:
        return "none: every value is exact"
    return (
        f"{figure(totals.relative_error)} relative in the tensors that were cast, "
        f"{figure(cast.max_abs_error)} absolute at most"
        f"{', not counting what overflowed' if cast.overflow else ''}; "
        f"{share(cast.inexact, totals.elements)} of the values changed"
    )


def _typical_error(tensors: list[TensorReport], totals: Stats) -> list[str]:
    """Give the median error, where a few huge values make the total look far better than that."""
    cast = [tensor for tensor in tensors if tensor.was_cast and tensor.stats.inexact]
    scaled = [tensor for tensor in tensors if tensor.target in ALL_SCHEMES]
    errors = sorted(tensor.stats.relative_error for tensor in scaled or cast)
    if errors and (median := errors[len(errors) // 2]) > 3 * totals.relative_error:
        return [f"a few large values dominate that: a typical tensor is off by {figure(median)}"]
    return []


def _kept(tensors: list[TensorReport]) -> Fact:
    by_reason = defaultdict(list)
    for tensor in tensors:
        if tensor.kept and tensor.source in BY_NAME:
            again = (
                f"; from_pretrained narrows it to {tensor.loaded_as}" if tensor.loaded_as else ""
            )
            by_reason[tensor.kept + again].append(tensor.name)
    lines = [
        f"{some_of([shortened(first, 56), *others], 1)} ({reason})"
        for reason, (first, *others) in by_reason.items()
    ]
    in_full = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
    return Fact("Kept", lines, most=4, in_full=in_full)


def _suffered(tensor: TensorReport) -> bool:
    stats = tensor.stats
    if scheme := ALL_SCHEMES.get(tensor.target):  # it is meant to lose about a fifth of its epsilon
        return stats.relative_error > max(scheme.element.eps / 3, 0.02)
    return bool(
        stats.overflow
        or stats.nan
        or stats.inf
        or stats.much_underflow
        or stats.relative_error > _NOTABLE_ERROR
    )


def _worst_first(tensor: TensorReport) -> tuple[float, ...]:
    stats = tensor.stats
    return (
        -stats.overflow,
        -stats.max_abs * bool(stats.overflow),
        -stats.nan,
        -max(stats.underflow_share, stats.relative_error),
        -stats.inf,
    )


def _target_of(tensor: TensorReport) -> str:
    if tensor.kept:
        return "kept"
    return BY_NAME[tensor.target].short_name if tensor.target in BY_NAME else tensor.target


def _columns(report: Report) -> list[Column]:
    """List the tensors' columns, those that matter most first, for a narrow screen."""
    clamped = {
        constant.name: f"{constant.why} constant: {constant.before:.4g} became {constant.after:.4g}"
        for graph in report.graphs
        for constant in graph.constants
    }

    def measured(name: str) -> Callable[[TensorReport], Cell]:
        return lambda tensor: getattr(tensor.stats, name) if tensor.stats.elements else None

    def error(tensor: TensorReport) -> float | None:
        is_rounded = tensor.stats.elements and not tensor.kept and tensor.name not in clamped
        return tensor.stats.relative_error if is_rounded else None

    return [
        Column("tensor", "name", attrgetter("name")),
        Column("to", "choice", _target_of),
        Column("overflow", "alarm", measured("overflow")),
        Column("error", "figure", error),
        Column("underflow", "count", measured("underflow")),
        Column("NaN", "alarm", measured("nan")),
        Column("inf", "alarm", measured("inf")),
        Column("largest", "figure", measured("max_abs")),
        Column("note", "choice", lambda t: clamped.get(t.name, t.kept), detail=True),
        Column("from", "choice", attrgetter("source"), detail=True),
        Column("subnormal", "count", measured("subnormal"), detail=True),
        Column("shape", "text", lambda tensor: "×".join(map(str, tensor.shape)), detail=True),
        Column("values", "count", lambda tensor: prod(tensor.shape), detail=True),
    ]
