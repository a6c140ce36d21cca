"""The result of `fpconv stats`, as data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import isfinite, sqrt
from operator import attrgetter
from typing import Any, NamedTuple

from fpconv.arrays.dtypes import stored_as
from fpconv.core.errors import UsageError, did_you_mean
from fpconv.core.formats import Format, get_format
from fpconv.core.gates import SCHEMA, Unread, Verdict, findings_to_dict
from fpconv.core.schemes import ALL_SCHEMES, get_target
from fpconv.core.stats import Stats
from fpconv.kernels.profile import Profile
from fpconv.report.document import Document
from fpconv.report.result import Documented
from fpconv.survey.columns import SORT_COLUMNS


@dataclass(slots=True)
class TensorStats:
    """One tensor, or the total of many. `costs` is by format, and empty if there are no floats."""

    name: str
    shape: tuple[int, ...]
    source: str
    parameters: int
    size: int
    profile: Profile
    costs: dict[str, Stats]
    sparse: bool = False
    kept_in: dict[str, str] = field(default_factory=dict)  # by target, why a cast would keep it
    sizes: dict[str, int] = field(default_factory=dict)  # in each scheme, with its scales

    def spread_error(self, target: str) -> float | None:
        """The root-mean-square error over the values' standard deviation."""
        if not self.profile.std or target not in self.costs:
            return None
        cost = self.costs[target]
        peak, squares = cost.error_norm.peak, cost.error_norm.squares
        ratio = (
            peak / self.profile.std * sqrt(squares / max(self.profile.finite - cost.overflow, 1))
        )
        return ratio if isfinite(ratio) else None

    def size_as(self, target: str) -> int:
        if target in ALL_SCHEMES:
            return self.sizes.get(target, self.size)
        return -(-self.parameters * _stored_bits(target) // 8) if self.costs else self.size

    def place(self, index: int | None) -> list[int] | None:
        """Turn an index in C order into coordinates, or for a sparse tensor its one position."""
        if index is None:
            return None
        place = []
        for extent in (index + 1,) if self.sparse else reversed(self.shape):
            index, coordinate = divmod(index, extent)
            place.append(coordinate)
        return place[::-1]

    def figures(self) -> dict[str, Any]:
        profile = self.profile
        moments = {
            "min": profile.low,
            "max": profile.high,
            "mean": profile.mean,
            "std": profile.std,
        }
        return {
            "parameters": self.parameters,
            "bytes": self.size,
            "elements": profile.elements,
            "nan": profile.nan,
            "inf": profile.inf,
            "zeros": profile.zeros,
            "max_abs": profile.max_abs,
            **(moments if profile.finite else dict.fromkeys(moments)),
        }

    def cost_figures(self, target: str) -> dict[str, Any]:
        cost = self.costs.get(target) or Stats()
        return cost.to_dict() | {
            "spread_error": self.spread_error(target),
            "bytes": self.size_as(target),
        }

    def to_dict(self, targets: list[str]) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": list(self.shape),
            "from": self.source,
            **self.figures(),
            "first_nan": self.place(self.profile.first_nan),
            "first_inf": self.place(self.profile.first_inf),
            "as": {target: self.cost_figures(target) for target in targets},
        }


@cache
def _stored_bits(target: str) -> int:
    return stored_as(get_format(target)).bits


class Candidate(NamedTuple):
    """One target that was tried. Its figures are of the tensors that a cast would narrow."""

    target: str
    verdict: str  # "chosen", or in a few words why not
    size: int  # of the output, in bytes
    cost: Stats
    spread_error: float  # the worst tensor's


class Advice(NamedTuple):
    """Which cast to make."""

    line: str  # the choice, its reason and its saving; or why no cast is worth making
    candidates: Sequence[Candidate] = ()  # the best first
    steps: Sequence[tuple[str, str | None]] = ()  # what else to know, each perhaps with a command
    target: str | None = None
    command: str | None = None  # None too for a source with no name


