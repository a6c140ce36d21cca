"""The steps that both engines share: opening the source, judging a result, and summing it up."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from heapq import nlargest
from math import inf
from typing import NamedTuple, TypeVar

from onnx import ModelProto, TensorProto, checker, shape_inference

from fpconv.containers.base import DType, Tensor
from fpconv.containers.onnx import SMALL_CONSTANT, weights_in
from fpconv.containers.onnx_model import FORMATS, Skeleton
from fpconv.core.errors import UsageError, first_line, some_of
from fpconv.core.formats import FLOAT64
from fpconv.core.gates import TOLERANCE, Verdict
from fpconv.core.reasons import Kind, Reason
from fpconv.core.stats import Norm, Stats
from fpconv.graph import reasons
from fpconv.graph.flatten import flatten
from fpconv.graph.flow import Flow, Measurement
from fpconv.graph.store import Payload, WeightStore
from fpconv.graph.types import TypedModel, infer_types
from fpconv.inference.evaluator import RunError
from fpconv.inference.onnxruntime.evaluator import GraphEvaluator, OnnxRuntime
from fpconv.inference.onnxruntime.samples import name_of, read_sample
from fpconv.onnx.judge import Errors, GraphJudge, Unverifiable, worst
from fpconv.onnx.rules.requests import Requests
from fpconv.onnx.summary import NOT_ASKED, GraphCast, GraphReport
from fpconv.options import Options
from fpconv.stream.report import TensorReport

Item = TypeVar("Item")

_TARGETS = {FORMATS[e]: e for e in (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT)}
_MOST_PEAKS = 10
_MASKS_FROM = 1e30
_LITTLE_SAVED = 0.9  # of the source's size
_SIZEABLE = 1 << 14  # bytes of weights


class Fate(NamedTuple):
    """How one tensor of the source is stored in the result."""

    dtype: DType
    kept: Reason | None = None
    stats: Stats | None = None  # unless our kernels are to give them


class Engine:
    """One conversion. `prefix` goes before the names of tensors, in the report and in patterns."""

    def __init__(
        self, source: Skeleton, options: Options, runtime: OnnxRuntime | None, prefix: str = ""
    ) -> None:
        self.source, self.options, self.runtime, self.prefix = source, options, runtime, prefix
        self.label = source.label
        if options.target not in _TARGETS:
            raise UsageError(
                f"{self.label}: an ONNX model cannot compute in {options.target}; "
                "choose fp16, bf16 or fp32"
            )
        self.target = _TARGETS[options.target]
        self.flat = flatten(source.model, self.label)
        self.samples = [(name_of(each), read_sample(each, source.model)) for each in options.inputs]
        self.typed = infer_types(self.flat.model, self.label)
        self.store = WeightStore(source, options)
        self.requests = Requests(self.flat, self.typed.types, options, prefix)
        self.weights = weights_in(self.flat.model)
        self.fates: dict[str, Fate] = {}  # by name in the flat model
        self._unverifiable: Unverifiable | None = None
        self.warnings = list(self.requests.warnings())
        tolerance = TOLERANCE if options.tolerance is None else options.tolerance
        self.graph = GraphReport(
            self.label, options.target.name, options.engine, tolerance=tolerance
        )

    def make_judge(self, flow: Flow) -> GraphJudge | None:
        """Run a flow's model for its answers, or say in the report why that was not done."""
        if not self.runtime:
            self.graph.unverified = NOT_ASKED
            return None
        tensors = {name for name in flow.writer if flow.types[name] == flow.source_type}
        watched = tensors - self.weights.keys()
        judge = GraphJudge(self.runtime, flow.typed, self.store, watched, self.samples)
        try:
            judge.run_source()
        except Unverifiable as error:
            self.graph.runs = judge.runs
            self.leave_unverified(error)
            return None
        return judge

    def leave_unverified(self, why: Unverifiable) -> None:
        self._unverifiable = why
        self.graph.unverified = "; ".join(filter(None, (str(why), why.way_out)))

    def measure(self, judge: GraphJudge, reduction: str = "ReduceMax") -> Measurement | None:
        """Measure the source's float32 activations, and which of its branches ran."""
        try:
            return judge.measure(reduction)
        except RunError as error:
            cause = f"its activations and branches cannot be measured ({error})"
            if self.target == TensorProto.FLOAT16 and self.graph.engine:
                self.leave_unverified(Unverifiable(cause))  # nothing would have its headroom
            else:
                self.warnings.append(cause)
            return None

    def record(self, judge: GraphJudge, measured: Measurement | None, errors: Errors) -> None:
        """Put what a judge found in the report."""
        graph = self.graph
        graph.errors, graph.as_logits = errors, judge.as_logits
        graph.runs, graph.parts = judge.runs, judge.parts
        graph.inputs = "made up" if judge.made_up else "given"
        graph.input_shapes = [
            {name: list(getattr(value, "shape", ())) for name, value in feed.items()}
            for feed in judge.feeds
        ]
        if measured:
            sizes = (item for item in measured.peaks.items() if 0 < item[1] < _MASKS_FROM)
            graph.peaks = dict(nlargest(_MOST_PEAKS, sizes, key=lambda item: item[1]))
            graph.branches = measured.branches

        # A detector that finds nothing agrees with any conversion of it.
        blank = [name for name, error in errors.items() if error is None]
        cause = f"on these inputs it gives nothing, or only 0, inf or NaN, for {some_of(blank)}"
        way_out = "give --inputs for which it gives more"
        if blank and len(blank) == len(errors):
            self.leave_unverified(Unverifiable(cause, way_out))
        elif blank:
            self.warnings.append(f"not every output is verified: {cause}; {way_out}")

    def compare(self, other: WeightStore, typed: TypedModel) -> RunError | None:
        """Judge a model that we did not make. Return what keeps onnxruntime from using it."""
        judge = self.make_judge(Flow(self.typed, TensorProto.FLOAT, self.target))
        if not (judge and self.runtime):
            return None
        measured, model = self.measure(judge), other.skeleton.model
        failure = GraphEvaluator(self.runtime, model, other).find_failure(judge.feeds_for(model))
        self.graph.loads_on_cpu = failure is None
        self.record(judge, measured, judge.compare(typed.model, typed.types, other))
        return failure

    def find_new_fault(self, result: ModelProto) -> str | None:
        """Run onnx's checks. Some published models fail them, so the source sets the standard."""
        for full in (True, False):
            fault = _find_fault(result, full)
            if fault is None or not (inherited := _find_fault(self.flat.model, full)):
                return fault
        self.warnings.append(f"the source fails onnx's checks, and so does the result: {inherited}")
        return None

    def find_failures(self) -> list[Verdict]:
        """Give the verdicts that forbid writing the result."""
        graph, error = self.graph, worst(self.graph.errors)
        if error <= graph.tolerance:
            # Only narrow arithmetic needs a run. Weights alone are as safe as a checkpoint's.
            if not (self._unverifiable and graph.nodes_converted):
                return []
            ways = (
                self._unverifiable.way_out,
                "use --weights-only, which needs no run" * (graph.engine == "fpconv"),
                "add --no-verify and test it yourself",
            )
            cause = f"{graph.file} cannot be verified: {self._unverifiable}"
            return [Verdict("--verify", [], cause, ", or ".join(filter(None, ways)))]
        name = next(name for name, each in graph.errors.items() if each == error)
        remedy = "leave out --engine" if graph.engine != "fpconv" else "raise --tolerance"
        if not self.samples:
            remedy = f"give real --inputs, which may fare better than made-up ones, or {remedy}"
        fault = "breaks" if error == inf else f"is off by {error:.3g}"
        cause = (
            f"{graph.file}: the tolerance of {graph.tolerance:g} cannot be met in {graph.target}, "
            f"where {name} {fault}"
        )
        return [Verdict(f"--tolerance {graph.tolerance:g}", [], cause, remedy)]

    def summarize(self, bytes_out: int) -> GraphCast:
        """Report on the conversion. Call it after writing, which measures weights on the way."""
        self.count_weights()
        fates = self._by_listed_name(self.fates)
        rows = [(t, fates.get(name) or _leave_as_is(t)) for name, t in self.store.listed.items()]
        measured = self.store.stats([Payload(tensor, fate.dtype) for tensor, fate in rows])
        tensors = []
        for (tensor, fate), stats in zip(rows, measured, strict=True):
            stats = fate.stats or stats
            is_notable = fate.kept in (reasons.EXTREME, reasons.KEEP, reasons.RULE)
            if tensor.fixed == SMALL_CONSTANT and not (
                stats.inexact or stats.nan or stats.inf or is_notable
            ):
                continue
            if fate.kept == reasons.EXTREME and tensor.count > 1 and not tensor.fixed:
                # As for a checkpoint, count what a cast would have destroyed. Masks and epsilons
                # are the graph's own, and are out of range in nearly every model.
                (averted,) = self.store.stats([Payload(tensor, DType.of(self.options.target))])
                if averted.overflow or averted.relative_error > 0.5:
                    stats = replace(stats, overflow=averted.overflow, underflow=averted.underflow)
            if fate.kept:  # a mask of -3e38 would make the error of all the rest look like zero
                stats = replace(stats, value_norm=Norm(), subnormal=0)
            name, types = self.prefix + tensor.name, (tensor.dtype.name, fate.dtype.name)
            tensors.append(TensorReport(name, tensor.shape, *types, fate.kept, stats))
        warnings = [*self._warn_of_size(rows, bytes_out), *self.warnings]
        if self._unverifiable and self.graph.weights_converted and not self.graph.nodes_converted:
            warnings.append(f"the result is not verified: {self.graph.unverified}")
        sizes, exponents = (self.source.size, bytes_out), self.store.exponents()
        return GraphCast(self.graph, tensors, warnings, *sizes, exponents, self.find_failures())

    def _by_listed_name(self, items: dict[str, Item]) -> dict[str, Item]:
        """Rename weights. A function's constant has a name at each call, but is listed once."""
        listed = self.flat.listed
        return {listed[name]: item for name, item in items.items() if name in listed}

    def count_weights(self) -> None:
        graph, fates = self.graph, self._by_listed_name(self.fates)
        for name, weight in self._by_listed_name(self.weights).items():
            source, fate = weight.tensor.data_type, fates.get(name)
            if source in FORMATS and source != self.target and not weight.is_fill:
                graph.weights += weight.count
                if fate and fate.dtype.format == self.options.target:
                    graph.weights_converted += weight.count
                why = reasons.DOUBLE if source == TensorProto.DOUBLE else fate and fate.kept
                if why and not weight.is_small:
                    graph.kept_weights[why.detail] = graph.kept_weights.get(why.detail, 0) + 1

    def _warn_of_size(self, rows: list[tuple[Tensor, Fate]], bytes_out: int) -> Iterator[str]:
        graph, bytes_in = self.graph, self.source.size
        sizes: Counter[Reason | None] = Counter()
        for tensor, fate in rows:
            sizes[fate.kept] += tensor.size
        if (
            self.target != TensorProto.FLOAT
            and (graph.nodes_converted or graph.weights_converted)
            and sizes.total() >= max(_SIZEABLE, bytes_in / 2)
            and bytes_out >= _LITTLE_SAVED * bytes_in
        ):
            why = sizes.most_common(1)[0][0]
            cause = f"most weights are kept ({why})" if why else "most weights had 16 bits already"
            if why and why.kind is Kind.FRAGILE:
                cause += "; to halve it, unchecked, use --weights-only --no-verify and no --inputs"
            share = f"{bytes_out / bytes_in:.0%} of the source's size"
            yield f"next to nothing was saved: the result is {share}, as {cause}"


def _leave_as_is(tensor: Tensor) -> Fate:
    dtype = tensor.dtype
    if dtype.format in (FLOAT64, None):
        return Fate(dtype, reasons.DOUBLE if dtype.format else reasons.NOT_CONVERTIBLE)
    return Fate(dtype, Reason(Kind.FIXED, tensor.fixed) if tensor.fixed else None)


def _find_fault(model: ModelProto, full: bool) -> str | None:
    try:
        checker.check_model(model, full_check=full)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError) as error:
        return first_line(error)
    return None
