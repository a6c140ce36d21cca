"""The report of `fpconv diff`."""

from collections import Counter

from rich.text import Text

from fpconv.compare.report import DiffReport, TensorDiff
from fpconv.core.errors import counted, some_of
from fpconv.render.findings import findings_lines
from fpconv.report.terminal import and_more, named_table, section
from fpconv.report.text import figure, share

_MOST = 6


def diff_lines(report: DiffReport, width: int, *, verbose: bool) -> list[Text]:
    totals, most = (
        report.totals,
        len(report.tensors + report.only_in_a + report.only_in_b) if verbose else _MOST,
    )
    lines = section("A", [report.a], width) + section("B", [report.b], width)
    lines += section("Result", [_verdict(report)], width, alarm=not report.is_rounding)
    formats = Counter(" → ".join(dict.fromkeys(tensor.formats)) for tensor in report.tensors)
    lines += section(
        "Tensors",
        [
            some_of((f"{n:,} {change}" for change, n in formats.most_common()), 6)
            or "none in common"
        ],
        width,
    )
    if totals.different:
        error = (
            f"{figure(totals.relative_error)} relative, {figure(totals.max_abs_error)} at most; "
            f"{share(totals.different, totals.elements)} of the values differ"
        )
        lines += section("Error", [error], width)
    if totals.new_nan or totals.new_inf:
        lines += section(
            "New in B", [f"{totals.new_nan:,} NaN, {totals.new_inf:,} infinite"], width, alarm=True
        )
    for label, names in (("Only in A", report.only_in_a), ("Only in B", report.only_in_b)):
        lines += section(label, [some_of(names, most)] if names else [], width, alarm=True)
    mismatches = [
        f"{tensor.name}: {tensor.mismatch}" for tensor in report.tensors if tensor.mismatch
    ]
    rest = [f"and {len(mismatches) - most:,} more"] if len(mismatches) > most else []
    lines += section("Mismatch", mismatches[:most] + rest, width, alarm=True)

    if report.rescaled:
        shifted = f"{counted(report.rescaled, 'tensor')} compared after their recorded shifts"
        lines += section("Rescaled", [shifted], width)
    lines += findings_lines(report.gates, report.unread, report.dropped, width)

    differing = sorted(
        (t for t in report.tensors if t.difference.different), key=severity, reverse=True
    )
    shown = (
        [tensor for tensor in report.tensors if not tensor.mismatch]
        if verbose
        else differing[:_MOST]
    )
    if shown:
        headings = ["tensor", "differ", "max error", "relative", "new NaN", "new inf"]
        headings = headings if totals.new_nan or totals.new_inf else headings[:4]
        rows = [_row(tensor)[: len(headings)] for tensor in shown]
        lines += [
            Text(),
            *named_table(headings, rows, width),
            *and_more(len(differing) - len(shown)),
        ]
    return lines


def _verdict(report: DiffReport) -> str:
    compared = [tensor for tensor in report.tensors if not tensor.mismatch]
    partly = bool(report.only_in_a or report.only_in_b or len(compared) < len(report.tensors))
    if partly and not compared:
        return "No tensor could be compared."
    scope = "In the tensors that match, " if partly else ""
    if not report.totals.different:
        return f"{scope}B has exactly the values of A."
    others = sum(not tensor.difference.is_rounding for tensor in compared)
    if not others:
        return f"{scope}B is exactly the rounding of A (to nearest, ties to even)."
    if all(tensor.scaled or tensor.difference.is_rounding for tensor in compared):
        return (
            f"{scope}B has {counted(others, 'scaled weight')}, whose error is below. "
            "The rest is exactly A, or its rounding."
        )
    return (
        f"B is not just A rounded: in {others:,} of {counted(len(compared), 'tensor')}, "
        "some values are not what rounding to nearest gives."
    )


def severity(tensor: TensorDiff) -> tuple[float, ...]:
    difference = tensor.difference
    return difference.incomparable, not difference.is_rounding, difference.relative_error


def _row(tensor: TensorDiff) -> list[str]:
    found = tensor.difference
    counts = (f"{found.new_nan:,}", f"{found.new_inf:,}")
    return [
        tensor.name,
        share(found.different, found.elements),
        figure(found.max_abs_error),
        figure(found.relative_error),
        *counts,
    ]
