"""The report of `fpconv diff`."""

from collections import Counter
from operator import attrgetter

from fpconv.compare.report import DiffReport, TensorDiff
from fpconv.core.errors import counted, some_of
from fpconv.report.document import Block, Column, Document, Fact, Table
from fpconv.report.sections import findings_blocks
from fpconv.report.text import figure, share

_MOST = 6
_COLUMNS = [
    Column("tensor", "name", attrgetter("name")),
    Column("differ", "text", lambda t: share(t.difference.different, t.difference.elements)),
    Column("max error", "figure", attrgetter("difference.max_abs_error")),
    Column("relative", "figure", attrgetter("difference.relative_error")),
]
_NEW_COLUMNS = [
    Column("new NaN", "alarm", attrgetter("difference.new_nan")),
    Column("new inf", "alarm", attrgetter("difference.new_inf")),
]


def diff_document(report: DiffReport) -> Document:
    totals = report.totals
    formats = Counter(" → ".join(dict.fromkeys(tensor.formats)) for tensor in report.tensors)
    changes = some_of((f"{count:,} {change}" for change, count in formats.most_common()), _MOST)
    error = (
        f"{figure(totals.relative_error)} relative over all float tensors, "
        f"{figure(totals.max_abs_error)} absolute at most; "
        f"{share(totals.different, totals.elements)} of the values differ"
    )
    broke = bool(totals.new_nan or totals.new_inf)
    mismatches = [f"{t.name}: {t.mismatch}" for t in report.tensors if t.mismatch]
    shifted = f"{counted(report.rescaled, 'tensor')} compared after their recorded shifts"
    blocks: list[Block] = [
        Fact("A", [report.a]),
        Fact("B", [report.b]),
        Fact("Result", [_verdict(report)], alarm=not report.is_rounding),
        Fact("Tensors", [changes or "none in common"]),
        Fact("Error", [error] if totals.different else []),
        Fact("New in B", [f"{totals.new_nan:,} NaN, {totals.new_inf:,} infinite"] * broke, True),
        Fact("Only in A", report.only_in_a, alarm=True, most=_MOST),
        Fact("Only in B", report.only_in_b, alarm=True, most=_MOST),
        Fact("Mismatch", mismatches, alarm=True, most=_MOST),
        Fact("Rescaled", [shifted] if report.rescaled else []),
        *findings_blocks(report.gates, report.unread, report.dropped),
        Table(
            _COLUMNS + _NEW_COLUMNS * broke,
            [tensor for tensor in report.tensors if not tensor.mismatch],
            "tensor",
            order=_worst_first,
            notable=attrgetter("difference.different"),
            most=_MOST,
        ),
    ]
    return Document("diff", f"{report.b} against {report.a}", blocks, report.warnings)


def _verdict(report: DiffReport) -> str:
    compared = [tensor for tensor in report.tensors if not tensor.mismatch]
    partly = bool(report.only_in_a or report.only_in_b or len(compared) < len(report.tensors))
    if (partly or report.half_read) and not compared:
        return "No tensor could be compared."
    scope = "In the tensors that match, " if partly else ""
    if report.half_read:
        scope = f"{counted(len(report.half_read), 'tensor')} could not be read. In the others, "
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


def _worst_first(tensor: TensorDiff) -> tuple[float, ...]:
    difference = tensor.difference
    return -difference.incomparable, difference.is_rounding, -difference.relative_error
