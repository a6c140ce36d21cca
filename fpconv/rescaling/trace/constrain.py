"""Read a tape, and state its constraints."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from fpconv.rescaling.trace import bands
from fpconv.rescaling.trace.experts import counterparts
from fpconv.rescaling.trace.rules import (
    PRODUCTS,
    RULES,
    AnyDegree,
    exponent_of,
    is_scale_free,
    times,
)
from fpconv.rescaling.trace.tape import (
    MAX_EPSILON,
    Buffer,
    Magnitudes,
    TracedOp,
    TracedTensor,
    Uses,
    uses_of,
)
from fpconv.rescaling.trace.weights import Banding, Unknowns, Weights
from fpconv.shifts.constraints import ZERO, Constraints, Degree, Site

_PASSING = {"add", "mul", "div", "pow", "_to_copy", "clone", "where", "masked_fill"}
_SATURATING = {"tanh", "sigmoid", "erf"}
_MASKING = {"_softmax", "_safe_softmax", "exp"}
_MASK_RATIO = 1e3  # a mask lies at least this much further below zero than any value above


class TapeReader:
    """Reads a tape by the rules. Making one fills in `constraints` and `unknowns`.

    `epsilons` names the unknown, by module and value, of each epsilon that can be scaled.
    """

    def __init__(
        self, steps: list[TracedOp], weights: Weights, epsilons: Mapping[tuple[str, float], str]
    ) -> None:
        self.constraints = Constraints()
        self.unknowns = Unknowns(weights, self.constraints)
        self._epsilons, self._uses = epsilons, uses_of(steps)
        self._degrees: dict[Buffer, AnyDegree] = {}
        self._bands: dict[Buffer, tuple[int, tuple[int, ...], list[AnyDegree]]] = {}
        self._row_edges: dict[Buffer, tuple[int, ...]] = {}
        self._makers: dict[Buffer, tuple[str, ...]] = {}
        self._fixed_by: dict[Buffer, Site] = {}  # the operator that gave a value its fixed scale
        self._patched = {step.patched for step in steps}
        self._harmless = _find_harmless(steps, self._uses)
        for self._step in steps:
            self._read(self._step)
        others = counterparts(weights.tensors, self.unknowns.bandings)
        for name, used in others.items():
            self.unknowns.tie_to(name, used)
        self.unused = [name for name, used in others.items() if not used]

    def degree(self, operand: Any) -> AnyDegree:
        if not isinstance(operand, TracedTensor):
            return None if is_scale_free(operand) else ZERO
        node = operand.node
        if node.weight:
            return self._weight_degree(operand)
        if node in self._bands:
            width, edges, degrees = self._bands[node]
            return degrees[bisect_right(edges, bands.columns(operand, width).start)]
        return self._degrees.get(node, ZERO)

    def tie(self, step: TracedOp, *degrees: AnyDegree) -> AnyDegree:
        known = [degree for degree in degrees if degree is not None]
        site = step.site
        if step.operator == "add" and (cause := self._fixed_operand(step)):
            site = Site(f"its sum with the output of {cause.operator}", cause.place)
        return self.constraints.tie(site, *known) if known else None

    def _fixed_operand(self, step: TracedOp) -> Site | None:
        return next(filter(None, (self._fixed_by.get(view.node) for view in step.operands)), None)

    def pin(self, step: TracedOp) -> Degree:
        self.tie(step, ZERO, *map(self.degree, step.operands))
        return ZERO

    def norm(self, step: TracedOp, variance: AnyDegree, power: float = 0.5) -> None:
        if variance is not None and step.epsilon:
            name = self._epsilons.get((step.site.place, step.epsilon))
            epsilon = self.constraints.unknown(name) if name else ZERO
            self.constraints.norm(step.site, variance, step.share * 2 * power, epsilon)

    def has_epsilon(self, step: TracedOp) -> bool:
        return 0 < step.epsilon <= MAX_EPSILON or (step.site.place, step.epsilon) in self._epsilons

    def divides_by(self, step: TracedOp) -> float:
        powers = set()
        for user, view in self._uses.get(step.results[0].node, ()):
            if user.operator == "div" and view is user.args["other"]:
                powers.add(1.0)
            elif user.operator == "_to_copy":
                powers.add(self.divides_by(user))
            elif (exponent := exponent_of(user)) < 0:
                powers.add(-exponent)
            else:
                powers.add(exponent and exponent * self.divides_by(user))
        return max(powers) if powers and all(powers) else 0

    def with_offset(self, step: TracedOp, weight: str, offset: float) -> Degree:
        return self.unknowns.degrees(step.site, weight, Banding(offset=float(offset)))[0]

    def _weight_degree(self, view: TracedTensor) -> Degree:
        name, site = view.node.weight, self._step.site
        weight = self.unknowns.weights.tensors[name]
        if view.node not in self._row_edges:
            views = [each for _, each in self._uses[view.node]]
            self._row_edges[view.node] = bands.row_edges(views, weight)
        edges = self._row_edges[view.node]
        band = bisect_right(edges, bands.first_row(view, weight)) if edges else 0
        return self.unknowns.degrees(site, name, Banding(edges))[band]

    def _read(self, step: TracedOp) -> None:
        makers = self._makers_of(step)
        self._makers.update((view.node, makers) for view in step.results)
        if step.operator in bands.FUSING and self._read_fused(step):
            return
        degree = RULES.get(step.operator, TapeReader.pin)(self, step)
        if not step.results:
            return
        first, *others = (view.node for view in step.results)
        if step.patched:
            degree = self.tie(step, degree, self._degrees.get(step.patched, ZERO))
        if not first.is_float:
            degree = self.tie(step, ZERO, degree)
        if any(node.is_float and node in self._uses for node in others):  # such as a norm's mean
            self.pin(step)
        self._degrees[first] = degree
        if degree == ZERO:
            pins = step.operator not in RULES and makers
            if cause := step.site if pins else self._fixed_operand(step):
                self._fixed_by[first] = cause
        if degree is not None and first.magnitudes and first not in self._harmless:
            self._observe(step, degree, first.magnitudes)

    def _read_fused(self, step: TracedOp) -> bool:
        """Give each band of a product's columns its own degree, if its users allow that."""
        left, right, added = PRODUCTS[step.operator]
        result, bias = step.results[0], None if added is None else step.arg(added)
        width, node = result.shape[-1], result.node
        if (
            not (width and result.strides[-2:] == (width, 1))
            or step.patched
            or node in self._patched
        ):
            return False
        views = [view for _, view in self._uses.get(node, ())]
        if not (edges := bands.edges_between(views, width)):
            return False
        tensors, bandings = self.unknowns.weights.tensors, []
        for view in filter(None, (step.arg(right), bias)):
            name = view.node.weight
            axis = bands.axis_of_columns(view, tensors[name]) if name else None
            if axis is None or view.shape[-1] != width:
                return False
            bandings.append((name, Banding(edges, axis)))
        values = self.degree(step.arg(left))
        columns = zip(*(self.unknowns.degrees(step.site, *pair) for pair in bandings), strict=True)
        degrees = [self.tie(step, times(values, weight), *rest) for weight, *rest in columns]
        self._bands[node] = width, edges, degrees
        for view in views:
            if view.magnitudes and (degree := self.degree(view)) is not None:
                self._observe(step, degree, view.magnitudes)
        return True

    def _observe(self, step: TracedOp, degree: Degree, size: Magnitudes) -> None:
        node = step.results[0].node
        takers = (v.node.weight for user, _ in self._uses.get(node, ()) for v in user.operands)
        weights = (*self._makers[node], *filter(None, takers))
        self.constraints.activation(degree, step.site, size.peak, size.typical, weights)

    def _makers_of(self, step: TracedOp) -> tuple[str, ...]:
        """The step's own weights, or else those that made its largest operand."""
        nodes = [view.node for view in step.operands]
        own = tuple(node.weight for node in nodes if node.weight)
        made = [node for node in nodes if self._makers.get(node)]
        if not made or (own and step.operator != "add"):
            return own
        largest = max(made, key=lambda node: (node.magnitudes or Magnitudes()).peak)
        return self._makers[largest][:2] + own


def _find_harmless(steps: list[TracedOp], uses: Uses) -> set[Buffer]:
    """Find the values whose overflow changes nothing, as they only reach operators that take an
    infinity well: the cube inside a tanh GELU, or a mask of -1e9."""
    any_sign: set[Buffer] = set()
    negative: set[Buffer] = set()

    def absorbs(user: TracedOp, view: TracedTensor, nodes: set[Buffer]) -> bool:
        masks = user.operator in _MASKING or view is user.args.get("attn_mask")
        passes = user.operator in _PASSING and user.results[0].node in nodes
        return user.operator in _SATURATING or passes or (masks and nodes is negative)

    for step in reversed(steps):
        if step.operator in _PASSING and (node := step.results[0].node) in uses:
            for nodes in (any_sign, negative):
                if all(absorbs(user, view, nodes) for user, view in uses[node]):
                    nodes.add(node)
    sizes = ((node, node.magnitudes) for node in negative if node.magnitudes)
    return any_sign | {node for node, size in sizes if size.highest * _MASK_RATIO < size.peak}
