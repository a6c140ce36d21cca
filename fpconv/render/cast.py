"""A cast's report: totals, then the tensors that need attention, then what to do."""

from collections import Counter, defaultdict

from rich.text import Text

from fpconv.casting.report import Report
from fpconv.core.errors import counted, some_of
from fpconv.core.formats import BY_NAME
from fpconv.core.schemes import SCHEMES
from fpconv.core.stats import Stats
from fpconv.render.findings import findings_lines
from fpconv.report.terminal import INDENT, UNWRAPPED, and_more, named_table, section
from fpconv.report.text import figure, printable, share, shortened, size
from fpconv.stream.report import TensorReport

_MOST_TENSORS = 6
_MOST_REASONS = 4
_NOTABLE_UNDERFLOW = 0.01  # of a tensor's values; a few tiny weights vanish in any model
_NOTABLE_ERROR = 0.01


def cast_lines(report: Report, width: int, *, verbose: bool) -> list[Text]:
    if report.output:
        title = f"Wrote {'standard output' if report.output == '-' else some_of(report.outputs, 2)}"
    else:
        title = "Dry run: nothing was written" if report.dry_run else "Nothing was written"
    lines = [Text(printable(title), "bold green" if report.output else "bold")]
    harmed = any(tensor.stats.overflow or tensor.stats.nan for tensor in report.tensors)
    for label, paragraphs in summary(report, verbose).items():
        lines += section(label, paragraphs, width, alarm=harmed and label == "Values")
    if report.rescale:
        from fpconv.render.rescale import rescale_lines

        lines += rescale_lines(report.rescale, width)
    # A model's check has a part of its own.
    gates = [verdict for verdict in report.gates if verdict.gate not in ("--check", "--rescale")]
    lines += findings_lines(gates, report.unread, report.dropped, width)
    for graph in report.graphs:
        from fpconv.render.onnx import graph_lines

        lines += [
            Text(),
            *([Text(printable(graph.file), "bold")] if graph.file != report.source else []),
        ]
        lines += graph_lines(graph, width)

    suffering = sorted(filter(_suffered, report.tensors), key=severity, reverse=True)
    shown = report.tensors if verbose else suffering[:_MOST_TENSORS]
    if shown:
        lines += [
            Text(),
            *_table(shown, UNWRAPPED if verbose else width),
            *and_more(len(suffering) - len(shown)),
        ]
    if report.check:
        from fpconv.render.check import check_lines

        lines += [Text(), *check_lines(report.check, width, verbose=verbose)]
    for number, tip in enumerate(report.tips):
        lines += [Text()] * (number == 0) + section("" if number else "Next", [tip.text], width)
        if tip.command:  # never wrapped, so that it pastes whole
            lines.append(Text.assemble(" " * (INDENT + 2), (printable(tip.command), "bold")))
    return lines


def summary(report: Report, verbose: bool) -> dict[str, list[str]]:
    if not (report.tensors or report.bytes_in):  # it stopped before the cast
        return {}
    totals = report.totals
    in_a_graph = any(graph.file == report.source for graph in report.graphs)  # it says so itself
    return {
        "Size": [_sizes(report)],
        "Tensors": _conversions(report.tensors),
        "Values": [_events(totals)],
        "Error": [_error(totals), *_worst(report.tensors, totals)],
        "Kept": [] if in_a_graph else _kept(report.tensors, verbose),
    }


def _events(stats: Stats) -> str:
    return (
        f"{stats.elements:,}: {stats.overflow:,} overflow, {stats.underflow:,} underflow, "
        f"{stats.nan:,} NaN, {stats.inf:,} infinite"
    )


def _sizes(report: Report) -> str:
    rate = (
        f" ({size(report.bytes_in / report.seconds)}/s)"
        if report.bytes_in > 1e7 and report.seconds
        else ""
    )
    change = f" → {size(report.bytes_out)}" if report.bytes_out else ""
    line = f"{size(report.bytes_in - report.bytes_omitted)}{change} in {report.seconds:.2f} s{rate}"
    if report.bytes_omitted:
        line += f", not counting the {size(report.bytes_omitted)} left out"
    elif any(item.left_out for item in report.unread):
        line += ", counting only the files that were cast"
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


def _error(totals: Stats) -> str:
    if not totals.inexact:
        return "none: every value is exact"
    return (
        f"{figure(totals.relative_error)} relative, {figure(totals.max_abs_error)} at most"
        f"{', not counting what overflowed' if totals.overflow else ''}; "
        f"{share(totals.inexact, totals.elements)} of the values changed"
    )


def _worst(tensors: list[TensorReport], totals: Stats) -> list[str]:
    """A few huge values can make the total look far better than most of the tensors are."""
    errors = sorted(t.stats.relative_error for t in tensors if t.was_cast and t.stats.inexact)
    if errors and (median := errors[len(errors) // 2]) > 3 * totals.relative_error:
        return [f"a few large values dominate that: a typical tensor is off by {figure(median)}"]
    return []


def _kept(tensors: list[TensorReport], verbose: bool) -> list[str]:
    by_reason = defaultdict(list)
    for tensor in tensors:
        if tensor.kept and tensor.source in BY_NAME:
            again = (
                f"; from_pretrained narrows it to {tensor.loaded_as}" if tensor.loaded_as else ""
            )
            by_reason[tensor.kept + again].append(shortened(tensor.name, 56))
    rows = [f"{some_of(names, 1)} ({reason})" for reason, names in by_reason.items()]
    if verbose or len(rows) <= _MOST_REASONS:
        return rows
    return [
        *rows[:_MOST_REASONS],
        f"and others for {counted(len(rows) - _MOST_REASONS, 'more reason')}",
    ]


def _suffered(tensor: TensorReport) -> bool:
    stats = tensor.stats
    if scheme := SCHEMES.get(tensor.target):  # it is meant to lose about a fifth of its epsilon
        return stats.relative_error > scheme.element.eps / 3
    return bool(
        stats.overflow
        or stats.nan
        or stats.inf
        or stats.underflow > _NOTABLE_UNDERFLOW * stats.elements
        or stats.relative_error > _NOTABLE_ERROR
    )


def severity(tensor: TensorReport) -> tuple[float, ...]:
    stats = tensor.stats
    lost = stats.underflow / max(stats.elements, 1)
    return stats.overflow, stats.nan, max(lost, stats.relative_error), stats.inf


def _table(tensors: list[TensorReport], width: int) -> list[Text]:
    def row(tensor: TensorReport) -> list[str]:
        stats = tensor.stats
        counts = (stats.overflow, stats.underflow, stats.nan, stats.inf)
        target = BY_NAME[tensor.target].short_name if tensor.target in BY_NAME else tensor.target
        errors = (figure(stats.max_abs), figure(stats.relative_error))
        return [
            tensor.name,
            "kept" if tensor.kept else target,
            *(f"{n:,}" for n in counts),
            *errors,
        ]

    headings = ("tensor", "to", "overflow", "underflow", "NaN", "inf", "largest", "error")
    rows = list(map(row, tensors))
    whole = named_table(headings, rows, UNWRAPPED)
    if len(whole[0]) <= width:
        return whole
    # Names need the room more than columns of zeros do.
    used = [n for n in range(len(headings)) if n < 2 or any(cells[n] != "0" for cells in rows)]
    rows = [[cells[n] for n in used] for cells in rows]
    return named_table([headings[n] for n in used], rows, width)
