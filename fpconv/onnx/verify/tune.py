"""Tighten a plan until it meets the tolerance, and until onnxruntime runs the result."""

from collections.abc import Callable, Sequence
from math import inf

from fpconv.graph import reasons
from fpconv.graph.flow import Unit
from fpconv.onnx.convert.plan import GraphPlanner, Plan
from fpconv.onnx.convert.rewrite import Rewritten
from fpconv.onnx.convert.rules.counting import before_rounding
from fpconv.onnx.verify import blame
from fpconv.onnx.verify.judge import Errors, Judge, worst
from fpconv.onnx.verify.runtime import RunError

AIM = 0.75  # of the tolerance: a plan tuned to the very edge would miss it on other inputs
LEAST_SHARE = 0.1  # of nodes or of weights: a plan that converts less is no conversion
_SIMILAR = 1.25  # islands that cut the error by less than this are not what it needs


def keep_what_will_not_run(
    planner: GraphPlanner, plan: Plan, failure: RunError, attempt: Callable[[Plan], RunError | None]
) -> dict[Unit, str]:
    """A schema may allow a type that onnxruntime has no kernel for, and its message names the
    node. After a crash, which names none, the operators are searched."""
    nodes = {unit: unit.node for unit in plan.changed if unit.node and unit.computes}

    def all_but(operators: Sequence[str]) -> dict[Unit, str]:
        return {u: reasons.RUNTIME for u, node in nodes.items() if node.op_type not in operators}

    def error_of(operators: Sequence[str]) -> float:
        return inf if attempt(planner.plan(plan.kept | all_but(operators))) else 0.0

    named = {
        node.op_type
        for node in nodes.values()
        for mention in (f"'{node.name}'", f"({node.name})", f" {node.op_type}(")
        if mention in failure.detail
    }
    operators = list(dict.fromkeys(node.op_type for node in nodes.values()))
    if named or not operators:
        return all_but([operator for operator in operators if operator not in named])
    return all_but(blame.clear(operators, error_of, inf, 0.0, lambda operator: 1))


class Tuner:
    """`planner` is the one that the last plan came from."""

    def __init__(
        self,
        planner: GraphPlanner,
        rewrite: Callable[[Plan], Rewritten],
        judge: Judge,
        tolerance: float,
    ) -> None:
        self._rewrite, self._judge, self._tolerance = rewrite, judge, tolerance
        self.planner = self._cautious = planner

    def errors(self, plan: Plan) -> Errors:
        result = self._rewrite(plan)
        return self._judge.errors(result.model, result.types)

    def tune(self, kept: dict[Unit, str], hopeful: Callable[[Plan], None]) -> tuple[Plan, Errors]:
        """A plan within the tolerance, or else the first plan, with its errors.

        `hopeful` is told of the first plan before it is tried.
        """
        self.planner = self._cautious.relaxed()
        hopeful(first := self.planner.plan(kept))
        first, errors = self._bold_or_cautious(first, kept)
        if worst(errors) > self._tolerance and (
            found := before_rounding(first.flow, self.planner.data)
        ):
            kept = kept | found
            self.planner = self._cautious.relaxed()
            first, errors = self._bold_or_cautious(self.planner.plan(kept), kept)
        if worst(errors) <= self._tolerance:
            return first, errors
        return self._blame(kept, first, errors)

    def _bold_or_cautious(self, plan: Plan, kept: dict[Unit, str]) -> tuple[Plan, Errors]:
        """Without the islands that the measured ranges do not need, unless the error does."""
        errors = self.errors(plan)
        if worst(errors) <= AIM * self._tolerance or plan.is_like(
            cautious := self._cautious.plan(kept)
        ):
            return plan, errors
        others = self.errors(cautious)
        bold, safe = worst(errors), worst(others)
        if bold < _SIMILAR * safe < inf and not safe <= self._tolerance < bold:
            return plan, errors
        self.planner = self._cautious
        return cautious, others

    def _blame(self, kept: dict[Unit, str], first: Plan, errors: Errors) -> tuple[Plan, Errors]:
        sizes = {name: self.planner.weights[name].count for name in first.converted_weights}
        suspects = [
            unit
            for unit in first.flow.units
            if unit.computes and (unit not in first.kept or sizes.keys() & unit.inputs)
        ]
        nodes, values = sum(unit.computes for unit in first.changed) or 1, sum(sizes.values()) or 1

        def plan_for(cleared: Sequence[Unit], why: str = reasons.BLAMED_WITH_WEIGHTS) -> Plan:
            spared = set(cleared)
            return self.planner.plan(kept | {s: why for s in suspects if s not in spared})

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
