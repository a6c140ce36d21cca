"""A converted model that is not written yet, and the report on it."""

from dataclasses import dataclass, field, replace

from onnx import ModelProto, TensorProto

from fpconv.containers.onnx_model import FORMATS, bits_per_value, type_name
from fpconv.containers.onnx_wire import LARGE
from fpconv.errors import GateError
from fpconv.kernels.stats import Norm, Stats
from fpconv.onnx import reasons
from fpconv.onnx.store import Store
from fpconv.onnx.summary import GraphReport
from fpconv.onnx.weights import Weight
from fpconv.pipeline.options import Progress
from fpconv.pipeline.report import Report, TensorReport


@dataclass
class Fate:
    """What becomes of one weight of the source."""

    weight: Weight
    element: int
    kept: str | None = None
    stats: Stats | None = None  # unless our kernels are to give them


@dataclass
class Outcome:
    model: ModelProto  # a skeleton, whose data is in `store`
    store: Store
    graph: GraphReport
    fates: list[Fate]
    warnings: list[str] = field(default_factory=list)

    def report(self, bytes_in: int, bytes_out: int, progress: Progress | None = None) -> Report:
        """Ask for it after writing, which measures the weights on the way."""
        floats = [f for f in self.fates if f.stats is None and f.element in FORMATS]
        measured = self.store.stats([(fate.weight, fate.element) for fate in floats], progress)
        for fate, stats in zip(floats, measured, strict=True):
            # A mask of -3e38 would make the relative error of all the weights look like zero.
            fate.stats = (
                replace(stats, value_norm=Norm()) if fate.kept == reasons.EXTREME else stats
            )
        tensors = [
            TensorReport(
                fate.weight.name,
                fate.weight.shape,
                type_name(fate.weight.tensor.data_type),
                type_name(fate.element),
                fate.kept,
                fate.stats or Stats(),
            )
            for fate in self.fates
            if _is_worth_listing(fate)
        ]
        graph = self.graph
        return Report(
            graph.file,
            None,
            graph.target,
            tensors,
            self.warnings,
            bytes_in,
            bytes_out,
            graphs=[graph],
        )

    def enforce_tolerance(self, bytes_in: int) -> None:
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
            self.report(bytes_in, 0),
        )


def first_fate(weight: Weight) -> Fate:
    """That of a weight that no plan touches."""
    element = weight.tensor.data_type
    if element == TensorProto.DOUBLE:
        return Fate(weight, element, reasons.DOUBLE)
    return Fate(weight, element, None if element in FORMATS else reasons.NOT_CONVERTIBLE)


def _is_worth_listing(fate: Fate) -> bool:
    """A graph has hundreds of small Constant nodes. One is listed if there is news of it."""
    weight = fate.weight
    if weight.node is None or weight.count * bits_per_value(weight.tensor.data_type) >= 8 * LARGE:
        return True
    return (
        bool(fate.stats and (fate.stats.inexact or fate.stats.nan)) or fate.kept == reasons.EXTREME
    )
