"""fpconv's own conversion: plan, calibrate, rewrite, verify.

Any 16-bit type other than the target is first widened to float32, which is exact. Float32 is then
narrowed to the target, unless it is the target.
"""

from dataclasses import replace
from functools import lru_cache, partial
from math import inf

from onnx import ModelProto, TensorProto, TypeProto

from fpconv.containers.base import DType
from fpconv.containers.onnx import weights_in
from fpconv.containers.onnx_model import FORMATS, can_cast
from fpconv.core.errors import Error, InputError, UsageError, some_of
from fpconv.core.reasons import Reason
from fpconv.core.stats import Stats
from fpconv.graph import reasons
from fpconv.graph.flatten import restore_functions
from fpconv.graph.flow import INPUT, OUTPUT, Flow, Kept, Measurement
from fpconv.graph.store import WeightStore
from fpconv.graph.types import infer_types
from fpconv.inference.onnxruntime.evaluator import GraphEvaluator, SessionError
from fpconv.inference.onnxruntime.samples import Feed
from fpconv.onnx.engine import Engine, Fate
from fpconv.onnx.judge import Errors, GraphJudge, worst
from fpconv.onnx.plan import GraphPlan, GraphPlanner
from fpconv.onnx.rewrite import rewrite
from fpconv.onnx.rules.ranges import bound_infinite_peaks
from fpconv.onnx.summary import EXACT, NOTHING_CHANGED, KeptNode
from fpconv.onnx.tune import Tuner, keep_what_will_not_run
from fpconv.onnx.twin import NARROW

_WIDE = TensorProto.FLOAT
_MOST_REPAIRS = 5
_DEPLOYED_SLACK = 2  # times the tolerance: onnxruntime rounds at other places than the twin


class WrongOutputError(SessionError):
    """onnxruntime ran a model, and its outputs are not the source's."""


