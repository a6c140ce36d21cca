"""A cast's report: totals, then the tensors that need attention, then what to do."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.text import Text

from fpconv.errors import counted, some_of
from fpconv.formats import BY_NAME
from fpconv.kernels.stats import Stats
from fpconv.pipeline.report import Report, TensorReport
from fpconv.render.sections import and_more, named_table, section
from fpconv.render.text import figure, printable, share, shortened, size

_MOST_TENSORS = 6
_MOST_REASONS = 4
_NOTABLE_UNDERFLOW = 0.01  # of a tensor's values; a few tiny weights vanish in any model
_NOTABLE_ERROR = 0.01


def cast_lines(report: Report, width: int, *, verbose: bool, dry_run: bool) -> list[Text]:
    if report.output:
        title = f"Wrote {'standard output' if report.output == '-' else report.output}"
    else:
        title = "Dry run: nothing was written" if dry_run else "Nothing was written"
    lines = [Text(printable(title), "bold green" if report.output else "bold")]
    harmed = any(tensor.stats.overflow or tensor.stats.nan for tensor in report.tensors)
    for label, paragraphs in summary(report, verbose).items():
        lines += section(label, paragraphs, width, alarm=harmed and label == "Values")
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
        lines += [Text(), *_table(shown, width), *and_more(len(suffering) - len(shown))]
    if advice := list(hints(report)):
        lines += [Text(), *section("Next", advice, width)]
    return lines


def summary(report: Report, verbose: bool) -> dict[str, list[str]]:
    totals = report.totals
    in_a_graph = any(graph.file == report.source for graph in report.graphs)  # it says so itself
    return {
        "Size": [_sizes(report)],
        "Tensors": _conversions(report.tensors),
        "Values": [_events(totals)],
        "Error": [_error(totals)],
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
    return f"{size(report.bytes_in)}{change} in {report.seconds:.2f} s{rate}"


def _conversions(tensors: list[TensorReport]) -> list[str]:
    def fate(tensor: TensorReport) -> str:
        if tensor.kept:
            return "kept" if tensor.source in BY_NAME else f"{tensor.source} copied"
        if tensor.source == tensor.target:
            return f"already {tensor.target}"
        return f"{'scaled ' if tensor.scaled else ''}{tensor.source} → {tensor.target}"

    counts = Counter(map(fate, tensors)).most_common()
    return [some_of((f"{count:,} {what}" for what, count in counts), 6) or "none"]


def _error(totals: Stats) -> str:
    if not totals.inexact:
        return "none: every value is exact"
    return (
        f"{figure(totals.relative_error)} relative, {figure(totals.max_abs_error)} at most; "
        f"{share(totals.inexact, totals.elements)} of the values changed"
    )


def _kept(tensors: list[TensorReport], verbose: bool) -> list[str]:
    by_reason = defaultdict(list)
    for tensor in tensors:
        if tensor.kept and tensor.source in BY_NAME:
            by_reason[tensor.kept].append(shortened(tensor.name, 56))
    rows = [f"{some_of(names, 1)} ({reason})" for reason, names in by_reason.items()]
    if verbose or len(rows) <= _MOST_REASONS:
        return rows
    return [
        *rows[:_MOST_REASONS],
        f"and others for {counted(len(rows) - _MOST_REASONS, 'more reason')}",
    ]


def _suffered(tensor: TensorReport) -> bool:
    stats = tensor.stats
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
    return named_table(headings, list(map(row, tensors)), width)


def hints(report: Report) -> Iterator[str]:
    suffering = list(filter(_suffered, report.tensors))
    totals = Stats.total(tensor.stats for tensor in suffering)
    narrow = {t.target for t in suffering if t.stats.overflow or t.stats.underflow}
    if totals.overflow:
        yield "--keep-on overflow leaves the tensors that overflow as they are."
    elif any(t.stats.underflow > _NOTABLE_UNDERFLOW * t.stats.elements for t in suffering):
        yield "--keep-on underflow leaves the tensors that lose values as they are."
    elif any(t.stats.relative_error > _NOTABLE_ERROR for t in suffering):
        yield "--rule 'GLOB=bf16' or --keep GLOB spares the tensors that matter most."
    if narrow and not narrow & {"bfloat16", "float32", "tfloat32"}:
        yield "--to bf16 has the range of float32."
    if totals.nan:
        yield "The NaNs were in the source. `fpconv stats` says where; --fail-on nan stops on them."
    if any(tensor.kept and tensor.kept.startswith("fragile") for tensor in report.tensors):
        yield "--all casts the fragile tensors too."