@dataclass
class StatsReport(Documented):
    """The result of `stats`. `to_dict()` is what `--json` prints, and `print` gives its text."""

    source: str
    targets: list[str]
    tensors: list[TensorStats] = field(repr=False)
    exponents: dict[int, int] = field(repr=False)  # how many values lie in [2^e, 2^(e+1))
    warnings: list[str]
    decision: Advice = field(default=Advice(""), repr=False)
    gates: list[Verdict] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    sorted_by: str | None = None

    @cached_property
    def totals(self) -> TensorStats:
        floats = [tensor for tensor in self.tensors if tensor.costs]
        return TensorStats(
            "",
            (),
            "",
            sum(tensor.parameters for tensor in self.tensors),
            sum(tensor.size for tensor in self.tensors),
            Profile.total(tensor.profile for tensor in self.tensors if tensor.profile.elements),
            {to: Stats.total(tensor.costs[to] for tensor in floats) for to in self.targets},
        )

    @property
    def advice(self) -> list[str]:
        """The line that decides, what else bears on it, and last the command, if there is one."""
        line, _, steps, _, command = self.decision
        points = (f"{text} `{other}`" if other else text for text, other in steps)
        return [line, *points, *filter(None, [command])]

    @property
    def command(self) -> str | None:
        """The command that makes the advised cast."""
        return self.decision.command

    @property
    def choice(self) -> str | None:
        """The name of the format or scheme to cast to, or None if no cast is worth making."""
        return self.decision.target

    @property
    def plain_targets(self) -> list[Format]:
        """The targets that are no schemes, whose range moves with each scale."""
        return [get_format(to) for to in self.targets if to not in ALL_SCHEMES]

    def size_as(self, target: str) -> int:
        return sum(tensor.size_as(target) for tensor in self.tensors)

    def formats(self) -> dict[str, dict[str, int]]:
        """Tensors, parameters and bytes of each type, the largest first."""
        counts: dict[str, dict[str, int]] = {}
        for tensor in self.tensors:
            entry = counts.setdefault(tensor.source, {"tensors": 0, "parameters": 0, "bytes": 0})
            entry["tensors"] += 1
            entry["parameters"] += tensor.parameters
            entry["bytes"] += tensor.size
        return dict(sorted(counts.items(), key=lambda item: -item[1]["bytes"]))

    def document(self, top: int = 5) -> Document:
        from fpconv.survey.document import stats_document

        return stats_document(self, top)

    def to_dict(self) -> dict[str, Any]:
        costs = {
            to: self.totals.cost_figures(to) | {"bytes": self.size_as(to)} for to in self.targets
        }
        totals = {"tensors": len(self.tensors), **self.totals.figures()}
        return {
            "schema": SCHEMA,
            "source": self.source,
            "warnings": self.warnings,
            **findings_to_dict(self.gates, self.unread, self.dropped),
            "totals": totals | {"formats": self.formats(), "as": costs},
            "exponents": {str(power): count for power, count in sorted(self.exponents.items())},
            "tensors": [tensor.to_dict(self.targets) for tensor in self.tensors],
            "choice": self.choice,
            "advice": self.advice,
        }


def sort_column(column: str) -> tuple[str, str]:
    """Parse --sort into a format, if it has one as in `fp16:overflow`, and a column."""
    prefix, _, name = column.lower().replace("-", "_").rpartition(":")
    name = _ALIASES.get(name, name)
    if name not in SORT_COLUMNS:
        raise UsageError(
            f"cannot sort by {column!r}{did_you_mean(name, SORT_COLUMNS)}; "
            f"choose from {', '.join(SORT_COLUMNS)}"
        )
    return prefix, name


def sort_key(column: str, targets: list[str]) -> Callable[[TensorStats], Any]:
    """Make the key for --sort: largest first, but names and minima ascend."""
    prefix, name = sort_column(column)
    chosen = [get_target(prefix).name] if prefix else targets
    if chosen[0] not in targets:
        raise UsageError(f"cannot sort by {column!r}; add --to {prefix}")
    if name in ("name", "from"):
        return attrgetter("name" if name == "name" else "source")

    def key(tensor: TensorStats) -> tuple[bool, float]:
        own = tensor.figures()
        values = [own[name]] if name in own else [tensor.cost_figures(to)[name] for to in chosen]
        value = max((value for value in values if value is not None), default=None)
        return value is None, (value or 0) * (1 if name == "min" else -1)

    return key


_ALIASES = {
    "error": "relative_error",
    "spread": "spread_error",
    "size": "bytes",
    "format": "from",
    "tensor": "name",
}