class OwnEngine(Engine):
    def convert(self) -> tuple[ModelProto, WeightStore]:
        """Make the result: a skeleton, and the store that has its data."""
        if self.target == _WIDE and self.options.weights_only:
            raise UsageError("--weights-only narrows weights, and fp32 widens them; leave it out")
        if self.options.rounding.saturate:
            self.warnings.append("--saturate has no effect, as nothing is clamped in a graph")
        if self.options.rescale and (
            self.target != TensorProto.FLOAT16 or self.options.weights_only
        ):
            self.warnings.append("--rescale did nothing, as no activation becomes float16")
        self._model, self._typed = self.flat.model, self.typed  # as they are at each stage
        self._nodes: dict[str, tuple[str, Reason] | None] = {}  # a kept one's operator, and why
        self._public: dict[str, Reason] = {}
        self._rewrite = lru_cache(2)(partial(rewrite, store=self.store))
        self._private = self._find_weights_among_inputs()

        for element in NARROW.values():
            is_other = element != self.target and self._typed.has(element)
            if is_other and can_cast(self._model, self.target):
                self._apply(self._make_planner(element, _WIDE).plan())
                self._typed = infer_types(self._model, self.label)
        if self.target != _WIDE:
            self._apply(self._plan_narrowing())

        is_changed = self._model is not self.flat.model
        result = self._restore(self._model) if is_changed else self.source.model
        if is_changed and (fault := self.find_new_fault(result)):
            raise Error(
                f"{self.label}: fpconv made an invalid model ({fault}); keep that node with --keep"
            )
        if not is_changed:
            self.graph.unverified = NOTHING_CHANGED
        elif self.target == _WIDE:
            self._check_widened(result)
        self._sum_up(is_changed)
        return result, self.store

    def _find_weights_among_inputs(self) -> set[str]:
        """Find the inputs that count as weights.

        Old exporters list every initializer as an input, as they had to before IR version 4.
        Otherwise a small one is a setting with a default, and a sample may feed any.
        """
        graph = self.flat.model.graph
        defaults = {v.name: self.weights[v.name] for v in graph.input if v.name in self.weights}
        large = {name for name, weight in defaults.items() if not weight.is_small}
        is_habit = self.flat.model.ir_version < 4 or (
            large and len(defaults) >= len(graph.initializer)
        )
        fed = {name for _, feed in self.samples for name in feed}
        return set(defaults if is_habit else large) - fed - {label.name for label in graph.output}

    def _make_planner(self, source: int, target: int) -> GraphPlanner:
        flow = Flow(self._typed, source, target, self._private)
        weights = weights_in(self._model)
        return GraphPlanner(flow, weights, self.store, self.requests, self.options)

    def _restore(self, flat: ModelProto) -> ModelProto:
        return restore_functions(replace(self.flat, model=flat))

    def _plan_narrowing(self) -> GraphPlan:
        planner = self._make_planner(_WIDE, self.target)
        is_widened = self._model is not self.flat.model
        if not (planner.has_choices or is_widened or planner.plan().does_anything):
            return planner.plan()
        if not (judge := self.make_judge(planner.flow)):
            return planner.plan()
        measured = self.measure(judge)
        if measured and not self.options.weights_only:
            peaks = bound_infinite_peaks(planner.flow, measured.peaks, planner.extents)
            measured = measured._replace(peaks=peaks)
            if self.options.rescale and self.target == TensorProto.FLOAT16:
                planner, measured = self._rescale(planner, judge, measured)
            planner = planner.calibrate(measured)
        plan, errors = self._tune(planner, judge)
        self.record(judge, measured, errors)
        return plan

    def _tune(self, planner: GraphPlanner, judge: GraphJudge) -> tuple[GraphPlan, Errors]:
        """Find a plan that meets the tolerance, and works in onnxruntime if the source does."""
        tolerance = self.graph.tolerance
        limit = _DEPLOYED_SLACK * tolerance
        needs_kernels = self.target == TensorProto.BFLOAT16 and not self.options.weights_only

        def compare(plan: GraphPlan) -> Errors:
            result = self._rewrite(plan)
            return judge.compare(result.model, result.types, self.store)

        @lru_cache(1)
        def deploy(plan: GraphPlan | None) -> tuple[GraphEvaluator, list[Feed]]:
            """Set up a plan's result, or with None the source, as its users will run it."""
            model = self._restore(self._rewrite(plan).model) if plan else self.source.model
            return GraphEvaluator(judge.runtime, model, self.store), judge.feeds_for(model)

        def attempt(plan: GraphPlan | None) -> SessionError | None:
            try:
                error = worst(judge.compare_deployed(GraphEvaluator.run(*deploy(plan))))
            except SessionError as failure:
                return failure
            return (
                WrongOutputError(f"its outputs are off by {error:.3g}") if error > limit else None
            )

        tuner, kept = Tuner(planner, compare, tolerance), Kept()
        for _ in range(_MOST_REPAIRS):
            plan, errors = tuner.tune(kept, lambda plan: GraphEvaluator.start(*deploy(plan)))
            failure = attempt(plan)
            self.graph.loads_on_cpu = failure is None or isinstance(failure, WrongOutputError)
            if not failure or worst(errors) > tolerance:
                return plan, errors
            if needs_kernels and not self.graph.loads_on_cpu:  # which a CPU is known to lack
                return plan, errors
            inherited = None if kept else attempt(None)
            if isinstance(inherited, WrongOutputError):  # as when integer operators are fused
                limit = inf
                if self.graph.loads_on_cpu:
                    return plan, errors
            elif inherited:
                self.warnings.append(f"onnxruntime runs neither source nor result: {failure}")
                return plan, errors
            if not (more := keep_what_will_not_run(tuner.planner, plan, failure, attempt)):
                break
            kept |= more
        raise InputError(
            f"{self.label}: onnxruntime cannot run the result ({failure}); "
            "keep that operator with --keep-op, or try --weights-only"
        )

    def _rescale(
        self, planner: GraphPlanner, judge: GraphJudge, measured: Measurement
    ) -> tuple[GraphPlanner, Measurement]:
        from fpconv.onnx.rescale import shift_weights

        means = self.measure(judge, "ReduceMean") or Measurement({}, {})
        flat = replace(self.flat, model=self._model)
        result = shift_weights(flat, planner, self.store, measured.peaks, means.peaks)
        self.graph.shifts = result.shifts
        if result.stuck:
            site, _, pinned_by, _ = result.stuck[0]
            cause = f", as {pinned_by} needs its true scale" if pinned_by else ""
            self.warnings.append(f"--rescale cannot shrink {site}{cause}, so it stays float32")
        if not result.shifts:
            return planner, measured
        self._model, self._typed = result.model, replace(self._typed, model=result.model)
        return self._make_planner(_WIDE, self.target), measured._replace(peaks=result.peaks)

    def _check_widened(self, result: ModelProto) -> None:
        self.graph.unverified = EXACT
        if self.runtime:
            failure = GraphEvaluator(self.runtime, result, self.store).find_failure()
            self.graph.loads_on_cpu = failure is None
            source = GraphEvaluator(self.runtime, self.source.model, self.store)
            if failure and not source.find_failure():
                raise InputError(
                    f"{self.label}: onnxruntime loads it, but not the result ({failure}); "
                    "keep that operator with --keep-op"
                )
            if failure:
                self.warnings.append(f"onnxruntime loads neither source nor result: {failure}")

    def _apply(self, plan: GraphPlan) -> None:
        rewritten = self._rewrite(plan)
        self._model = rewritten.model
        self.graph.casts_added += rewritten.casts_added
        for unit, why in plan.kept.items():
            if unit.node and unit.computes:
                self._nodes[unit.name] = unit.node.op_type, why
            elif unit.op in (INPUT, OUTPUT) and unit.name in self.requests.converted_io:
                self._public[unit.name] = why
        self._nodes |= {unit.name: None for unit in plan.changed if unit.computes}
        fills = {name for unit in plan.changed for name in unit.writes if name in self.weights}
        for name, reason in (plan.weights | dict.fromkeys(fills)).items():
            dtype = DType.of(FORMATS[plan.flow.source if reason else plan.flow.target])
            self.fates[name] = Fate(dtype, reason)

        self.graph.scaled_norms = len(plan.prescaled)
        for name, stand_in in plan.stand_ins.items():
            self.graph.constants.append(replace(stand_in, name=self.flat.listed[name]))
            fate = self.fates.get(name) or Fate(DType.of(FORMATS[plan.flow.source]))
            stats = Stats(elements=1, inexact=1, max_abs=abs(stand_in.before))
            self.fates[name] = fate._replace(stats=stats)

    def _sum_up(self, is_changed: bool) -> None:
        graph = self.graph
        kept = {name: found for name, found in self._nodes.items() if found}
        graph.kept = [KeptNode(name, op, why.detail) for name, (op, why) in kept.items()]
        graph.nodes, graph.nodes_converted = len(self._nodes), len(self._nodes) - len(graph.kept)
        before, after = _public_types(self.flat.model), _public_types(self._model)
        graph.converted_io = [
            n for n in after if after[n] != before.get(n) and n not in self._private
        ]
        may_rescale = self.target == TensorProto.FLOAT16 and not self.options.rescale
        graph.rescale_may_help = may_rescale and any(
            why == reasons.STREAM or (op, why) == ("Add", reasons.RANGE)
            for op, why in kept.values()
        )
        if self._public:
            listed = some_of(f"{name} ({why})" for name, why in self._public.items())
            self.warnings.append(f"in spite of --convert-io, these keep their type: {listed}")
        retyped = [n for n in self._private if n in self.fates and not self.fates[n].kept]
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
        has_doubles = self._typed.has(TensorProto.DOUBLE)
        return reasons.DOUBLE.detail if has_doubles else "no node computes in floats"


def _public_types(model: ModelProto) -> dict[str, TypeProto]:
    return {label.name: label.type for label in (*model.graph.input, *model.graph.output)}
