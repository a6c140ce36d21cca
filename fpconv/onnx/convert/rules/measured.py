"""Activations that were measured near the ends of the target's range stay float32.

- Such a value is kept with its writer and its readers.
- A residual stream that nears the limit anywhere is kept whole, with all that adds to it. No
  headroom would do: by the input, a layer of flan-t5 adds either under 1,000 or over 60,000.
- An infinity that a constant brings, as in a mask, is exact in any format and does not count.
- A body that never ran was never measured. Its arithmetic is kept, and so is all that its results
  reach until something bounds them.
"""

from collections.abc import Container, Mapping
from math import inf

from fpconv.containers.onnx_model import subgraphs_of
from fpconv.containers.onnx_weights import Weight
from fpconv.graph import reasons
from fpconv.graph.edit import nodes_in
from fpconv.graph.flow import Flow, Unit
from fpconv.graph.links import body_name
from fpconv.onnx.convert.rules import Findings
from fpconv.onnx.convert.rules.extremes import Limits
from fpconv.onnx.convert.rules.operators import BOUNDING, MOVING
from fpconv.onnx.store import Extent

_NEVER_GROWING = MOVING | {"Neg", "Abs", "Relu"}


def finite_peaks(
    flow: Flow, peaks: Mapping[str, float], extents: Mapping[Weight, Extent]
) -> dict[str, float]:
    """Where a constant's infinity hides a peak, the operands bound the finite values."""
    sizes = {**peaks, **{weight.name: extent.peak for weight, extent in extents.items()}}
    for unit in flow.units:
        hidden = [name for name in unit.outputs if sizes.get(name) == inf]
        if hidden and (unit.op in MOVING or unit.op in ("Add", "Max")):
            operands = [sizes.get(name, inf) for name in unit.inputs]
            bound = sum(operands) if unit.op == "Add" else max(operands, default=inf)
            sizes |= dict.fromkeys(hidden, bound)
    return {name: sizes[name] if peak == inf else peak for name, peak in peaks.items()}


def find(flow: Flow, peaks: Mapping[str, float], limits: Limits, kept: Container[Unit]) -> Findings:
    """`kept` has the units that are accounted for, such as the sums that make a mask."""
    large = [name for name, peak in peaks.items() if peak > limits.large]
    stream = _streams(flow, large, peaks, kept)
    yield flow.around(large), reasons.RANGE
    yield (
        flow.around([name for name, peak in peaks.items() if 0 < peak < limits.faint]),
        reasons.TINY,
    )
    yield flow.around([name for unit in stream for name in unit.outputs]), reasons.STREAM
    terms = [name for unit in stream for name in unit.inputs]
    yield flow.before(terms, lambda unit: unit.op == "Add"), reasons.STREAM  # past a bias


def find_unmeasured(flow: Flow, branches: Mapping[str, bool]) -> Findings:
    if all(branches.values()):
        return
    idle = {
        inner.name
        for node in nodes_in(flow.typed.model.graph)
        for attribute, body in subgraphs_of(node)
        if not branches.get(body_name(node, attribute), True)
        for inner in nodes_in(body)
    }
    units = [u for u in flow.units if u.node and u.name in idle and u.op not in _NEVER_GROWING]
    yield units, reasons.NOT_RUN
    results = [name for unit in units if unit.op not in BOUNDING for name in unit.outputs]
    yield flow.after(results, lambda unit: unit.op not in BOUNDING), reasons.AFTER_NOT_RUN


def _streams(
    flow: Flow, large: list[str], activations: Container[str], kept: Container[Unit]
) -> list[Unit]:
    """The sums of two activations that are chained to any of the large values."""

    def is_sum(unit: Unit) -> bool:
        return unit.op == "Add" and unit not in kept and all(n in activations for n in unit.inputs)

    sums = list(filter(is_sum, flow.before(large, is_sum)))
    later = flow.after((name for unit in sums for name in unit.outputs), is_sum)
    return sums + list(filter(is_sum, later))
