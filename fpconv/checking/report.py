"""The result of a check."""

from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from fpconv.checking.findings import ModelCheck, OutputDifference, Tolerance
from fpconv.core.errors import counted, some_of
from fpconv.core.gates import SCHEMA, Verdict, enforce
from fpconv.report.document import Document
from fpconv.report.result import Documented


@dataclass(frozen=True)
class Ranked:
    """One of several models that were judged against a source."""

    name: str
    size: int  # of its weights, in bytes
    ok: bool
    difference: OutputDifference | None  # of its worst output
    beaten_by: str | None = None  # a candidate that is no larger, and closer to the source

    @property
    def distance(self) -> float:
        found = self.difference
        return inf if found is None else found.error if found.kl is None else found.kl

    def to_dict(self) -> dict[str, Any]:
        verdict = {"name": self.name, "size": self.size, "ok": self.ok, "beaten_by": self.beaten_by}
        return verdict | (self.difference or OutputDifference(inf)).to_dict()


@dataclass(repr=False)
class CheckReport(Documented):
    """What a check found. `models` has an entry for each model and each sample that it ran on."""

    source: str
    other: str | None
    target: str | None
    tolerance: Tolerance
    models: list[ModelCheck]
    advice: list[str] = field(default_factory=list)
    command: str | None = None  # the one that the advice ends in
    way_out: str | None = None  # for a failure that no command mends
    files_not_run: list[str] = field(default_factory=list)
    ranking: list[Ranked] = field(default_factory=list)  # if there are several, smallest first
    source_size: int | None = None  # beside a ranking

    def rank(
        self, source_size: int, sizes: list[tuple[str, int]], checks: list[list[ModelCheck]]
    ) -> None:
        """Order the candidates that `sizes` names, and name each one's checks after it."""
        unranked = []
        for (name, size), own in zip(sizes, checks, strict=True):
            worst = [check.worst.found if check.worst else None for check in own]
            each = [Ranked(name, size, all(c.ok for c in own), found) for found in worst]
            unranked.append(max(each, key=lambda candidate: candidate.distance))
            for check in own:
                check.name = f"{name.rstrip('/')}/{check.name}" if check.name else name
        self.source_size = source_size
        for candidate in sorted(unranked, key=lambda each: (each.size, each.distance)):
            closer = (c for c in self.ranking if c.ok and c.distance < candidate.distance)
            best = min(closer, key=lambda each: each.distance, default=None)
            self.ranking.append(replace(candidate, beaten_by=best.name if best else None))

    @property
    def ok(self) -> bool:
        return all(model.ok for model in self.models)

    @property
    def warnings(self) -> list[str]:
        found = (model.about(text) for model in self.models for text in model.warnings)
        files = some_of(self.files_not_run)
        not_run = [f"unchecked, as they are no part of what was run: {files}"] if files else []
        return [*dict.fromkeys(found), *not_run]

    @property
    def failure(self) -> str | None:
        """Why it failed, in one line."""
        failed = [model for model in self.models if not model.ok]
        if not failed:
            return None
        more = f", and {counted(len(failed) - 1, 'more check')} failed" if failed[1:] else ""
        whose = "" if self.ranking else f"{self.other or self.source}: "
        return f"{whose}{failed[0].about(failed[0].cause)}{more}"

    @property
    def verdict(self) -> Verdict:
        way_out = f"try `{self.command}`" if self.command else self.way_out
        return Verdict("--check", [], self.failure, way_out)

    def enforce(self) -> None:
        """Raise GateError unless it passed."""
        enforce([self.verdict], self)

    def document(self) -> Document:
        from fpconv.checking.document import check_document

        return check_document(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "command": "check",
            "source": self.source,
            "other": self.other,
            "target": self.target,
            "ok": self.ok,
            "failure": self.failure,
            "tolerance": self.tolerance.error,
            "tolerance_given": self.tolerance.error_is_given,
            "models": [model.to_dict() for model in self.models],
            "ranking": [candidate.to_dict() for candidate in self.ranking],
            "advice": self.advice,
            "suggested_command": self.command,
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        return f"<CheckReport: {self.failure or f'{self.other or self.source} passes'}>"
