"""What a cast did, as data."""

from dataclasses import dataclass, field
from typing import Any

from fpconv.errors import GateError, some_of
from fpconv.kernels.stats import Stats

SCHEMA = 1


@dataclass(slots=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    source: str  # a format's name, or a type such as "int64"
    target: str
    kept: str | None  # why it was left as it is
    stats: Stats
    scaled: bool = False  # it was decoded from `source` elements and their scales

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": list(self.shape),
            "from": self.source,
            "to": self.target,
            "kept": self.kept,
            **({"scaled": True} if self.scaled else {}),
            **self.stats.to_dict(),
        }


@dataclass
class Report:
    """The result of a cast. `to_dict()` is what `--json` prints."""

    source: str
    output: str | None  # None if nothing was written
    target: str
    tensors: list[TensorReport] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    bytes_in: int = 0
    bytes_out: int = 0
    seconds: float = 0.0
    # One entry for each ONNX graph that was rewritten. Each has a `to_dict()`.
    graphs: list[Any] = field(default_factory=list)
    # How many source values lie in [2^e, 2^(e+1)). Only counted for an HTML report.
    exponents: dict[int, int] = field(default_factory=dict, repr=False)

    @property
    def totals(self) -> Stats:
        return Stats.total(tensor.stats for tensor in self.tensors)

    def to_dict(self) -> dict[str, Any]:
        sizes = {"bytes_in": self.bytes_in, "bytes_out": self.bytes_out}
        return {
            "schema": SCHEMA,
            "source": self.source,
            "output": self.output,
            "target": self.target,
            "warnings": self.warnings,
            "totals": self.totals.to_dict() | sizes,
            "tensors": [tensor.to_dict() for tensor in self.tensors],
            **({"graphs": [graph.to_dict() for graph in self.graphs]} if self.graphs else {}),
        }

    def enforce(self, fail_on: tuple[str, ...]) -> None:
        """Raise if one of the events occurred. Call it before publishing."""
        for event in fail_on:
            names = [tensor.name for tensor in self.tensors if getattr(tensor.stats, event)]
            if names:
                self.output = None
                raise GateError(
                    f"{self.source}: --fail-on {event} was met in {some_of(names)}; "
                    f"nothing was written",
                    self,
                )
