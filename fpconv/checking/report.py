"""The result of a check."""

from dataclasses import dataclass, field
from math import inf
from typing import Any

from fpconv.core.errors import counted, some_of
from fpconv.core.gates import SCHEMA, Verdict, enforce
from fpconv.inference.findings import ModelCheck
from fpconv.report.document import Document
from fpconv.report.result import Documented


@dataclass(repr=False)
class CheckReport(Documented):
    """`models` has an entry for each model of the source and each sample that it was run on."""

    source: str
    other: str | None
    target: str | None
    tolerance: float
    tolerance_given: bool
    models: list[ModelCheck]
    advice: list[str] = field(default_factory=list)
    command: str | None = None  # the one that the advice ends in
    files_not_run: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(model.ok for model in self.models)

    @property
    def warnings(self) -> list[str]:
        found = (_about(model, text) for model in self.models for text in model.warnings)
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
        return f"{self.other or self.source}: {_about(failed[0], cause_of(failed[0]))}{more}"

    @property
    def verdict(self) -> Verdict:
        return Verdict("--check", [], self.failure, self.command and f"try `{self.command}`")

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
            "tolerance": self.tolerance,
            "tolerance_given": self.tolerance_given,
            "models": [model.to_dict() for model in self.models],
            "advice": self.advice,
            "suggested_command": self.command,
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        return f"<CheckReport: {self.failure or f'{self.other or self.source} passes'}>"


def cause_of(model: ModelCheck) -> str:
    """Why a model failed."""
    output = model.worst
    if model.problem or output is None:
        return str(model.problem)
    if output.found.not_finite:
        what = "is not finite"
    elif output.found.error == inf:
        what = "is missing, broken or of another shape"
    elif output.diverges:
        what = f"has a KL divergence of {output.found.kl:.3g}, over {output.allowed_kl:g},"
    else:
        what = f"is off by {output.found.error:.2e}"
    where = f", as {model.overflow.module} overflows" if model.overflow else ""
    name = output.name if output.name.startswith("output") else f"output {output.name!r}"
    return f"{name} {what} in {model.format}{where}"


def _about(model: ModelCheck, text: str) -> str:
    return f"{model.name}: {text}" if model.name else text
