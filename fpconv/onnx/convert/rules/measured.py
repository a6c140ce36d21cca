"""Activations that were measured near the ends of the target's range stay float32.

- Such a value is kept with its writer and its readers.
- A residual stream that nears the limit anywhere is kept whole, with all that adds to it. No
  headroom would do: by the input, a layer of flan-t5 adds either under 1,000 or over 60,000.
- A body that never ran was never measured. Its arithmetic is kept, and so is all that its results
  reach until something bounds them.
"""

from collections.abc import Container, Mapping

from fpconv.containers.onnx_model import subgraphs_of
from fpconv.onnx import reasons
from fpconv.onnx.convert.rules import Findings
from fpconv.onnx.convert.rules.extremes import Limits
from fpconv.onnx.convert.rules.operators import BOUNDING, MOVING
from fpconv.onnx.graph.edit import nodes_in
from fpconv.onnx.graph.flow import Flow, Unit
from fpconv.onnx.graph.links import body_name

_NEVER_GROWING = MOVING | {"Neg", "Abs", "Relu"}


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
