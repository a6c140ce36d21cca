"""What running a model showed, as data, and the verdict on it. This imports no torch."""

from dataclasses import asdict, dataclass, field
from math import inf, isfinite
from typing import Any


@dataclass(frozen=True)
class Difference:
    error: float  # ‖result − reference‖ ÷ ‖reference‖; infinite if the result is broken
    not_finite: int = 0
    top1: float | None = None  # for logits: the share of rows whose largest entry is the same
    kl: float | None = None  # and the mean KL divergence from the reference, in nats

    def to_dict(self) -> dict[str, Any]:
        return {
            "relative_error": _finite(self.error),
            "not_finite": self.not_finite,
            "top1_agreement": self.top1,
            "kl_divergence": _finite(self.kl),
        }


@dataclass(frozen=True)
class OutputCheck:
    name: str
    found: Difference
    bfloat16: Difference | None
    allowed: float
    allowed_kl: float | None = None  # an offset common to all logits can hide their error

    @property
    def diverges(self) -> bool:
        return self.allowed_kl is not None and (self.found.kl or 0) > self.allowed_kl

    @property
    def ok(self) -> bool:
        return self.found.error <= self.allowed and not self.diverges

    def to_dict(self) -> dict[str, Any]:
        beside = self.bfloat16 and self.bfloat16.to_dict()
        verdict = {"name": self.name, "ok": self.ok, "allowed_error": self.allowed}
        return verdict | self.found.to_dict() | {"bfloat16": beside, "allowed_kl": self.allowed_kl}


@dataclass(frozen=True)
class Layer:
    """A module. Its peak is the largest magnitude among its output and its 16-bit products."""

    name: str
    kind: str
    peak: float | None  # in the reference
    target_peak: float | None = None  # infinite if it is not finite
    error: float | None = None  # of its output, estimated from some of the values

    def to_dict(self) -> dict[str, Any]:
        figures = {"peak": self.peak, "target_peak": self.target_peak, "relative_error": self.error}
        named = {"name": self.name, "type": self.kind, "finite": self.target_peak != inf}
        return named | {key: _finite(value) for key, value in figures.items()}


@dataclass(frozen=True)
class Overflow:
    """An operator that made an infinity or a NaN out of finite values."""

    module: str
    kind: str
    operator: str | None


@dataclass
class ModelCheck:
    """One model on one sample."""

    name: str  # within a pipeline or a folder; else empty
    architecture: str
    sample: str = ""
    reference: str = "float32"
    format: str = ""  # what most of the model under test ran in
    kept_wide: list[str] = field(default_factory=list)  # what stayed in float32 all the same
    outputs: list[OutputCheck] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)  # in the order in which they finish
    overflow: Overflow | None = None  # the first that does harm
    harmless_overflows: list[Overflow] = field(default_factory=list)
    problem: str | None = None  # why there are no outputs to judge
    as_loaded: "ModelCheck | None" = None  # after a failure, if its loader keeps parts in float32
    graph: dict[str, Any] | None = None  # the ONNX verifier's own report
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.problem is None and all(output.ok for output in self.outputs)

    @property
    def worst(self) -> OutputCheck | None:
        """The first output that fails, as the main one comes first; or else the least exact."""
        failed = (output for output in self.outputs if not output.ok)
        return next(failed, None) or max(self.outputs, key=lambda o: o.found.error, default=None)

    def to_dict(self) -> dict[str, Any]:
        loaded = self.as_loaded and self.as_loaded.to_dict()
        return {
            "name": self.name,
            "architecture": self.architecture,
            "ok": self.ok,
            "problem": self.problem,
            "sample": self.sample,
            "reference": self.reference,
            "format": self.format,
            "kept_in_float32": self.kept_wide,
            "outputs": [output.to_dict() for output in self.outputs],
            "first_overflow": self.overflow and asdict(self.overflow),
            "harmless_overflows": list(map(asdict, self.harmless_overflows)),
            "layers": [layer.to_dict() for layer in self.layers],
            "as_loaded": loaded and {k: loaded[k] for k in ("ok", "kept_in_float32", "outputs")},
            "onnx": self.graph,
        }


def _finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None
