"""fpconv's own conversion: plan, calibrate, rewrite, verify.

Any 16-bit type other than the target is first widened to float32, which is exact. Float32 is then
narrowed to the target, unless it is the target.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

from onnx import ModelProto, TensorProto, TypeProto

from fpconv.containers.base import DType
from fpconv.containers.onnx_model import FORMATS, can_cast
from fpconv.containers.onnx_weights import weights_in
from fpconv.core.errors import Error, InputError, UsageError, some_of
from fpconv.core.stats import Stats
from fpconv.graph import reasons
from fpconv.graph.flow import INPUT, OUTPUT, Flow, Measurement, Unit
from fpconv.graph.inference import infer
from fpconv.graph.outline import outline
from fpconv.onnx.convert.plan import GraphPlanner, Plan
from fpconv.onnx.convert.rewrite import rewrite
from fpconv.onnx.convert.rules.measured import finite_peaks
from fpconv.onnx.engine import Engine
from fpconv.onnx.result import Result, Storage
from fpconv.onnx.summary import EXACT, NOTHING_CHANGED, KeptNode
from fpconv.onnx.verify.judge import Judge, worst
from fpconv.onnx.verify.runtime import RunError, runtime_for
from fpconv.onnx.verify.tune import Tuner, keep_what_will_not_run
from fpconv.onnx.verify.twin import NARROW

_WIDE = TensorProto.FLOAT
_MOST_REPAIRS = 5


class OwnEngine(Engine):
    def run(self) -> Result:
        if self.target == _WIDE and self.options.weights_only:
            raise UsageError("--weights-only narrows weights, and fp32 widens them; leave it out")
        if self.options.rounding.saturate:
            self.warnings.append("--saturate has no effect, as nothing is clamped in a graph")
        if self.options.rescale and (
            self.target != TensorProto.FLOAT16 or self.options.weights_only
        ):
            self.warnings.append("--rescale did nothing, as no activation becomes float16")
        self._model, self._typed = self.flat.model, self.typed  # as they are at each stage
        self._nodes: dict[str, KeptNode | None] = {}
        self._public: dict[str, str] = {}
        self._rewrite = lru_cache(2)(partial(rewrite, store=self.store))
        self._result = lru_cache(1)(lambda plan: self._whole(self._rewrite(plan).model))
        self._private = self._weights_among_inputs()

        for element in NARROW.values():
            if (
                element != self.target
                and self._typed.has(element)
                and can_cast(self._model, self.target)
            ):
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
        if not is_changed:
            self.graph.unverified = NOTHING_CHANGED
        elif self.target == _WIDE:
            self._check_widened(result)
        self._sum_up(is_changed)
        return self.result(result, self.store)

    def _weights_among_inputs(self) -> set[str]:
        """Old exporters list every initializer as an input, as they had to before IR version 4.
        Otherwise a small one is a setting with a default, and a sample may feed any."""
        graph = self.flat.model.graph
        defaults = {v.name: self.weights[v.name] for v in graph.input if v.name in self.weights}
        large = {name for name, weight in defaults.items() if not weight.is_small}
        is_habit = self.flat.model.ir_version < 4 or (
            large and len(defaults) >= len(graph.initializer)
        )
        fed = {name for _, feed in self.samples for name in feed}
        return set(defaults if is_habit else large) - fed - {label.name for label in graph.output}

    def _planner(self, source: int, target: int) -> GraphPlanner:
        flow = Flow(self._typed, source, target, self._private)
        weights = weights_in(self._model)
        return GraphPlanner(flow, weights, self.store, self.requests, self.options)

    def _whole(self, flat: ModelProto) -> ModelProto:
        return outline(replace(self.flat, model=flat))

    def _tuned(self, planner: GraphPlanner) -> Plan:
        is_widened = self._model is not self.flat.model
        if not (planner.has_choices or is_widened or planner.plan().does_anything):
            return planner.plan()
        with self.judging(planner.flow) as judge:
            if judge is not None:
                return self._verified(planner, judge)
        if not self.options.verify or self.target != TensorProto.FLOAT16:
            return planner.plan()
        with runtime_for(self.store, self.scratch, self.options.threads) as runtime:
            return self._usable(lambda kept: (planner, planner.plan(kept)), runtime.try_defaults)

    def _verified(self, planner: GraphPlanner, judge: Judge) -> Plan:
        measured = self.measure(judge)
        if measured and not self.options.weights_only:
            peaks = finite_peaks(planner.flow, measured.peaks, planner.extents)
            measured = measured._replace(peaks=peaks)
            if self.options.rescale and self.target == TensorProto.FLOAT16:
                planner, measured = self._rescaled(planner, judge, measured)
            planner = planner.calibrated(measured)
        self.record_measurement(measured)
        tuner = Tuner(planner, self._rewrite, judge, self.graph.tolerance)

        def begin(plan: Plan) -> None:
            judge.runtime.begin_defaults(self._result(plan), judge.feeds_for(self._result(plan)))

        def tuned(kept: dict[Unit, str]) -> tuple[GraphPlanner, Plan]:
            plan, errors = tuner.tune(kept, begin)
            self.record(judge, errors)
            return tuner.planner, plan

        return self._usable(tuned, judge.try_as_users_will)

    def _usable(
        self,
        plan_with: Callable[[dict[Unit, str]], tuple[GraphPlanner, Plan]],
        attempt: Callable[[ModelProto], RunError | None],
    ) -> Plan:
        """A plan whose result works in onnxruntime, if the source does."""
        kept: dict[Unit, str] = {}
        for _ in range(_MOST_REPAIRS):
            planner, plan = plan_with(kept)
            failure = attempt(self._result(plan))
            self.graph.loads_on_cpu = failure is None
            is_refused = worst(self.graph.errors) > self.graph.tolerance
            if not failure or is_refused or self.target != TensorProto.FLOAT16:
                return plan  # a CPU is not expected to run bfloat16
            if not kept and attempt(self.source.model):
                if not self.graph.unverified:  # which has had its warning
                    self.warnings.append(f"onnxruntime runs neither source nor result: {failure}")
                return plan
            kept |= keep_what_will_not_run(
                planner, plan, failure, lambda p: attempt(self._result(p))
            )
        raise InputError(
            f"{self.label}: onnxruntime cannot run the result ({failure}); "
            "keep that operator with --keep-op, or try --weights-only"
        )

    def _rescaled(
        self, planner: GraphPlanner, judge: Judge, measured: Measurement
    ) -> tuple[GraphPlanner, Measurement]:
        from fpconv.onnx.convert.rescale import rescale

        means = self.measure(judge, "ReduceMean") or Measurement({}, {})
        flat = replace(self.flat, model=self._model)
        result = rescale(flat, planner, self.store, measured.peaks, means.peaks)
        self.graph.shifts = result.shifts
        if result.stuck:
            site, _, pinned_by, _ = result.stuck[0]
            cause = f", as {pinned_by} needs its true scale" if pinned_by else ""
            self.warnings.append(f"--rescale cannot shrink {site}{cause}, so it stays float32")
        if not result.shifts:
            return planner, measured
        self._model, self._typed = result.model, replace(self._typed, model=result.model)
        return self._planner(_WIDE, self.target), measured._replace(peaks=result.peaks)

    def _check_widened(self, result: ModelProto) -> None:
        self.graph.unverified = EXACT
        if self.options.verify:
            with runtime_for(self.store, self.scratch, self.options.threads) as runtime:
                failure = runtime.try_defaults(result)
            self.graph.loads_on_cpu = failure is None
            if failure:
                self.warnings.append(f"onnxruntime cannot load the result on a CPU: {failure}")

    def _apply(self, plan: Plan) -> None:
        rewritten = self._rewrite(plan)
        self._model = rewritten.model
        self.graph.casts_added += rewritten.casts_added
        for unit, why in plan.kept.items():
            if unit.node and unit.computes:
                self._nodes[unit.name] = KeptNode(unit.name, unit.node.op_type, why)
            elif unit.op in (INPUT, OUTPUT) and unit.name in self.requests.converted_io:
                self._public[unit.name] = why
        self._nodes |= {unit.name: None for unit in plan.changed if unit.computes}
        fills = {name for unit in plan.changed for name in unit.writes if name in self.weights}
        for name, reason in (plan.weights | dict.fromkeys(fills)).items():
            dtype = DType.of(FORMATS[plan.flow.source if reason else plan.flow.target])
            self.storage[name] = Storage(dtype, reason)

        self.graph.scaled_norms = len(plan.prescaled)
        for name, stand_in in plan.stand_ins.items():
            self.graph.constants.append(replace(stand_in, name=self.flat.listed[name]))
            self.storage[name] = replace(
                self.storage.get(name) or Storage(DType.of(FORMATS[plan.flow.source])),
                stats=Stats(elements=1, inexact=1, max_abs=abs(stand_in.before)),
            )

    def _sum_up(self, is_changed: bool) -> None:
        graph = self.graph
        graph.kept = [node for node in self._nodes.values() if node]
        graph.nodes, graph.nodes_converted = len(self._nodes), len(self._nodes) - len(graph.kept)
        before, after = _public_types(self.flat.model), _public_types(self._model)
        graph.converted_io = [
            n for n in after if after[n] != before.get(n) and n not in self._private
        ]
        graph.rescale_may_help = (
            self.target == TensorProto.FLOAT16
            and not self.options.rescale
            and any(
                node.why == reasons.STREAM or (node.why, node.op) == (reasons.RANGE, "Add")
                for node in graph.kept
            )
        )
        if self._public:
            listed = some_of(f"{name} ({why})" for name, why in self._public.items())
            self.warnings.append(f"in spite of --convert-io, these keep their type: {listed}")
        retyped = [n for n in self._private if n in self.storage and not self.storage[n].kept]
        if retyped and self.flat.model.ir_version >= 4 and self.options.convert_io is not True:
            self.warnings.append(
                f"weights that are also inputs now take {graph.target} if you feed them: "
                f"{some_of(sorted(retyped))}; --keep leaves one as it is"
            )
        if not is_changed:
            self.warnings.append(
                f"nothing was converted to {graph.target}: {self._why_unchanged()}"
            )

    def _why_unchanged(self) -> str:
        if self._typed.has(self.target):
            return "the model uses it already"
        if (opset := self.typed.opsets.get("")) and not can_cast(self._model, self.target):
            return f"opset {opset} cannot cast to it; raise the opset with onnx.version_converter"
        if by_reason := self.graph.kept_by_reason():
            return f"every node is kept ({some_of(why for why, _ in by_reason)})"
        return (
            reasons.DOUBLE if self._typed.has(TensorProto.DOUBLE) else "no node computes in floats"
        )


def _public_types(model: ModelProto) -> dict[str, TypeProto]:
    return {label.name: label.type for label in (*model.graph.input, *model.graph.output)}
