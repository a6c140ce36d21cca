"""What calibration and a size budget did, as data and as part of a cast's report."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fpconv.checking.findings import OutputDifference
from fpconv.core.errors import counted, some_of
from fpconv.report.document import Block, Curve, Detail, Fact, Section
from fpconv.report.text import figure, shortened, size


class Allotment(NamedTuple):
    """The format that a budget gave one tensor."""

    name: str
    format: str
    bytes: int
    kl: float  # that it is estimated to add


@dataclass
class FitReport:
    limit: int
    bytes: int  # of the files of weights
    allotments: list[Allotment]
    curve: list[tuple[int, float]]  # the least KL that is estimated for each size

    def to_dict(self) -> dict[str, Any]:
        return {
            "limit": self.limit,
            "bytes": self.bytes,
            "tensors": [allotment._asdict() for allotment in self.allotments],
            "curve": [{"bytes": count, "kl": kl} for count, kl in self.curve],
        }

    def describe(self) -> Iterator[str]:
        yield f"{size(self.bytes)} of the {size(self.limit)} allowed"
        by_format, parents = defaultdict(list), defaultdict(set)
        for allotment in self.allotments:
            by_format[allotment.format].append(allotment)
            parent, last = _last_names(allotment.name)
            parents[last].add(parent)
        for name, own in sorted(by_format.items(), key=lambda item: -len(item[1])):
            kinds = defaultdict[str, int](int)
            for allotment in own:
                parent, last = _last_names(allotment.name)
                kinds[f"{parent}.{last}" if len(parents[last]) > 1 else last] += 1
            ranked = sorted(kinds.items(), key=lambda item: -item[1])
            what = some_of((f"{count:,} {kind}" for kind, count in ranked), 4)
            yield f"{name}, {size(sum(allotment.bytes for allotment in own))}: {what}"
        if (rest := self.bytes - sum(each.bytes for each in self.allotments)) > self.bytes / 100:
            yield f"and {size(rest)} that had no choice"


def _last_names(name: str) -> tuple[str, str]:
    """Name a weight's module and its parent, leaving out the numbers of layers and experts."""
    words = [word for word in name.removesuffix(".weight").split(".") if not word.isdigit()]
    *_, parent, last = "", "", *words
    return parent, last


@dataclass
class CalibrationReport:
    text: str  # what it was calibrated on
    tokens: int
    held_out: str  # what `before` and `after` were measured on
    held_out_tokens: int
    before: OutputDifference  # the same formats, rounded plainly
    after: OutputDifference
    matrices: int  # that were calibrated
    plain: dict[str, str]  # each of the others, and why
    folded: list[str]  # the tensors whose channels were scaled
    fit: FitReport | None = None

    def to_dict(self) -> dict[str, Any]:
        sides = {"before": self.before.to_dict(), "after": self.after.to_dict()}
        return vars(self) | sides | {"fit": self.fit and self.fit.to_dict()}

    def blocks(self) -> Iterator[Block]:
        matrices = f"{self.matrices:,} matri{'x' if self.matrices == 1 else 'ces'}"
        lines = [f"{matrices}, on {counted(self.tokens, 'token')} of {self.text}"]
        if self.folded:
            lines.append(
                f"{counted(len(self.folded), 'tensor')} traded scales between channels, "
                "so the source's LoRA adapters do not fit; --no-scale-search avoids that"
            )
        yield Fact("Calibrated", lines)
        change = f"{figure(self.before.kl)} with plain rounding → {figure(self.after.kl)}"
        yield Fact(
            "KL", [change, f"on {counted(self.held_out_tokens, 'token')} of {self.held_out}"]
        )
        by_reason = defaultdict(list)
        for name, reason in self.plain.items():
            by_reason[reason].append(name)
        short = [
            f"{some_of([shortened(first, 56), *others], 1)} ({reason})"
            for reason, (first, *others) in by_reason.items()
        ]
        in_full = [f"{', '.join(names)} ({reason})" for reason, names in by_reason.items()]
        yield Fact("Plain", short, in_full=in_full)
        if fit := self.fit:
            yield Fact("Fit", list(fit.describe()))
            yield Detail(lambda: [self._chart(fit)])

    def _chart(self, fit: FitReport) -> Section:
        measured = {"this output, measured": (fit.bytes, self.after.kl or 0.0)}
        curve = Curve("KL divergence against size", "the best mix, estimated", fit.curve, measured)
        note = (
            "The mean KL divergence from the source's predictions, in nats, that each size would "
            "allow. The curve is an estimate from gradients, on other text than the point."
        )
        return Section("What size buys", [curve], note)
