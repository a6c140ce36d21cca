"""What running a model showed, as data, and the verdict on it. This imports no torch."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from math import inf, isfinite
from typing import Any

from fpconv.core.gates import TOLERANCE
from fpconv.options import Options

# The error and the KL divergence. Weights that lost their scales give an error over 0.7.
_LIMITS_8_BITS, _LIMITS_4_BITS = (0.15, 0.15), (0.55, 1.0)


@dataclass(frozen=True)
class Tolerance:
    """How far outputs may lie from the reference."""

    error: float = TOLERANCE
    kl: float | None = None  # for logits
    is_given: bool = False  # by the user. If not, an output no worse than bfloat16's passes too.

    @staticmethod
    def of(options: Options, scaled_bits: Iterable[int | None] = ()) -> "Tolerance":
        """Take the user's limit, or the default for weights scaled to the fewest of these bits."""
        if options.tolerance is not None:
            return Tolerance(options.tolerance, is_given=True)
        bits = min(filter(None, scaled_bits), default=None)
        if bits is None:
            return Tolerance()
        return Tolerance(*(_LIMITS_8_BITS if bits >= 8 else _LIMITS_4_BITS))


@dataclass(frozen=True)
class OutputDifference:
    """How far one output lies from the reference's."""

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
    """One output, and the verdict on it."""

    name: str
    found: OutputDifference
    bfloat16: OutputDifference | None  # the source's own, in that format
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

    @property
    def cause(self) -> str:
        """Why it failed."""
        output = self.worst
        if self.problem or output is None:
            return str(self.problem)
        if output.found.not_finite:
            what = "is not finite"
        elif output.found.error == inf:
            what = "is missing, broken or of another shape"
        elif output.diverges:
            what = f"has a KL divergence of {output.found.kl:.3g}, over {output.allowed_kl:g},"
        else:
            what = f"is off by {output.found.error:.2e}"
        where = f", as {self.overflow.module} overflows" if self.overflow else ""
        name = output.name if output.name.startswith("output") else f"output {output.name!r}"
        return f"{name} {what} in {self.format}{where}"

    def about(self, text: str) -> str:
        """Put its name before a remark, if it is one of several."""
        return f"{self.name}: {text}" if self.name else text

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
