"""Calibrate a plan on real activations, and tighten it until it meets the tolerance."""

from collections.abc import Callable, Sequence

from onnx import ModelProto

from fpconv.onnx import reasons
from fpconv.onnx.convert.plan import GraphPlanner, Plan
from fpconv.onnx.convert.rewrite import rewrite
from fpconv.onnx.convert.rules.counting import before_quantisation
from fpconv.onnx.graph.flow import Unit
from fpconv.onnx.graph.store import Store
from fpconv.onnx.verify import blame
from fpconv.onnx.verify.judge import Errors, Judge, worst
from fpconv.onnx.verify.probe import measure_peaks
from fpconv.onnx.verify.runtime import LoadError
from fpconv.onnx.verify.twin import twin_of

AIM = 0.75  # of the tolerance: a plan tuned to the very edge would miss it on other inputs
LEAST_SHARE = 0.1  # of nodes or of weights: a plan that converts less is no conversion
MAX_LOADS = 5


def calibrate(planner: GraphPlanner, judge: Judge) -> None:
    flow = planner.flow
    tensors = {name for name in flow.writer if flow.types[name] == flow.source_type}
    activations = tensors - planner.weights.keys()
    planner.calibrate(measure_peaks(judge.runtime, judge.twin, activations, judge.source_feeds))


def keep_what_will_not_load(
    planner: GraphPlanner, load: Callable[[Plan], LoadError | None]
) -> tuple[dict[Unit, str], LoadError | None]:
    """A schema may allow a type that onnxruntime has no kernel for. Its message names the node."""
    kept: dict[Unit, str] = {}
    for _ in range(MAX_LOADS):
        plan = planner.plan(kept)
        if (failure := load(plan)) is None:
            return kept, None
        nodes = {unit: unit.node for unit in plan.changed if unit.node and unit.computes}
        named = {
            node.op_type
            for node in nodes.values()
            for mention in (f"'{node.name}'", f"({node.name})", f" {node.op_type}(")
            if mention in failure.detail
        }
        if not named:
            break
        kept |= {unit: reasons.RUNTIME for unit, node in nodes.items() if node.op_type in named}
    return {}, failure


class Tuner:
    def __init__(
        self, flat: ModelProto, planner: GraphPlanner, store: Store, judge: Judge, tolerance: float
    ) -> None:
        self._flat, self._planner, self._store = flat, planner, store
        self._judge, self._tolerance = judge, tolerance

    def errors(self, plan: Plan) -> Errors:
        result = rewrite(self._flat, plan, self._store)
        return self._judge.errors(result.model, twin_of(result.model, result.types, self._store))

    def tune(self, kept: dict[Unit, str]) -> tuple[Plan, Errors]:
        """A plan within the tolerance, or else the first plan, with its errors."""
        first = self._planner.plan(kept)
        errors = self.errors(first)
        if worst(errors) > self._tolerance and (units := before_quantisation(first.flow)):
            kept = kept | dict.fromkeys(units, reasons.BEFORE_QUANTISATION)
            first = self._planner.plan(kept)
            errors = self.errors(first)
        if worst(errors) <= self._tolerance:
            return first, errors
        return self._blame(kept, first, errors)

    def _blame(self, kept: dict[Unit, str], first: Plan, errors: Errors) -> tuple[Plan, Errors]:
        sizes = {name: self._planner.weights[name].count for name in first.converted_weights}
        suspects = [
            unit
            for unit in first.flow.units
            if unit.computes and (unit not in first.kept or sizes.keys() & unit.inputs)
        ]
        nodes, values = sum(unit.computes for unit in first.changed) or 1, sum(sizes.values()) or 1

        def plan_for(cleared: Sequence[Unit], why: str = reasons.BLAMED_WITH_WEIGHTS) -> Plan:
            spared = set(cleared)
            return self._planner.plan(kept | {s: why for s in suspects if s not in spared})

        def worth(unit: Unit) -> float:
            return 1 / nodes + sum(sizes.get(name, 0) for name in unit.inputs) / values

        def is_substantial(plan: Plan) -> bool:
            node_share = sum(unit.computes for unit in plan.changed) / nodes
            weight_share = sum(sizes.get(name, 0) for name in plan.converted_weights) / values
            return max(node_share, weight_share) >= LEAST_SHARE

        # What is left with every suspect kept, such as the rounding of converted inputs.
        floor = worst(self.errors(plan_for([])))
        if floor > self._tolerance or not suspects:
            return first, errors
        aim = floor + AIM * (self._tolerance - floor)

        def error_of(group: Sequence[Unit]) -> float:
            return _above(worst(self.errors(plan_for(group))), floor)

        cleared = blame.clear(suspects, error_of, worst(errors), _above(aim, floor), worth)
        for why, limit in ((reasons.BLAMED, aim), (reasons.BLAMED_WITH_WEIGHTS, self._tolerance)):
            plan = plan_for(cleared, why)
            if is_substantial(plan) and worst(found := self.errors(plan)) <= limit:
                return plan, found
        return first, errors


def _above(error: float, floor: float) -> float:
    """The part of an error that is not the floor, as independent errors add as squares."""
    return float(max(error * error - floor * floor, 0) ** 0.5)
