"""Gates: the conditions of `--fail-on`, `--keep-on` and `--tolerance`, and what came of each."""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from glob import escape
from math import inf
from typing import Any, NamedTuple

from fpconv.core.errors import GateError, UsageError, check_choice, counted, shell_words, some_of
from fpconv.core.reasons import Kind, Reason
from fpconv.core.stats import EVENTS, Stats

TOLERANCE = 0.01  # the relative error that a model's outputs may have by default
SCHEMA = 1  # the version of every command's JSON

Named = Iterable[tuple[str, Stats]]

_SPELLING = re.compile(r"(?P<event>\w+)\s*(>\s*(?P<limit>\d*\.?\d+(e-?\d{1,2})?)\s*(?P<share>%)?)?")
_VERBS = {
    "nan": ("is NaN", "are NaN"),
    "inf": ("is infinite", "are infinite"),
    "overflow": ("overflows", "overflow"),
    "underflow": ("underflows to zero", "underflow to zero"),
    "subnormal": ("becomes subnormal", "become subnormal"),
    "inexact": ("changes", "change"),
}


class Unread(NamedTuple):
    """Something that holds floats, or may, and that was not read. No gate passes over it."""

    name: str
    reason: str
    left_out: bool = False  # it is in no output either, so a cast's gates need not mind it


class Verdict(NamedTuple):
    """What came of one gate."""

    gate: str  # as its flag is typed
    tensors: list[str]  # those that fail it
    cause: str | None = None  # None if it passed
    way_out: str | None = None

    @property
    def passed(self) -> bool:
        return self.cause is None

    def to_dict(self) -> dict[str, Any]:
        return {
            "gate": self.gate,
            "passed": self.passed,
            "tensors": self.tensors,
            "cause": self.cause,
        }


class Gate(NamedTuple):
    """A count is of all the tensors. A share is of each, so that no large one hides a small one."""

    event: str
    limit: Fraction = Fraction(0)
    is_share: bool = False  # the limit is a percentage

    @staticmethod
    def parse(text: str) -> "Gate":
        parts = _SPELLING.fullmatch(text.strip().lower())
        if parts:
            check_choice("event", parts["event"], EVENTS)
        limit = Fraction(parts["limit"] or 0) if parts else None
        if not parts or limit is None or (limit >= 100 if parts["share"] else limit % 1):
            raise UsageError(
                f"cannot read the condition {text!r}; give an event, perhaps with a count or a "
                "share under 100%, like overflow, 'nan>10' or 'underflow>0.1%'"
            )
        return Gate(parts["event"], limit, bool(parts["share"] and limit))

    def __str__(self) -> str:
        limit = f">{float(self.limit):.12g}{'%' * self.is_share}"
        return self.event + (limit if self.limit else "")

    @property
    def is_about_source(self) -> bool:
        """Its event can lie in what is only copied, too."""
        return self.event in ("nan", "inf")

    def is_met(self, stats: Stats) -> bool:
        count: int = getattr(stats, self.event)
        return count > 0 and count > (
            self.limit * stats.elements / 100 if self.is_share else self.limit
        )

    def judge(self, named: Named, unread: Sequence[Unread] = (), when: str = "") -> Verdict:
        found = [(name, stats) for name, stats in named if getattr(stats, self.event)]
        if self.is_share:
            found = [(name, stats) for name, stats in found if self.is_met(stats)]
        count = sum(getattr(stats, self.event) for _, stats in found)
        flag, names = f"--fail-on {shell_words(str(self))}", [name for name, _ in found]
        if count <= (0 if self.is_share else self.limit):
            return Verdict(flag, [], unread_cause(unread))
        one, many = _VERBS[self.event]
        what = f"{counted(count, 'value')} {one if count == 1 else many}"
        if self.is_share:
            most = max(getattr(stats, self.event) / stats.elements for _, stats in found)
            what = f"{'up to ' * (len(found) > 1)}{100 * most:.3g}% of the values {many}"
        return Verdict(flag, names, f"{what} in {some_of(names)}{when}")


def unread_cause(unread: Sequence[Unread]) -> str | None:
    if not unread:
        return None
    drops = shell_words(*(word for item in unread[:3] for word in ("--drop", escape(item.name))))
    them, were = ("it", "was") if len(unread) == 1 else ("them", "were")
    return (
        f"{some_of(item.name for item in unread)} {were} not read ({unread[0].reason}); "
        f"to go on without {them}, add {drops}{' and so on' * (len(unread) > 3)}"
    )


def within(tolerance: float, named: Named) -> Verdict:
    """Relative errors leave out what overflowed, which is past any tolerance."""
    errors = {name: inf if stats.overflow else stats.relative_error for name, stats in named}
    names = sorted((n for n in errors if errors[n] > tolerance), key=lambda name: -errors[name])
    cause = None
    if names:
        worst = errors[names[0]]
        what = "values overflow" if worst == inf else f"the relative error is {worst:.3g}"
        others = f", and {counted(len(names) - 1, 'more tensor')} fail too" if names[1:] else ""
        cause = f"{what} in {names[0]}{others}"
    return Verdict(f"--tolerance {tolerance:g}", names, cause)


def keep_reason(keep_on: Sequence[Gate], stats: Stats) -> Reason | None:
    """Say why `--keep-on` keeps a tensor whose cast would cost `stats`, if it does."""
    met = (gate for gate in keep_on if gate.is_met(stats))
    return next((Reason(Kind.RANGE, f"--keep-on {gate}") for gate in met), None)


def enforce(
    verdicts: Sequence[Verdict], report: object, where: str | None = None, *, writes: bool = False
) -> None:
    """Raise GateError, with `report` as its evidence, if any verdict failed. Nothing else does.

    With `where`, the message names it and each gate. Without, each cause must name its own file.
    `writes` says that the job had an output, which it now will not write.
    """
    if failed := [verdict for verdict in verdicts if not verdict.passed][:3]:
        causes = [f"{v.gate} failed: {v.cause}" if where else str(v.cause) for v in failed]
        ways_out = dict.fromkeys(verdict.way_out for verdict in failed if verdict.way_out)
        message = "; ".join([*causes, *["nothing was written"] * writes, *ways_out])
        raise GateError(f"{where}: {message}" if where else message, report)


def findings_to_dict(
    gates: Sequence[Verdict], unread: Sequence[Unread], dropped: Sequence[str]
) -> dict[str, Any]:
    """Build the keys that every command's JSON has."""
    return {
        "gates": [verdict.to_dict() for verdict in gates],
        "unread": [{"name": item.name, "reason": item.reason} for item in unread],
        **({"dropped": list(dropped)} if dropped else {}),
    }
