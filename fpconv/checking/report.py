"""The result of a check."""

from dataclasses import dataclass, field
from typing import Any

from fpconv.checking.findings import ModelCheck, Tolerance
from fpconv.core.errors import counted, some_of
from fpconv.core.gates import SCHEMA, Verdict, enforce
from fpconv.report.document import Document
from fpconv.report.result import Documented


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
        return f"{self.other or self.source}: {failed[0].about(failed[0].cause)}{more}"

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
            "tolerance_given": self.tolerance.is_given,
            "models": [model.to_dict() for model in self.models],
            "advice": self.advice,
            "suggested_command": self.command,
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        return f"<CheckReport: {self.failure or f'{self.other or self.source} passes'}>"
