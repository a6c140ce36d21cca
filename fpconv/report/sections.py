"""Blocks that the reports of several commands have in common."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from fpconv.core.errors import counted, some_of
from fpconv.core.formats import Format
from fpconv.core.gates import Unread, Verdict
from fpconv.core.stats import Stats
from fpconv.report.document import Banner, Block, Fact, Histogram, LayerChart, Section
from fpconv.report.text import layer_of

EVENTS_NOTE = (
    "Overflow counts the values too large for the format, underflow those that became zero, and "
    "subnormal those so small that they keep fewer digits. NaN and inf count those that the source "
    "already held. Error is the RMS error over the RMS value, and leaves out what overflowed. "
    "A blank is a figure that does not apply, as to integers or to a tensor that is not rounded."
)


def findings_blocks(
    gates: Sequence[Verdict], unread: Sequence[Unread], dropped: Sequence[str]
) -> list[Block]:
    """List what was dropped or not read, and what came of each gate."""
    by_reason = defaultdict(list)
    for item in unread:
        by_reason[item.reason].append(item.name)
    not_read = [f"{some_of(names)} ({reason})" for reason, names in by_reason.items()]
    passed = ", ".join(verdict.gate for verdict in gates if verdict.passed)
    failed = [f"{verdict.gate}: {verdict.cause}" for verdict in gates if not verdict.passed]
    return [
        Fact("Dropped", [some_of(dropped)] if dropped else []),
        Banner("Not read", not_read, "warning", most=4),
        Banner("Passed", [passed] if passed else [], "passed"),
        Banner("Failed", failed, "failed"),
    ]


def harm_banner(
    noun: str, what: str, counts: Mapping[str, int], gates: Iterable[Verdict]
) -> Banner:
    """Announce each tensor's count of an event that always matters, unless a gate has done so."""
    names = [name for name, count in counts.items() if count]
    is_news = names and not any(gate.tensors == names for gate in gates)
    title = f"{counted(sum(counts.values()), noun)} {what}"
    return Banner(title, [f"In {some_of(names)}"] if is_news else [], "failed")


def magnitudes_section(exponents: Mapping[int, int], formats: Sequence[Format]) -> Section:
    note = "How many of the source's values lie between each power of two and the next."
    note += " The strips show what each format makes of them." * bool(formats)
    return Section("Magnitudes", [Histogram(exponents, formats)], note)


def layer_errors_section(series: Mapping[str, Iterable[tuple[str, Stats]]]) -> Section:
    """Chart a conversion's error by layer. `series` has each tensor's name and cost, by format."""
    title = "Relative error by layer"
    errors: dict[tuple[str, str], float] = defaultdict(float)
    overflows: dict[tuple[str, str], tuple[int, float]] = {}
    for target, tensors in series.items():
        for name, stats in tensors:
            place = target, layer_of(name.rpartition(".")[0] or name)
            # The layer's worst error, as a total would hide one ruined tensor.
            errors[place] = max(errors[place], inf if stats.overflow else stats.relative_error)
            if stats.overflow:
                count, largest = overflows.get(place, (0, 0))
                overflows[place] = count + stats.overflow, max(largest, stats.max_abs)
    names = sorted({layer for _, layer in errors}, key=_natural_order)
    values = {target: [errors.get((target, name)) for name in names] for target in series}
    chart = LayerChart(title, names, values, overflows=overflows)
    note = "Each layer is shown by its worst tensor. A layer that is exact has no point."
    return Section(title, [chart] if any(errors.values()) else [], note)


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
