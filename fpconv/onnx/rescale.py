"""Powers of two for the weights, which keep a graph's function and shrink its activations.

This states what each operator demands, and the solver that serves torch models does the rest. An
operator with no rule is pinned. A spelled-out norm needs none: its epsilon is one more constant.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ldexp

from onnx import ModelProto, helper

from fpconv.containers.onnx import weights_in
from fpconv.containers.onnx_model import FORMATS
from fpconv.graph import reasons
from fpconv.graph.edit import copied, nodes_in
from fpconv.graph.flatten import FlatModel
from fpconv.graph.flow import LINK, Unit
from fpconv.graph.store import WeightStore
from fpconv.onnx.plan import GraphPlanner
from fpconv.onnx.rules.operators import MOVING, NORMS, POWERS, SCALING
from fpconv.onnx.rules.ranges import HEADROOM
from fpconv.shifts.constraints import ZERO, Constraints, Degree, Site
from fpconv.shifts.solve import HEALTHY_HEADROOM, Stuck, solve

# The result has the one degree of all the operands.
_ALIKE = (MOVING - {LINK, "ScatterND", "ScatterElements"}) | SCALING
_PRODUCTS = ("Mul", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_DEFAULT_EPSILON = 1e-5


@dataclass
class ShiftedGraph:
    model: ModelProto
    shifts: dict[str, int]  # by listed name
    peaks: dict[str, float]
    stuck: list[Stuck]


def shift_weights(
    flat: FlatModel,
    planner: GraphPlanner,
    store: WeightStore,
    peaks: Mapping[str, float],
    means: Mapping[str, float],
) -> ShiftedGraph:
    """Shift a model's weights so that its activations fit the target.

    `planner` is not calibrated, so it says what the static rules leave in float32 anyway.
    """
    tracer = _GraphTracer(flat.listed, planner, store)
    tracer.trace(peaks, means)
    solution = solve(tracer.constraints, FORMATS[planner.flow.target])
    exponents = solution.exponents
    if not exponents:
        return ShiftedGraph(flat.model, {}, dict(peaks), solution.stuck)
    model = copied(flat.model)
    weights = weights_in(model)
    store.shift(
        model,
        {w: flat.listed[n] for n, w in weights.items() if flat.listed.get(n) in exponents},
        exponents,
    )
    for node in nodes_in(model.graph):
        if exponent := round(2 * tracer.normalised.get(node.name, ZERO).at(exponents)):
            if all(attribute.name != "epsilon" for attribute in node.attribute):
                node.attribute.append(helper.make_attribute("epsilon", _DEFAULT_EPSILON))
            epsilon = next(a for a in node.attribute if a.name == "epsilon")
            epsilon.f = ldexp(epsilon.f, exponent)
    shifted = {name: peak * 2 ** tracer.degree(name).at(exponents) for name, peak in peaks.items()}
    return ShiftedGraph(model, exponents, shifted, solution.stuck)


class _GraphTracer:
    def __init__(
        self, listed: Mapping[str, str], planner: GraphPlanner, store: WeightStore
    ) -> None:
        self.flow, self.weights, self.store = planner.flow, planner.weights, store
        self.plan, self.constraints = planner.plan(), Constraints()
        self.normalised: dict[str, Degree] = {}  # of the input, for each norm's node
        self._degrees: dict[str, Degree] = {}
        movable = [self.weights[name] for name in self.plan.weights if self._may_shift(name)]
        for weight, mean in zip(movable, store.mean_sizes(movable), strict=True):
            name = listed[weight.name]
            self._degrees[weight.name] = (
                self.constraints.unknown(name)  # it stays float32, and any power of two fits
                if self.plan.weights[weight.name]
                else self.constraints.weight(name, planner.extents[weight].peak, mean)
            )

    def _may_shift(self, name: str) -> bool:
        weight, why = self.weights[name], self.plan.weights[name]
        if weight.sparse or name in self.flow.writer or reasons.is_exact(why):
            return False
        # Runtimes fuse patterns, such as a GELU's, by the values of their factors.
        readers = self.flow.after([name], lambda unit: unit.op == "Identity")
        return weight.count > 1 or all(unit.op in _ALIKE for unit in readers)

    def degree(self, name: str | None) -> Degree:
        return self._degrees.get(name or "", ZERO)

    def trace(self, peaks: Mapping[str, float], means: Mapping[str, float]) -> None:
        narrow = {
            name for unit in self.plan.changed for name in (*unit.reads.values(), *unit.writes)
        }
        for unit in self.flow.units:
            site = Site(unit.node.op_type if unit.node else "the model's output", unit.name)
            if degree := self._state(unit, site):
                self._degrees |= dict.fromkeys(unit.outputs, degree)
            for name in unit.outputs:
                if name in narrow and name in peaks:
                    # So that the solver's idea of enough headroom is the planner's.
                    peak = peaks[name] * HEADROOM / HEALTHY_HEADROOM
                    self.constraints.activation(self.degree(name), site, peak, means.get(name, 0))

    def _state(self, unit: Unit, site: Site) -> Degree:
        """State what a unit demands of its operands, and give the degree of its result."""
        state, op = self.constraints, unit.op
        operands = [self.degree(name) for name in unit.inputs]
        first, second, third = (self.degree(unit.operand(position)) for position in range(3))
        if unit.barred or not operands:
            return state.pin(site, *operands)
        if op in _ALIKE:
            return state.tie(site, *operands)
        if op == "Einsum":
            return sum(operands, ZERO)
        if op in _PRODUCTS:
            return state.tie(site, first + second, *([third] if unit.operand(2) else []))
        if op == "Div":
            return first - second
        if op == "Resize" and unit.node:
            state.pin(site, *(self.degree(name) for name in unit.fixed_reads.values()))
            if not any(a.name == "extrapolation_value" and a.f for a in unit.node.attribute):
                return first
        if op in NORMS and len(unit.outputs) == 1:
            self.normalised[unit.name] = first
            return state.tie(site, second, *([third] if unit.operand(2) else []))
        if (power := self._power(unit)) is not None:
            state.pin(site, second)
            return first * power
        return state.pin(site, *operands)

    def _power(self, unit: Unit) -> float | None:
        exponent = self.weights.get(unit.node.input[-1]) if unit.node else None
        if unit.op == "Pow" and exponent and exponent.count == 1:
            power = float(self.store.array(exponent)[0])
            return power if (2 * power).is_integer() else None
        return POWERS.get(unit.op)
