"""fpconv's own conversion: plan, calibrate, rewrite, verify.

Any 16-bit type other than the target is first widened to float32, which is exact. Float32 is then
narrowed to the target, unless it is the target.
"""

from dataclasses import replace

from onnx import ModelProto, TensorProto

from fpconv.containers.base import DType
from fpconv.containers.onnx_model import FORMATS, can_cast
from fpconv.containers.onnx_weights import weights_in
from fpconv.errors import Error, InputError, UsageError, some_of
from fpconv.onnx import reasons
from fpconv.onnx.convert.plan import GraphPlanner, Plan
from fpconv.onnx.convert.rewrite import rewrite
from fpconv.onnx.engine import Engine
from fpconv.onnx.graph.flow import INPUT, OUTPUT, Flow, Unit
from fpconv.onnx.graph.inference import infer
from fpconv.onnx.graph.outline import outline
from fpconv.onnx.graph.schemas import tensor_of
from fpconv.onnx.result import Result, Storage
from fpconv.onnx.summary import EXACT, NOTHING_CHANGED, KeptNode
from fpconv.onnx.verify.judge import Judge
from fpconv.onnx.verify.runtime import LoadError, RunError, runtime_for
from fpconv.onnx.verify.tune import Tuner, calibrate, keep_what_will_not_load
from fpconv.onnx.verify.twin import NARROW

_WIDE = TensorProto.FLOAT


class OwnEngine(Engine):
    def run(self) -> Result:
        if self.target == _WIDE and self.onnx.weights_only:
            raise UsageError("--weights-only narrows weights, and fp32 widens them; leave it out")
        if self.options.rounding.saturate:
            self.warnings.append("--saturate has no effect, as nothing is clamped in a graph")
        self._model, self._typed = self.flat.model, self.typed  # as they are at each stage
        self._nodes: dict[str, KeptNode | None] = {}
        self._public: dict[str, str] = {}

        for element in NARROW.values():
            if element != self.target and self._has(element) and can_cast(self._model, self.target):
                self._apply(self._planner(element, _WIDE).plan())
                self._typed = infer(self._model, self.label)
        if self.target != _WIDE:
            self._apply(self._tuned(self._planner(_WIDE, self.target)))

        is_changed = self._model is not self.flat.model
        result = self._whole(self._model) if is_changed else self.source.model
        if is_changed and (fault := self.new_fault(result)):
            raise Error(
                f"{self.label}: fpconv made an invalid model ({fault}); keep that node with --keep"
            )
        if self.target == _WIDE:
            self._check_widened(result, is_changed)
        self._sum_up(is_changed)
        return self.result(result, self.store)

    def _has(self, element: int) -> bool:
        return any(tensor_of(element) in type_ for type_ in set(self.typed.types.values()))

    def _planner(self, source: int, target: int) -> GraphPlanner:
        flow = Flow(self._typed, source, target)
        weights = weights_in(self._model)
        return GraphPlanner(flow, weights, self.store, self.requests, self.options, self.onnx)

    def _whole(self, flat: ModelProto) -> ModelProto:
        return outline(replace(self.flat, model=flat))

    def _tuned(self, planner: GraphPlanner) -> Plan:
        plan = planner.plan()
        if not plan.does_anything and self._model is self.flat.model:
            self.graph.unverified = NOTHING_CHANGED
            return plan
        with self.judging(self._model, self._typed.types) as judge:
            return plan if judge is None else self._verified(planner, judge)

    def _verified(self, planner: GraphPlanner, judge: Judge) -> Plan:
        def load(plan: Plan) -> LoadError | None:
            return judge.runtime.try_loading(
                self._whole(rewrite(self._model, plan, self.store).model)
            )

        try:
            if not self.onnx.weights_only:
                calibrate(planner, judge)
        except RunError as error:
            self.warnings.append(f"activations were not measured, so have no headroom: {error}")
        kept: dict[Unit, str] = {}
        failure = None
        if self.target == TensorProto.FLOAT16:  # a CPU is not expected to run bfloat16
            kept, failure = keep_what_will_not_load(planner, load)
        tuner = Tuner(self._model, planner, self.store, judge, self.graph.tolerance)
        plan, errors = tuner.tune(kept)
        if self.target != TensorProto.FLOAT16 or plan.kept != planner.plan(kept).kept:
            failure = load(plan)
        self.graph.loads_on_cpu = failure is None
        if failure and self.target == TensorProto.FLOAT16:
            if not judge.runtime.try_loading(self.source.model):
                raise InputError(
                    f"{self.label}: onnxruntime cannot load the result ({failure}); "
                    "keep that operator with --keep-op, or try --weights-only"
                )
            self.warnings.append(f"onnxruntime loads neither the source nor the result: {failure}")
        self.record(judge, errors)
        return plan

    def _check_widened(self, result: ModelProto, is_changed: bool) -> None:
        self.graph.unverified = EXACT if is_changed else NOTHING_CHANGED
        if is_changed and self.onnx.verify:
            with runtime_for(self.store, self.scratch, self.options.threads) as runtime:
                failure = runtime.try_loading(result)
            self.graph.loads_on_cpu = failure is None
            if failure:
                self.warnings.append(f"onnxruntime cannot load the result on a CPU: {failure}")

    def _apply(self, plan: Plan) -> None:
        rewritten = rewrite(self._model, plan, self.store)
        self._model = rewritten.model
        self.graph.casts_added += rewritten.casts_added
        for unit, why in plan.kept.items():
            if unit.node and unit.computes:
                self._nodes[unit.name] = KeptNode(unit.name, unit.node.op_type, why)
            elif unit.op in (INPUT, OUTPUT) and self.onnx.convert_io:
                self._public[unit.name] = why
        self._nodes |= {unit.name: None for unit in plan.changed if unit.computes}
        fills = {name for unit in plan.changed for name in unit.writes if name in self.weights}
        for name, reason in (plan.weights | dict.fromkeys(fills)).items():
            dtype = DType.of(FORMATS[plan.flow.source if reason else plan.flow.target])
            self.storage[name] = Storage(dtype, reason)

    def _sum_up(self, is_changed: bool) -> None:
        graph = self.graph
        graph.kept = [node for node in self._nodes.values() if node]
        graph.nodes, graph.nodes_converted = len(self._nodes), len(self._nodes) - len(graph.kept)
        if self._public:
            listed = some_of(f"{name} ({why})" for name, why in self._public.items())
            self.warnings.append(f"in spite of --convert-io, these keep their type: {listed}")
        if not is_changed:
            self.warnings.append(
                f"nothing was converted to {graph.target}: {self._why_unchanged()}"
            )

    def _why_unchanged(self) -> str:
        if self._has(self.target):
            return "the model uses it already"
        if (opset := self.typed.opsets.get("")) and not can_cast(self._model, self.target):
            return f"opset {opset} cannot cast to it; raise the opset with onnx.version_converter"
        if by_reason := self.graph.kept_by_reason():
            return f"every node is kept ({some_of(why for why, _ in by_reason)})"
        return reasons.DOUBLE if self._has(TensorProto.DOUBLE) else "no node computes in floats"
