"""The steps that both engines share: opening the source, and judging a result against it."""

from collections.abc import Iterator
from contextlib import contextmanager
from heapq import nlargest
from importlib.util import find_spec
from pathlib import Path

from onnx import ModelProto, TensorProto, checker, shape_inference

from fpconv.containers.onnx_model import FORMATS, Skeleton
from fpconv.containers.onnx_weights import weights_in
from fpconv.core.errors import UsageError, first_line, needs_extra, some_of
from fpconv.core.gates import TOLERANCE
from fpconv.graph import reasons
from fpconv.graph.flatten import flatten
from fpconv.graph.flow import Flow, Measurement
from fpconv.graph.inference import Typed, infer
from fpconv.onnx.convert.rules.requests import Requests
from fpconv.onnx.result import Result, Storage
from fpconv.onnx.store import Store
from fpconv.onnx.summary import NOT_ASKED, GraphReport
from fpconv.onnx.verify.child import start_children
from fpconv.onnx.verify.judge import Errors, Judge, Unverifiable
from fpconv.onnx.verify.runtime import RunError, children_for, runtime_for
from fpconv.onnx.verify.samples import name_of, read_sample
from fpconv.options import Options

_MOST_PEAKS = 10
_MASKS_FROM = 1e30
TARGETS = {FORMATS[e]: e for e in (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT)}


class Engine:
    """One conversion. The files for onnxruntime go under `scratch`, or the temporary folder."""

    def __init__(
        self,
        source: Skeleton,
        options: Options,
        scratch: Path | None,
        prefix: str,
    ) -> None:
        self.source, self.options, self.scratch = source, options, scratch
        self.label = source.label
        if options.target not in TARGETS:
            raise UsageError(
                f"{self.label}: an ONNX model cannot compute in {options.target}; "
                "choose fp16, bf16 or fp32"
            )
        self.target = TARGETS[options.target]
        if options.verify:
            with needs_extra("onnx", f"{self.label}: verifying it"):
                if not find_spec("onnxruntime"):  # which only the children import
                    raise ImportError("No module named 'onnxruntime'")
            start_children(children_for(source.size, options.threads))
        self.flat = flatten(source.model, self.label)
        self.samples = [
            (name_of(sample), read_sample(sample, source.model)) for sample in options.inputs
        ]
        self.typed = infer(self.flat.model, self.label)
        self.store = Store(source, options)
        self.requests = Requests(self.flat, self.typed.types, options, prefix)
        self.weights = weights_in(self.flat.model)
        self.storage: dict[str, Storage] = {}  # by name in the flat model
        self.warnings = self.requests.warnings()
        self.graph = GraphReport(
            self.label,
            options.target.name,
            options.engine,
            tolerance=TOLERANCE if options.tolerance is None else float(options.tolerance),
        )

    @contextmanager
    def judging(self, flow: Flow) -> Iterator[Judge | None]:
        """A judge with the answers of a flow's model, or None once the report says why not."""
        if not self.options.verify:
            self.graph.unverified = NOT_ASKED
            yield None
            return
        tensors = {name for name in flow.writer if flow.types[name] == flow.source_type}
        watched, model = tensors - self.weights.keys(), flow.typed.model
        with runtime_for(self.store, self.scratch, self.options.threads) as runtime:
            judge = None
            try:
                judge = Judge(runtime, model, flow.types, watched, self.samples, self.label)
            except Unverifiable as error:
                self.graph.unverified = str(error)
                self.warnings.append(f"the result is not verified: {error}")
            yield judge
            self.graph.runs += runtime.runs
        self._note_blank_outputs()

    def record(self, judge: Judge, errors: Errors) -> None:
        graph = self.graph
        graph.errors, graph.as_logits = errors, list(judge.as_logits)
        graph.parts = judge.runtime.parts
        graph.inputs = "made up" if judge.made_up else "given"
        graph.input_shapes = [
            {name: list(getattr(value, "shape", ())) for name, value in feed.items()}
            for feed in judge.feeds
        ]

    def _note_blank_outputs(self) -> None:
        """A detector that finds nothing agrees with any conversion of it."""
        graph = self.graph
        blank = [name for name, error in graph.errors.items() if error is None]
        cause = (
            f"on these inputs the source gives nothing, or only 0, inf or NaN, for {some_of(blank)}"
            "; give --inputs for which it gives more"
        )
        if blank and len(blank) == len(graph.errors):
            graph.unverified = cause
            self.warnings.append(f"the result is not verified: {cause}")
        elif blank:
            self.warnings.append(f"not every output is verified: {cause}")

    def measure(self, judge: Judge, reduction: str = "ReduceMax") -> Measurement | None:
        """The source's float32 activations, and which of its branches ran."""
        try:
            return judge.measure(reduction)
        except RunError as error:
            self.warnings.append(f"activations and branches were not measured: {error}")
            return None

    def record_measurement(self, measured: Measurement | None) -> None:
        if measured:
            sizes = (item for item in measured.peaks.items() if 0 < item[1] < _MASKS_FROM)
            self.graph.peaks = dict(nlargest(_MOST_PEAKS, sizes, key=lambda item: item[1]))
            self.graph.branches = measured.branches

    def compare(self, other: ModelProto, store: Store, typed: Typed) -> RunError | None:
        """Judge a model that we did not make. Returns what keeps onnxruntime from using it."""
        with self.judging(Flow(self.typed, TensorProto.FLOAT, self.target)) as judge:
            if judge is None:
                return None
            self.record_measurement(self.measure(judge))
            with runtime_for(store, self.scratch, self.options.threads) as runtime:
                failure = judge.try_as_users_will(other, runtime)
                self.graph.loads_on_cpu = failure is None
                self.record(judge, judge.errors(typed.model, typed.types, runtime))
                self.graph.runs += runtime.runs
            return failure

    def result(self, model: ModelProto, store: Store) -> Result:
        graph, listed = self.graph, self.flat.listed
        # A function's constant has a name at each call, but is listed and stored once.
        storage = {listed[name]: stored for name, stored in self.storage.items() if name in listed}
        for name, weight in {listed[n]: w for n, w in self.weights.items() if n in listed}.items():
            source, stored = weight.tensor.data_type, storage.get(name)
            if source in FORMATS and source != self.target and not weight.is_fill:
                graph.weights += weight.count
                if stored and stored.dtype.format == self.options.target:
                    graph.weights_converted += weight.count
                why = reasons.DOUBLE if source == TensorProto.DOUBLE else stored and stored.kept
                if why and not weight.is_small:
                    graph.kept_weights[why] = graph.kept_weights.get(why, 0) + 1
        return Result(model, store, graph, self.store, storage, self.warnings)

    def new_fault(self, result: ModelProto) -> str | None:
        """Some published models fail onnx's checks as they are, so the source sets the standard."""
        for full in (True, False):
            fault = _fault_in(result, full)
            if fault is None or not (inherited := _fault_in(self.flat.model, full)):
                return fault
        self.warnings.append(f"the source fails onnx's checks, and so does the result: {inherited}")
        return None


def _fault_in(model: ModelProto, full: bool) -> str | None:
    try:
        checker.check_model(model, full_check=full)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError) as error:
        return first_line(error)
    return None
