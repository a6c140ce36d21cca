"""What a cast did, as data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fpconv.core.gates import SCHEMA, Gate, Unread, Verdict, enforce, findings_to_dict
from fpconv.core.reasons import Notice
from fpconv.core.stats import Stats
from fpconv.report.document import Document
from fpconv.report.result import Documented
from fpconv.stream.report import TensorReport


class Tip(NamedTuple):
    text: str
    command: str | None = None  # it works when pasted


@dataclass
class Report(Documented):
    """The result of a cast. `to_dict()` is what `--json` prints, and `print` gives its text."""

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
    outputs: list[str] = field(default_factory=list)  # one for each source
    gates: list[Verdict] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    bytes_omitted: int = 0  # of `bytes_in`: those of tensors that were left out
    tips: list[Tip] = field(default_factory=list)
    notes: list[Notice] = field(default_factory=list)  # each is listed under its topic
    dry_run: bool = False
    check: Any = None  # the report of --check
    rescale: Any = None  # and that of --rescale

    @property
    def totals(self) -> Stats:
        """Counts are of all the tensors, and errors of those that were cast."""
        cast = Stats.total(tensor.stats for tensor in self.tensors if tensor.was_cast)
        whole = Stats.total(tensor.stats for tensor in self.tensors)
        return replace(whole, value_norm=cast.value_norm, error_norm=cast.error_norm)

    def document(self) -> Document:
        from fpconv.casting.document import cast_document

        return cast_document(self)

    def to_dict(self) -> dict[str, Any]:
        sizes = {"bytes_in": self.bytes_in, "bytes_out": self.bytes_out}
        return {
            "schema": SCHEMA,
            "source": self.source,
            "output": self.output,
            **({"outputs": self.outputs} if len(self.outputs) > 1 else {}),
            "target": self.target,
            "warnings": self.warnings,
            **findings_to_dict(self.gates, self.unread, self.dropped),
            "totals": self.totals.to_dict() | sizes,
            "tensors": [tensor.to_dict() for tensor in self.tensors],
            **({"graphs": [graph.to_dict() for graph in self.graphs]} if self.graphs else {}),
            **({"check": self.check.to_dict()} if self.check else {}),
            **({"rescale": self.rescale.to_dict()} if self.rescale else {}),
        }

    def absorb(self, other: "Report") -> None:
        """Add the report of a graph in the same folder, or of another source."""
        for name in ("tensors", "warnings", "graphs", "unread", "dropped"):
            getattr(self, name).extend(getattr(other, name))
        for name in ("bytes_in", "bytes_out", "bytes_omitted"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        if other.exponents:
            self.exponents = dict(Counter(self.exponents) + Counter(other.exponents))

    def enforce(self, fail_on: Sequence[Gate], also: Sequence[Verdict] = ()) -> None:
        """Record each gate's verdict, and raise if one failed. Call it before publishing."""
        self.gates = [*map(self._judge, fail_on), *also]
        if not all(verdict.passed for verdict in self.gates):
            self.output = None
        enforce(self.gates, self, self.source, writes=True)

    def _judge(self, gate: Gate) -> Verdict:
        copied = [item for item in self.unread if gate.is_about_source and not item.left_out]
        verdict = gate.judge(((tensor.name, tensor.stats) for tensor in self.tensors), copied)
        if verdict.passed and (narrowed := next((t for t in self.tensors if t.loaded_as), None)):
            loaded = ((tensor.name, tensor.on_load or tensor.stats) for tensor in self.tensors)
            when = f" once from_pretrained casts what was kept to the config's {narrowed.loaded_as}"
            return gate.judge(loaded, when=when)
        return verdict
