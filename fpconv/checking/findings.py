"""What running a model showed, as data, and the verdict on it. This imports no torch."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from math import inf, isfinite
from typing import Any

from fpconv.core.gates import TOLERANCE
from fpconv.options import Options

# By the bits of the narrowest weights: the default limits on the relative error and on the KL
# divergence. docs/check.md has the measurements that they were chosen from.
DEFAULT_LIMITS = {16: (TOLERANCE, 0.02), 8: (0.15, 0.1), 4: (0.55, 0.5)}
_BFLOAT16_SLACK = 2  # two runs in bfloat16 round differently, and neither is the worse for it
_ROUGH = 0.1  # an error that bfloat16's does not excuse


@dataclass(frozen=True)
class OutputDifference:
    """How far one output lies from the reference's."""

    error: float  # ‖result − reference‖ ÷ ‖reference‖; infinite if the result is broken
    not_finite: int = 0
    top1: float | None = None  # for logits: the share of rows whose largest entry is the same
    kl: float | None = None  # and the mean KL divergence from the reference, in nats
    kl_error: float | None = None  # the standard error of that mean
    kl_p99: float | None = None
    perplexity: float | None = None  # for a language model, on the sample
    reference_perplexity: float | None = None

    def to_dict(self) -> dict[str, Any]:
        figures = {
            "relative_error": self.error,
            "not_finite": self.not_finite,
            "top1_agreement": self.top1,
            "kl_divergence": self.kl,
            "kl_standard_error": self.kl_error,
            "kl_p99": self.kl_p99,
            "perplexity": self.perplexity,
            "reference_perplexity": self.reference_perplexity,
        }
        return {key: _finite(value) for key, value in figures.items()}


@dataclass(frozen=True)
class Tolerance:
    """How far outputs may lie from the reference."""

    error: float
    kl: float  # for logits, where an offset common to all can hide the error
    error_is_given: bool  # by the user. If not, an output no worse than bfloat16's passes too.
    kl_is_given: bool
    as_loaded: bool = False  # it need only work in its own library, and so with fused attention

    @staticmethod
    def of(options: Options, scaled_bits: Iterable[int | None] = ()) -> "Tolerance":
        """Take the user's limits, or the defaults for weights of the fewest of these bits."""
        bits = min(filter(None, scaled_bits), default=16)
        error, kl = DEFAULT_LIMITS[16 if bits >= 16 else 8 if bits >= 8 else 4]
        return Tolerance(
            error if options.tolerance is None else options.tolerance,
            kl if options.max_kl is None else options.max_kl,
            options.tolerance is not None,
            options.max_kl is not None,
        )

    def judge(
        self, name: str, found: OutputDifference, bfloat16: OutputDifference | None, noisy: bool
    ) -> "OutputCheck":
        """Set an output's limits. `noisy` says that either side ran in bfloat16."""
        allowed, is_logits = (
            self.error,
            any(each and each.kl is not None for each in (found, bfloat16)),
        )
        if self.error_is_given:
            pass
        elif is_logits and self.kl_is_given:
            allowed = inf
        elif bfloat16 and bfloat16.error < inf:
            excused = bfloat16.error * (_BFLOAT16_SLACK if noisy else 1)
            allowed = max(allowed, excused if is_logits else min(excused, _ROUGH))
        return OutputCheck(name, found, bfloat16, allowed, self.kl if is_logits else None)


@dataclass(frozen=True)
class OutputCheck:
    """One output, and the verdict on it."""

    name: str
    found: OutputDifference
    bfloat16: OutputDifference | None  # the source's own, in that format
    allowed: float
    allowed_kl: float | None = None

    @property
    def diverges(self) -> bool:
        return self.allowed_kl is not None and (self.found.kl or 0) > self.allowed_kl

    @property
    def ok(self) -> bool:
        return inf > self.found.error <= self.allowed and not self.diverges

    def to_dict(self) -> dict[str, Any]:
        beside = self.bfloat16 and self.bfloat16.to_dict()
        verdict = {"name": self.name, "ok": self.ok, "allowed_error": _finite(self.allowed)}
        return verdict | self.found.to_dict() | {"bfloat16": beside, "allowed_kl": self.allowed_kl}


@dataclass(frozen=True)
class Layer:
    """A module. Its peak is the largest magnitude among its output and its 16-bit products."""

    name: str
    kind: str
    peak: float | None  # in the reference
    target_peak: float | None = None  # infinite if it is not finite
    error: float | None = None  # of its output, estimated from some of the values
    added_error: float | None = None  # for a language model's layer: what it did not inherit

    def to_dict(self) -> dict[str, Any]:
        figures = {"peak": self.peak, "target_peak": self.target_peak}
        figures |= {"relative_error": self.error, "added_error": self.added_error}
        named = {"name": self.name, "type": self.kind, "finite": self.target_peak != inf}
        return named | {key: _finite(value) for key, value in figures.items()}


@dataclass(frozen=True)
class Overflow:
    """An operator that made an infinity or a NaN out of finite values."""

    module: str
    kind: str
    operator: str | None


@dataclass(frozen=True)
class Generation:
    """How each model goes on from a prompt, always taking its likeliest token."""

    prompt: str
    reference: str
    tested: str


@dataclass(frozen=True)
class PlainLoad:
    """What came of loading a model as its users will, and calling what they call."""

    calls: str  # as in "from_pretrained, then generate"
    skipped: str | None = None  # why it was not tried
    failure: str | None = None


@dataclass
class ModelCheck:
    """One model on one sample."""

    name: str  # within a pipeline, a folder or several candidates; else empty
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
    scores_peak: float | None = None  # in fused attention, if they are past the format's range
    plain_load: PlainLoad | None = None
    generation: Generation | None = None
    graph: dict[str, Any] | None = None  # the ONNX verifier's own report
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        is_usable = not (self.problem or (self.plain_load and self.plain_load.failure))
        return is_usable and all(output.ok for output in self.outputs)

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
        if output.ok and self.plain_load:
            return f"{self.plain_load.calls}: {self.plain_load.failure}"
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
            "attention_scores_peak": self.scores_peak,
            "plain_load": self.plain_load and asdict(self.plain_load),
            "generation": self.generation and asdict(self.generation),
            "onnx": self.graph,
        }


def _finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None
