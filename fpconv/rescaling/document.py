"""The report of rescaling, alone or as a section of a cast's."""

from collections import Counter

from fpconv.core.errors import counted, some_of
from fpconv.report.document import Banner, Block, Column, Detail, Document, Fact, Section, Table
from fpconv.report.text import share
from fpconv.rescaling.report import RescaledModel, RescaleReport, why_stuck
from fpconv.shifts.solve import Stuck

_MOST_FACTORS = 3
_COLUMNS = [
    Column("tensor", "name", lambda item: item[0]),
    Column("multiplied by", "choice", lambda item: str(item[1])),
]


def rescale_document(report: RescaleReport) -> Document:
    failed = [model for model in report.models if model.problem]
    overflows = [model.about(text) for model in failed for text in _stuck(model)]
    keep = [f"in float32: {some_of(model.keep, 12)}" for model in failed if model.keep]
    shifts = Table(_COLUMNS, list(report.shifts.items()), "shifted tensor")
    blocks: list[Block] = [
        Fact("Rescaled", [text for m in report.models if report.ok for text in _done(m)]),
        Banner("Overflow", overflows, "failed", most=3),
        Fact("Keep", keep, alarm=True),
        Detail(lambda: [Section("Rescaling", [shifts])]),
    ]
    return Document("rescale", report.source, blocks, report.warnings)


def _done(model: RescaledModel) -> list[str]:
    where = f" in {model.peak_site.place}" if model.peak_site and model.peak_site.place else ""
    peak = f"{model.peak:,.0f}" if model.peak >= 100 else f"{model.peak:.3g}"
    if not model.shifts:
        return [model.about(f"no tensor; the largest activation is {peak}{where}")]
    kinds = Counter(map(str, model.shifts.values())).most_common()
    factors = ", ".join(f"{count:,} by {shift}" for shift, count in kinds[:_MOST_FACTORS])
    if others := sum(count for _, count in kinds[_MOST_FACTORS:]):
        factors += f" and {others:,} by other powers of two"
    factors = f" by {kinds[0][0]}" if len(kinds) == 1 else f": {factors}"
    lines = [
        model.about(f"{counted(len(model.shifts), 'tensor')} multiplied{factors}"),
        f"the largest activation was {peak}{where}, and is {model.shifted_peak:,.0f} now",
    ]
    if model.cost.subnormals:
        lines.append(
            f"{share(model.cost.subnormals, model.cost.values)} of their values became subnormal; "
            f"no shifted tensor is off by more than {model.cost.worst_error:.1e}"
        )
    for key, (old, new) in model.epsilons.items():
        lines.append(f"{'.'.join(key)} in the config went from {old:.3g} to {new:.3g}")
    return lines


def _stuck(model: RescaledModel) -> list[str]:
    """Explain the first overflow behind each operator that pins one."""
    firsts: dict[object, Stuck] = {}
    for value in [value for value in model.stuck if value.pinned_by] or model.stuck:
        firsts.setdefault(value.pinned_by, value)
    return list(map(why_stuck, firsts.values()))
