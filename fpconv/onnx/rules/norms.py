"""A norm that is spelled out stays whole.

Squares overflow float16 from 256 up, and vanish below 0.0002. A norm is a square, then a sum or a
mean, then arithmetic on that statistic until it scales the data. Everything from the data to that
scaling is kept, the centring included. The learned gain after it is not part of it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from fpconv.graph.flow import LINK, Flow, Unit
from fpconv.graph.types import Port
from fpconv.onnx.rules.operators import MOVING, POWERS, SCALING

_MEANS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_SQUARING_MEANS = ("ReduceSumSquare", "ReduceL2")
_RESHAPING = MOVING - {LINK, "Concat", "Where"}
_ON_STATISTIC = _RESHAPING | {"Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu", "Abs"}
_ROOTS = ("Sqrt", "Pow", "Reciprocal")


def find(flow: Flow, is_data: Callable[[str], bool]) -> Iterator[list[Unit]]:
    """List the units of each norm."""
    for unit in flow.units:
        if unit.op in _SQUARING_MEANS:
            tail, scales = _follow_statistic(flow, unit, is_data)
            if scales:
                yield [*_find_centring(flow, unit), unit, *tail]
        elif _squares(unit, is_data):
            reached = flow.after(unit.outputs, lambda later: later.op in _RESHAPING)
            for mean in (later for later in reached if later.op in _MEANS):
                tail, _ = _follow_statistic(flow, mean, is_data)
                yield [*_find_centring(flow, unit), unit, mean, *tail]


class NormScale(NamedTuple):
    """How a norm's values grow with its input: each as the input to the power of its degree."""

    source: str
    ports: list[Port]  # where the norm reads it
    degrees: dict[str, float]
    epsilons: dict[str, float]  # at most one, with the degree of what it guards


def scale_of(flow: Flow, norm: list[Unit], scalars: Mapping[str, float]) -> NormScale | None:
    """Work out a norm's degrees, or None unless its result is the same for any scale of input."""
    units = sorted(set(norm), key=flow.position.__getitem__)
    made = {name for unit in units for name in unit.outputs}
    sources = {n for unit in units for n in unit.inputs if n not in made and n not in scalars}
    if len(sources) != 1:
        return None
    (source,) = sources
    degrees = {source: 1.0}
    epsilons: dict[str, float] = {}
    for unit in units:
        first, second = (degrees.get(unit.operand(at) or "", 0.0) for at in (0, 1))
        alike = {degrees[name] for name in unit.inputs if name in degrees}
        if unit.op == "Pow" and unit.node and unit.node.input[1] in scalars:
            degree = first * scalars[unit.node.input[1]]
        elif unit.op in ("Mul", "Div"):
            degree = first + second if unit.op == "Mul" else first - second
        elif unit.op in POWERS:
            degree = first * POWERS[unit.op]
        elif len(alike) == 1 and (unit.op in SCALING or unit.op in _RESHAPING or unit.op == "Clip"):
            degree = alike.pop()
            epsilons |= {name: degree for name in unit.inputs if scalars.get(name)}
        else:
            return None
        degrees |= dict.fromkeys(unit.outputs, degree)
    leaving = (name for name in made if not set(units).issuperset(flow.readers[name]))
    if any(degrees[name] for name in leaving) or len(epsilons) > 1:
        return None
    if not all(0 < scalars[name] < 1 for name in epsilons):
        return None
    ports = [port for unit in units for port, name in unit.reads.items() if name == source]
    return NormScale(source, ports, degrees, epsilons)


def _squares(unit: Unit, is_data: Callable[[str], bool]) -> bool:
    base, other = unit.operand(0), unit.operand(1)
    if unit.op == "Pow":
        return base is not None and not (other and is_data(other))
    return unit.op == "Mul" and base is not None and base == other


def _is_mean(flow: Flow, value: str, depth: int = 3) -> bool:
    """Whether a value is a mean, or made of means alone as in E[x]²."""
    unit = flow.writer.get(value)
    if unit is None or unit.op in _MEANS:
        return unit is not None
    first = unit.operand(0)
    passes = unit.op in _RESHAPING or unit.op in ("Mul", "Div", "Pow")
    return bool(depth and passes and first and _is_mean(flow, first, depth - 1))


def _mean_units(flow: Flow, value: str) -> list[Unit]:
    return flow.before(
        [value], lambda unit: unit.op not in _MEANS and unit.op in _ON_STATISTIC | {"Pow"}
    )


def _find_centring(flow: Flow, square: Unit) -> list[Unit]:
    """Find the units of `x - mean(x)`, for the x that is squared and for each like it."""
    value = square.operand(0) or ""
    writer = flow.writer.get(value)
    data = writer.operand(0) if writer and writer.op == "Sub" else value
    units = []
    for unit in flow.readers.get(data or "", ()):
        if unit.op == "Sub" and (mean := unit.operand(1)) and _is_mean(flow, mean):
            units += [unit, *_mean_units(flow, mean)]
    return units


def _follow_statistic(
    flow: Flow, mean: Unit, is_data: Callable[[str], bool]
) -> tuple[list[Unit], bool]:
    """Find the units that work on a statistic, and whether one of them scales data by it."""
    statistic, pending = set(mean.outputs), list(mean.outputs)
    units: list[Unit] = []
    scales = False
    while pending:
        for unit in flow.readers.get(pending.pop(), ()):
            if unit in units or not (unit.op in _ON_STATISTIC or unit.op in _ROOTS):
                continue
            others = [name for name in unit.inputs if name not in statistic and is_data(name)]
            if all(_is_mean(flow, name) for name in others):
                units += [unit, *(s for name in others for s in _mean_units(flow, name))]
                statistic.update(unit.outputs)
                pending += unit.outputs
            elif unit.op in ("Div", "Mul"):
                units.append(unit)
                scales = True
    return units, scales
