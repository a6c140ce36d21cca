"""What became of a graph, as data."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from math import isfinite
from typing import Any

from fpconv.core.gates import Verdict
from fpconv.stream.report import TensorReport

# Why a model was not verified, where that is no fault.
NOT_ASKED = "--no-verify"
NOTHING_CHANGED = "nothing changed"
EXACT = "widening is exact"


@dataclass(frozen=True)
class KeptNode:
    name: str
    op: str
    why: str


@dataclass(frozen=True)
class StandIn:
    """A constant that was replaced by one in range that does the same job."""

    name: str
    why: str  # "mask" or "epsilon"
    before: float
    after: float


@dataclass
class GraphReport:
    """What became of a graph.

    `nodes` and `weights` count those that were not of the target type, and weights by the value.
    """

    file: str
    target: str
    engine: str | None  # None if the model was only compared
    nodes: int = 0
    nodes_converted: int = 0
    weights: int = 0
    weights_converted: int = 0
    casts_added: int = 0
    converted_io: list[str] = field(default_factory=list)  # inputs and outputs
    kept: list[KeptNode] = field(default_factory=list)
    kept_weights: dict[str, int] = field(default_factory=dict)  # tensors by reason, if not small
    unverified: str | None = None  # why
    inputs: str | None = None  # "given" or "made up"
    tolerance: float = 0.0
    runs: int = 0
    # Infinite for NaN, infinity or another shape. None if there is nothing to compare.
    errors: dict[str, float | None] = field(default_factory=dict)
    loads_on_cpu: bool | None = None  # in onnxruntime; None if that was not tried
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)  # for each sample
    parts: int = 1  # a graph with thousands of weights is run in several
    branches: dict[str, bool] = field(default_factory=dict)  # whether each body ran
    as_logits: list[str] = field(default_factory=list)  # outputs compared before their Sigmoid
    peaks: dict[str, float] = field(default_factory=dict)  # the largest activations
    constants: list[StandIn] = field(default_factory=list)
    scaled_norms: int = 0  # whose input is multiplied by a power of two
    shifts: dict[str, int] = field(default_factory=dict)  # powers of two, by weight
    rescale_may_help: bool = False  # it was not tried, and a stream is kept

    @property
    def verified(self) -> bool:
        errors = [error for error in self.errors.values() if error is not None]
        return self.unverified is None and all(error <= self.tolerance for error in errors)

    def kept_by_reason(self) -> list[tuple[str, Counter[str]]]:
        """Count the operators kept for each reason, the commonest reason first."""
        reasons: dict[str, Counter[str]] = {}
        for node in self.kept:
            reasons.setdefault(node.why, Counter())[node.op] += 1
        return sorted(reasons.items(), key=lambda item: -item[1].total())

    def to_dict(self) -> dict[str, Any]:
        facts = asdict(self)
        outputs = [
            {
                "name": name,
                "relative_error": error if error is not None and isfinite(error) else None,
                "ok": None if error is None else error <= self.tolerance,
            }
            for name, error in facts.pop("errors").items()
        ]
        return facts | {"verified": self.verified, "outputs": outputs}


@dataclass
class GraphCast:
    """What the cast of one ONNX model did. If a verdict failed, nothing was written."""

    graph: GraphReport
    tensors: list[TensorReport]
    warnings: list[str]
    bytes_in: int
    bytes_out: int
    exponents: dict[int, int]  # how many source values lie in [2^e, 2^(e+1)), for a page
    verdicts: list[Verdict]  # those that failed
