"""Calibrate a plan on real activations, and tighten it until it meets the tolerance."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from onnx import ModelProto

from fpconv.onnx import blame, reasons
from fpconv.onnx.flow import Step
from fpconv.onnx.inference import infer
from fpconv.onnx.judge import Errors, Judge, worst
from fpconv.onnx.plan import Plan, Planner
from fpconv.onnx.probe import measure_peaks
from fpconv.onnx.rewrite import rewrite
from fpconv.onnx.runtime import LoadError, RunError
from fpconv.onnx.store import Store
from fpconv.onnx.twin import twin_of

AIM = 0.75  # of the tolerance: a plan tuned to the very edge would miss it on other inputs
LEAST_SHARE = 0.1  # of nodes or of weights: a plan that converts less is no conversion
MAX_LOADS = 5


def calibrate(planner: Planner, judge: Judge) -> None:
    flow = planner.flow
    values = {
        name
        for name in flow.writer
        if flow.types[name] == flow.source_type and name not in planner.weights
    }
    with suppress(RunError):  # the static rules then stay as strict as they were
        planner.calibrate(measure_peaks(judge.runtime, judge.twin, values, judge.source_feeds))


def keep_what_will_not_load(planner: Planner, load: Callable[[Plan], None]) -> dict[Step, str]:
    """A schema may allow a type that onnxruntime has no kernel for. Its message names the node."""
    kept: dict[Step, str] = {}
    for _ in range(MAX_LOADS):
        plan = planner.plan(kept)
        try:
            load(plan)
            break
        except LoadError as error:
            operators = {
                step.node.op_type
                for step in plan.changed
                if step.node
                and step.computes
                and any(
                    text in error.detail
                    for text in (f"'{step.name}'", f"({step.name})", f" {step.node.op_type}(")
                )
            }
            if not operators:
                raise
            kept |= {
                s: reasons.RUNTIME for s in plan.changed if s.node and s.node.op_type in operators
            }
    return kept


class Tuner:
    def __init__(
        self, flat: ModelProto, planner: Planner, store: Store, judge: Judge, tolerance: float
    ) -> None:
        self._flat, self._planner, self._store = flat, planner, store
        self._judge, self._tolerance = judge, tolerance

    def errors(self, plan: Plan) -> Errors:
        model = rewrite(self._flat, plan, self._store).model
        return self._judge.errors(
            model, twin_of(model, infer(model, "the result").types, self._store)
        )

    def tune(self, kept: dict[Step, str]) -> tuple[Plan, Errors]:
        """A plan within the tolerance, or else the first plan, with its errors."""
        first = self._planner.plan(kept)
        errors = self.errors(first)
        if worst(errors) > self._tolerance:
            self._judge.set_aside_random_outputs(self._tolerance / 2)
            errors |= dict.fromkeys(self._judge.random)
        if worst(errors) <= self._tolerance:
            return first, errors

        narrowed = set(first.converted_weights)
        suspects = [
            step
            for step in first.flow.steps
            if step.computes and (step not in first.kept or not narrowed.isdisjoint(step.inputs))
        ]

        def plan_for(cleared: Sequence[Step], why: str = reasons.BLAMED_WITH_WEIGHTS) -> Plan:
            blamed = set(suspects).difference(cleared)
            return self._planner.plan(kept | {step: why for step in suspects if step in blamed})

        # What is left with every suspect kept, such as the rounding of converted inputs.
        floor = worst(self.errors(plan_for([])))
        if floor > self._tolerance or not suspects:
            return first, errors
        aim = floor + AIM * (self._tolerance - floor)
        cleared = blame.clear(
            suspects,
            lambda group: _above(worst(self.errors(plan_for(group))), floor),
            worst(errors),
            _above(aim, floor),
        )
        for why, limit in ((reasons.BLAMED, aim), (reasons.BLAMED_WITH_WEIGHTS, self._tolerance)):
            plan = plan_for(cleared, why)
            if (
                self._share(plan, first) >= LEAST_SHARE
                and worst(found := self.errors(plan)) <= limit
            ):
                return plan, found
        return first, errors

    def _share(self, plan: Plan, first: Plan) -> float:
        def nodes(plan: Plan) -> int:
            return sum(step.computes for step in plan.changed)

        def values(plan: Plan) -> int:
            return sum(self._planner.weights[name].count for name in plan.converted_weights)

        return max(count(plan) / (count(first) or 1) for count in (nodes, values))


def _above(error: float, floor: float) -> float:
    """The part of an error that is not the floor, as independent errors add as squares."""
    return float(max(error * error - floor * floor, 0) ** 0.5)
