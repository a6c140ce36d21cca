"""A converted model that is not written yet, and the report on it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from fpconv.casting.report import Report
from fpconv.containers.base import DType
from fpconv.containers.onnx_weights import SMALL_CONSTANT
from fpconv.core.formats import FLOAT32, FLOAT64
from fpconv.core.gates import Verdict, enforce
from fpconv.core.stats import Norm, Stats
from fpconv.graph import reasons
from fpconv.onnx.store import Payload, Store
from fpconv.onnx.summary import GraphReport
from fpconv.stream.report import TensorReport

_LITTLE = 0.9  # of the source's size
_SIZEABLE = 1 << 14  # bytes of weights


@dataclass
class Storage:
    """How one tensor of the source is stored in the result."""

    dtype: DType
    kept: str | None = None
    stats: Stats | None = None  # unless our kernels are to give them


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


@dataclass
class Result:
    model: ModelProto  # a skeleton, whose data is in `store`
    store: Store
    graph: GraphReport
    source: Store
    storage: dict[str, Storage]  # by listed name, for those that a plan touched
    warnings: list[str] = field(default_factory=list)

    def report(self, bytes_in: int, bytes_out: int, prefix: str = "") -> Report:
        """Ask for it after writing, which measures the weights on the way."""
        rows = [
            (tensor, self.storage.get(name) or _untouched(tensor.dtype, tensor.fixed))
            for name, tensor in self.source.listed.items()
        ]
        measured = self.source.stats([Payload(tensor, stored.dtype) for tensor, stored in rows])
        graph, warnings = self.graph, [*self._little_saved(bytes_in, bytes_out), *self.warnings]
        report = Report(graph.file, None, graph.target, [], warnings, bytes_in, bytes_out)
        report.graphs, report.exponents = [graph], self.source.exponents()
        for (tensor, stored), stats in zip(rows, measured, strict=True):
            stats = stored.stats or stats
            has_news = stats.inexact or stats.nan or stats.inf or stored.kept == reasons.EXTREME
            if tensor.fixed == SMALL_CONSTANT and not (has_news or stored.kept in reasons.ASKED):
                continue
            if stored.kept:  # a mask of -3e38 would make the error of all the rest look like zero
                stats = replace(stats, value_norm=Norm(), subnormal=0)
            types = tensor.dtype.name, stored.dtype.name
            report.tensors.append(
                TensorReport(prefix + tensor.name, tensor.shape, *types, stored.kept, stats)
            )
        return report

    def summarize(self, bytes_in: int, bytes_out: int, prefix: str = "") -> GraphCast:
        r = self.report(bytes_in, bytes_out, prefix)
        return GraphCast(
            self.graph, r.tensors, r.warnings, bytes_in, bytes_out, r.exponents, self.failures()
        )

    def _little_saved(self, bytes_in: int, bytes_out: int) -> Iterator[str]:
        graph, tensors = self.graph, self.source.listed
        stored = sum(tensor.size for tensor in tensors.values())
        is_narrowed = graph.target != FLOAT32.name and (
            graph.nodes_converted or graph.weights_converted
        )
        if (
            not is_narrowed
            or stored < max(_SIZEABLE, bytes_in / 2)
            or bytes_out < _LITTLE * bytes_in
        ):
            return
        sizes: Counter[str | None] = Counter()
        for name, tensor in tensors.items():
            sizes[(self.storage.get(name) or _untouched(tensor.dtype, tensor.fixed)).kept] += (
                tensor.size
            )
        why = sizes.most_common(1)[0][0]
        cause = f"most weights are kept ({why})" if why else "most weights had 16 bits already"
        if why in reasons.FOR_ACCURACY:
            cause += "; to halve it, unchecked, use --weights-only --no-verify and no --inputs"
        share = f"{bytes_out / bytes_in:.0%} of the source's size"
        yield f"next to nothing was saved: the result is {share}, as {cause}"

    def enforce_tolerance(self, bytes_in: int, prefix: str = "") -> None:
        if failed := self.failures():
            enforce(failed, self.report(bytes_in, 0, prefix), writes=True)

    def failures(self) -> list[Verdict]:
        graph = self.graph
        errors = {name: error for name, error in graph.errors.items() if error is not None}
        name = max(errors, key=errors.__getitem__, default=None)
        if name is None or errors[name] <= graph.tolerance:
            return []
        fault = "breaks" if errors[name] == float("inf") else f"is off by {errors[name]:.3g}"
        remedy = "leave out --engine" if graph.engine != "fpconv" else "raise --tolerance"
        if graph.inputs == "made up":
            remedy = f"give real --inputs, which may fare better than made-up ones, or {remedy}"
        cause = (
            f"{graph.file}: the tolerance of {graph.tolerance:g} cannot be met in {graph.target}, "
            f"where {name} {fault}"
        )
        return [Verdict(f"--tolerance {graph.tolerance:g}", [], cause, remedy)]


def _untouched(dtype: DType, fixed: str | None) -> Storage:
    if dtype.format == FLOAT64:
        return Storage(dtype, reasons.DOUBLE)
    return Storage(dtype, fixed if dtype.format else reasons.NOT_CONVERTIBLE)
