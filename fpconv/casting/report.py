"""What a cast did, as data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fpconv.core.gates import SCHEMA, Gate, Unread, Verdict, findings_to_dict
from fpconv.core.reasons import Notice
from fpconv.core.rounding import Mode
from fpconv.core.schemes import ALL_SCHEMES
from fpconv.core.stats import Stats
from fpconv.options import Options
from fpconv.report.result import Documented
from fpconv.stream.report import TensorReport

if TYPE_CHECKING:
    from fpconv.calibrate.report import CalibrationReport
    from fpconv.checking.report import CheckReport
    from fpconv.onnx.summary import GraphCast, GraphReport
    from fpconv.report.document import Document
    from fpconv.rescaling.report import RescaleReport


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
    notes: list[Notice] = field(default_factory=list)
    bytes_in: int = 0
    bytes_out: int = 0
    bytes_omitted: int = 0  # the part of `bytes_in` that belongs to tensors that were left out
    bytes_copied: int = 0  # a folder's other files, which are in neither of those counts
    seconds: float = 0.0
    graphs: list[GraphReport] = field(default_factory=list)
    # How many source values lie in [2^e, 2^(e+1)). Only counted for an HTML report.
    exponents: dict[int, int] = field(default_factory=dict, repr=False)
    outputs: list[str] = field(default_factory=list)  # one for each source
    gates: list[Verdict] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    tips: list[Tip] = field(default_factory=list)
    dry_run: bool = False
    seed: int | None = None  # that stochastic rounding used
    check: CheckReport | None = None
    rescale: RescaleReport | None = None
    calibration: CalibrationReport | None = None

    @property
    def totals(self) -> Stats:
        """The counts of all the tensors, with the errors of those that were cast.

        For a scheme, these are the scaled weights: a large dense embedding would hide their error.
        """
        kinds = ALL_SCHEMES if self.target in ALL_SCHEMES else {t.target for t in self.tensors}
        cast = Stats.total(t.stats for t in self.tensors if t.was_cast and t.target in kinds)
        whole = Stats.total(tensor.stats for tensor in self.tensors)
        return replace(whole, value_norm=cast.value_norm, error_norm=cast.error_norm)

    def to_dict(self) -> dict[str, Any]:
        sizes = {"bytes_in": self.bytes_in, "bytes_out": self.bytes_out}
        notes = [{"topic": note.topic, "text": note.detail} for note in self.notes]
        return {
            "schema": SCHEMA,
            "source": self.source,
            "output": self.output,
            **({"outputs": self.outputs} if len(self.outputs) > 1 else {}),
            "target": self.target,
            **({"seed": self.seed} if self.seed is not None else {}),
            "warnings": self.warnings,
            **({"notes": notes} if notes else {}),
            **findings_to_dict(self.gates, self.unread, self.dropped),
            "totals": self.totals.to_dict() | sizes,
            "tensors": [tensor.to_dict() for tensor in self.tensors],
            **({"graphs": [graph.to_dict() for graph in self.graphs]} if self.graphs else {}),
            **({"check": self.check.to_dict()} if self.check else {}),
            **({"rescale": self.rescale.to_dict()} if self.rescale else {}),
            **({"calibration": self.calibration.to_dict()} if self.calibration else {}),
        }

    def document(self) -> Document:
        from fpconv.casting.document import cast_document

        return cast_document(self)

    def add_file(
        self, tensors: Sequence[TensorReport], bytes_out: int, exponents: Mapping[int, int]
    ) -> None:
        self.tensors += tensors
        self.bytes_out += bytes_out
        if exponents:
            self.exponents = dict(Counter(self.exponents) + Counter(exponents))

    def add_graph(self, cast: GraphCast, prefix: str = "") -> None:
        """Add what became of an ONNX model. `prefix` goes before each of its warnings."""
        self.add_file(cast.tensors, cast.bytes_out, cast.exponents)
        self.graphs.append(cast.graph)
        self.gates += cast.verdicts
        self.bytes_in += cast.bytes_in
        self.warnings += (prefix + warning for warning in cast.warnings)

    def note_seed(self, options: Options) -> None:
        if options.mode is Mode.STOCHASTIC:
            self.seed = options.seed
            self.notes.append(Notice(f"--seed {options.seed} gives these bits again", "Rounding"))

    def judge(self, gate: Gate) -> Verdict:
        """Say whether the values in the file pass a gate of --fail-on, and then those loaded."""
        copied = [item for item in self.unread if gate.is_about_source and not item.left_out]
        verdict = gate.judge(((tensor.name, tensor.stats) for tensor in self.tensors), copied)
        if verdict.passed and (narrowed := next((t for t in self.tensors if t.loaded_as), None)):
            loaded = ((tensor.name, tensor.on_load or tensor.stats) for tensor in self.tensors)
            when = f" once from_pretrained casts what was kept to the config's {narrowed.loaded_as}"
            return gate.judge(loaded, when=when)
        return verdict
