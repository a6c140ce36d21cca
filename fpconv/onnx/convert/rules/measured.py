"""Activations that were measured near the ends of the target's range stay float32.

- Such a value is kept with its writer and its readers.
- A residual stream that nears the limit anywhere is kept whole, with all that adds to it. No
  headroom would do: by the input, a layer of flan-t5 adds either under 1,000 or over 60,000.
"""

from collections.abc import Container, Mapping

from fpconv.onnx import reasons
from fpconv.onnx.convert.rules import Findings
from fpconv.onnx.convert.rules.extremes import Limits
from fpconv.onnx.graph.flow import Flow, Unit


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


def _streams(
    flow: Flow, large: list[str], activations: Container[str], kept: Container[Unit]
) -> list[Unit]:
    """The sums of two activations that are chained to any of the large values."""

    def is_sum(unit: Unit) -> bool:
        return unit.op == "Add" and unit not in kept and all(n in activations for n in unit.inputs)

    sums = list(filter(is_sum, flow.before(large, is_sum)))
    later = flow.after((name for unit in sums for name in unit.outputs), is_sum)
    return sums + list(filter(is_sum, later))
