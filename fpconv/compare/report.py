"""The result of `fpconv diff`, as data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any

from fpconv.core.gates import SCHEMA, Unread, Verdict, enforce, findings_to_dict, unread_cause
from fpconv.core.stats import Norm
from fpconv.report.document import Document
from fpconv.report.result import Documented

_COUNTS = ("elements", "different", "new_nan", "new_inf", "incomparable")


@dataclass(slots=True)
class Difference:
    """How B's values differ from A's. The norms are over places where both are finite."""

    elements: int = 0
    different: int = 0
    new_nan: int = 0
    new_inf: int = 0
    incomparable: int = 0  # differences with no size: a side is not finite, or not a number at all
    is_rounding: bool = True  # B is A, rounded to nearest even in B's format
    value_norm: Norm = field(default=Norm(), repr=False)
    error_norm: Norm = field(default=Norm(), repr=False)

    @property
    def max_abs_error(self) -> float:
        return self.error_norm.peak

    @property
    def relative_error(self) -> float:
        """The error's norm over A's, which is infinite where A is all zeros and B is not."""
        return (
            inf
            if self.error_norm.peak and not self.value_norm.peak
            else self.error_norm.over(self.value_norm)
        )

    @staticmethod
    def total(parts: Iterable["Difference"]) -> "Difference":
        parts = list(parts)
        return Difference(
            **{name: sum(getattr(part, name) for part in parts) for name in _COUNTS},
            is_rounding=all(part.is_rounding for part in parts),
            value_norm=Norm.joined(part.value_norm for part in parts),
            error_norm=Norm.joined(part.error_norm for part in parts),
        )

    def to_dict(self) -> dict[str, Any]:
        errors = {"max_abs_error": self.max_abs_error, "relative_error": self.relative_error}
        return (
            {name: getattr(self, name) for name in _COUNTS}
            | {name: value if isfinite(value) else None for name, value in errors.items()}
            | {"is_rounding": self.is_rounding}
        )


@dataclass(slots=True)
class TensorDiff:
    name: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    formats: tuple[str, str]
    is_float: bool
    mismatch: str | None = None  # why the values could not be compared
    scaled: bool = False  # in B
    difference: Difference = field(default_factory=Difference)

    def to_dict(self) -> dict[str, Any]:
        unknown = {"max_abs_error": None, "relative_error": None, "is_rounding": False}
        return {
            "name": self.name,
            "shape_a": list(self.shapes[0]),
            "shape_b": list(self.shapes[1]),
            "format_a": self.formats[0],
            "format_b": self.formats[1],
            "mismatch": self.mismatch,
            **self.difference.to_dict(),
            **(unknown if self.mismatch else {}),
        }


@dataclass
class DiffReport(Documented):
    """The result of a diff. `to_dict()` is what `--json` prints, and `print` gives its text."""

    a: str
    b: str
    tensors: list[TensorDiff] = field(repr=False)
    only_in_a: list[str]
    only_in_b: list[str]
    warnings: list[str]
    gates: list[Verdict] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    uncompared: list[Unread] = field(default_factory=list)  # on both sides, and not the same bytes
    half_read: list[str] = field(default_factory=list)  # on both sides, but read on only one
    dropped: list[str] = field(default_factory=list)
    index_faults: list[str] = field(default_factory=list)  # B's, which loaders go by
    rescaled: int = 0  # tensors that were compared after their recorded shifts

    @property
    def totals(self) -> Difference:
        """All the counts, with the error of the float tensors: large integers would drown it."""
        whole = Difference.total(tensor.difference for tensor in self.tensors)
        floats = Difference.total(tensor.difference for tensor in self.tensors if tensor.is_float)
        whole.value_norm, whole.error_norm = floats.value_norm, floats.error_norm
        whole.is_rounding &= not any(tensor.mismatch for tensor in self.tensors)
        return whole

    @property
    def is_rounding(self) -> bool:
        return self.totals.is_rounding and not (self.only_in_a or self.only_in_b or self.half_read)

    def document(self) -> Document:
        from fpconv.compare.document import diff_document

        return diff_document(self)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "a": self.a,
            "b": self.b,
            "warnings": self.warnings,
            **findings_to_dict(self.gates, self.unread, self.dropped),
            "is_rounding": self.is_rounding,
            "totals": self.totals.to_dict(),
            "tensors": [tensor.to_dict() for tensor in self.tensors],
            "only_in_a": self.only_in_a,
            "only_in_b": self.only_in_b,
        }

    def enforce(self, tolerance: float) -> None:
        """Raise GateError unless B holds what A does, to within this relative error."""
        faults = {
            "is on one side only": self.only_in_a + self.only_in_b,
            "was not read on one side": self.half_read,
            "does not match in shape or kind": [t.name for t in self.tensors if t.mismatch],
            "differs in NaN, infinity or exact data": [
                t.name for t in self.tensors if t.difference.incomparable
            ],
            f"is off by more than {tolerance:g}": [
                t.name for t in self.tensors if t.difference.relative_error > tolerance
            ],
        }
        failing = [name for names in faults.values() for name in names]
        causes = (
            f"{names[0]} {fault}" + (f" (and {len(names) - 1:,} more)" if names[1:] else "")
            for fault, names in faults.items()
            if names
        )
        cause = next(causes, None) or unread_cause(self.uncompared)
        cause = cause or next(iter(self.index_faults), None)
        self.gates = [Verdict(f"--tolerance {tolerance:g}", list(dict.fromkeys(failing)), cause)]
        enforce(self.gates, self, f"{self.b}, against {self.a}")
