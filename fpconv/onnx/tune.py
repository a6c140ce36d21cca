"""Tighten a plan until it meets the tolerance, and until onnxruntime runs the result."""

from collections.abc import Callable, Sequence
from math import hypot, inf
from typing import Generic, NamedTuple, TypeVar

from fpconv.core.reasons import Reason
from fpconv.graph import reasons
from fpconv.graph.flow import Kept, Unit
from fpconv.inference.onnxruntime.evaluator import SessionError
from fpconv.onnx.judge import Errors, worst
from fpconv.onnx.plan import GraphPlan, GraphPlanner
from fpconv.onnx.rules.counting import find_before_rounding

Suspect = TypeVar("Suspect")

MAX_SPLITS = 24  # of two runs each
MAX_CHECKS = 6

AIM = 0.75  # of the tolerance: a plan tuned to the very edge would miss it on other inputs
LEAST_SHARE = 0.1  # of nodes or of weights: a plan that converts less is no conversion
_SIMILAR = 1.25  # islands that cut the error by less than this are not what it needs


class _Suspects(NamedTuple, Generic[Suspect]):
    members: Sequence[Suspect]
    error: float


def clear_suspects(
    suspects: Sequence[Suspect],
    error_of: Callable[[Sequence[Suspect]], float],
    error: float,
    aim: float,
    worth: Callable[[Suspect], float],
) -> list[Suspect]:
    """Find as many suspects as can be converted within `aim`, in a bounded number of runs.

    `error` is that of converting all. Each run converts one group alone. Groups with too much error
    are halved, the largest first, until the errors of the rest add up to little. The groups that
    cost least for their worth are then cleared together, and a run checks that.
    """
    groups = [_Suspects(suspects, error)]
    for _ in range(MAX_SPLITS):
        divisible = [group for group in groups if len(group.members) > 1]
        if hypot(*(group.error for group in divisible)) <= aim:
            break
        # Beyond a few times the aim, more error says nothing about how many are to blame.
        group = max(
            divisible, key=lambda group: min(group.error, 2 * aim) ** 2 * len(group.members) ** 0.5
        )
        groups.remove(group)
        middle = len(group.members) // 2
        halves = group.members[:middle], group.members[middle:]
        groups += [_Suspects(half, error_of(half)) for half in halves]

    groups.sort(key=lambda group: min(group.error, 1e9) ** 2 / sum(map(worth, group.members)))
    groups = [group for group in groups if group.error <= aim]

    def members(count: int) -> list[Suspect]:
        return [suspect for group in groups[:count] for suspect in group.members]

    good, bad = 0, len(groups) + 1
    count = max(n for n in range(bad) if hypot(*(group.error for group in groups[:n])) <= aim)
    for _ in range(MAX_CHECKS):
        if good < count < bad:
            good, bad = (count, bad) if error_of(members(count)) <= aim else (good, count)
        count = (good + bad) // 2
    return members(good)


def keep_what_will_not_run(
    planner: GraphPlanner,
    plan: GraphPlan,
    failure: SessionError,
    attempt: Callable[[GraphPlan], SessionError | None],
) -> Kept:
    """Find the nodes to keep so that onnxruntime runs the result.

    A schema may allow a type that it has no kernel for, and its message names the node. After a
    crash, which names none, the operators are searched.
    """
    nodes = {unit: unit.node for unit in plan.changed if unit.node and unit.computes}

    def all_but(operators: Sequence[str]) -> Kept:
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
    return all_but(clear_suspects(operators, error_of, inf, 0.0, lambda operator: 1))


class Tuner:
    """Searches for a plan within a tolerance. `planner` is the one that made the last plan."""

    def __init__(
        self, planner: GraphPlanner, errors: Callable[[GraphPlan], Errors], tolerance: float
    ) -> None:
        self.errors, self._tolerance = errors, tolerance
        self.planner = self._cautious = planner

    def tune(self, kept: Kept, hopeful: Callable[[GraphPlan], None]) -> tuple[GraphPlan, Errors]:
        """Find a plan within the tolerance, or else give the first plan, with its errors.

        `hopeful` is told of the first plan before it is tried.
        """
        self.planner = self._cautious.relax()
        hopeful(first := self.planner.plan(kept))
        first, errors = self._choose_islands(first, kept)
        missed = worst(errors) > self._tolerance
        if missed and (found := find_before_rounding(first.flow, self.planner.data)):
            kept = kept | found
            self.planner = self._cautious.relax()
            first, errors = self._choose_islands(self.planner.plan(kept), kept)
        if worst(errors) <= self._tolerance:
            return first, errors
        return self._blame(kept, first, errors)

    def _choose_islands(self, plan: GraphPlan, kept: Kept) -> tuple[GraphPlan, Errors]:
        """Drop the islands that the measured ranges do not need, unless the error needs them."""
        errors = self.errors(plan)
        is_good = worst(errors) <= AIM * self._tolerance
        if is_good or plan.is_like(cautious := self._cautious.plan(kept)):
            return plan, errors
        others = self.errors(cautious)
        bold, safe = worst(errors), worst(others)
        if bold < _SIMILAR * safe < inf and not safe <= self._tolerance < bold:
            return plan, errors
        self.planner = self._cautious
        return cautious, others

    def _blame(self, kept: Kept, first: GraphPlan, errors: Errors) -> tuple[GraphPlan, Errors]:
        sizes = {name: self.planner.weights[name].count for name in first.converted_weights}
        suspects = [
            unit
            for unit in first.flow.units
            if unit.computes and (unit not in first.kept or sizes.keys() & unit.inputs)
        ]
        nodes, values = sum(unit.computes for unit in first.changed) or 1, sum(sizes.values()) or 1

        def plan_for(
            cleared: Sequence[Unit], why: Reason = reasons.BLAMED_WITH_WEIGHTS
        ) -> GraphPlan:
            spared = set(cleared)
            return self.planner.plan(kept | {s: why for s in suspects if s not in spared})

        def worth(unit: Unit) -> float:
            return 1 / nodes + sum(sizes.get(name, 0) for name in unit.inputs) / values

        def is_substantial(plan: GraphPlan) -> bool:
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

        cleared = clear_suspects(suspects, error_of, worst(errors), _above(aim, floor), worth)
        for why, limit in ((reasons.BLAMED, aim), (reasons.BLAMED_WITH_WEIGHTS, self._tolerance)):
            plan = plan_for(cleared, why)
            if is_substantial(plan) and worst(found := self.errors(plan)) <= limit:
                return plan, found
        return first, errors


def _above(error: float, floor: float) -> float:
    """Take the floor out of an error, as independent errors add as squares."""
    return float(max(error * error - floor * floor, 0) ** 0.5)
