"""A converted model that is not written yet, and the report on it."""

from dataclasses import dataclass, field, replace

from onnx import ModelProto

from fpconv.containers.base import DType
from fpconv.errors import GateError
from fpconv.formats import FLOAT64
from fpconv.kernels.stats import Norm, Stats
from fpconv.onnx import reasons
from fpconv.onnx.graph.store import Payload, Store
from fpconv.onnx.summary import GraphReport
from fpconv.pipeline.report import Report, TensorReport


@dataclass
class Storage:
    """How one tensor of the source is stored in the result."""

    dtype: DType
    kept: str | None = None
    stats: Stats | None = None  # unless our kernels are to give them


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
        graph = self.graph
        report = Report(graph.file, None, graph.target, [], self.warnings, bytes_in, bytes_out)
        report.graphs, report.exponents = [graph], self.source.exponents()
        for (tensor, stored), stats in zip(rows, measured, strict=True):
            if stored.kept:  # a mask of -3e38 would make the error of all the rest look like zero
                stats = replace(stats, value_norm=Norm(), subnormal=0)
            types = tensor.dtype.name, stored.dtype.name
            report.tensors.append(
                TensorReport(
                    prefix + tensor.name, tensor.shape, *types, stored.kept, stored.stats or stats
                )
            )
        return report

    def enforce_tolerance(self, bytes_in: int, prefix: str = "") -> None:
        graph = self.graph
        errors = {name: error for name, error in graph.errors.items() if error is not None}
        name = max(errors, key=errors.__getitem__, default=None)
        if name is None or errors[name] <= graph.tolerance:
            return
        fault = "breaks" if errors[name] == float("inf") else f"is off by {errors[name]:.3g}"
        remedy = "leave out --engine" if graph.engine != "fpconv" else "raise --tolerance"
        if graph.inputs == "made up":
            remedy += " or give real --inputs"
        raise GateError(
            f"{graph.file}: the tolerance of {graph.tolerance:g} cannot be met in {graph.target}, "
            f"where {name} {fault}; nothing was written: {remedy}",
            self.report(bytes_in, 0, prefix),
        )


def _untouched(dtype: DType, fixed: str | None) -> Storage:
    if dtype.format == FLOAT64:
        return Storage(dtype, reasons.DOUBLE)
    return Storage(dtype, fixed if dtype.format else reasons.NOT_CONVERTIBLE)
