"""Activations that were measured near the ends of the target's range stay float32.

- Such a value is kept with its writer and its readers.
- A residual stream that nears the limit anywhere is kept whole, with all that adds to it. No
  headroom would do: by the input, a layer of flan-t5 adds either under 1,000 or over 60,000.
"""

from collections.abc import Container, Mapping

from fpconv.onnx import reasons
from fpconv.onnx.flow import Flow, Step
from fpconv.onnx.rules import Findings
from fpconv.onnx.rules.extremes import Limits


def find(flow: Flow, peaks: Mapping[str, float], limits: Limits, kept: Container[Step]) -> Findings:
    """`kept` has the steps that are accounted for, such as the sums that make a mask."""
    large = [name for name, peak in peaks.items() if peak > limits.large]
    stream = _streams(flow, large, peaks, kept)
    yield flow.around(large), reasons.RANGE
    yield (
        flow.around([name for name, peak in peaks.items() if 0 < peak < limits.faint]),
        reasons.TINY,
    )
    yield flow.around([name for step in stream for name in step.outputs]), reasons.STREAM
    terms = [name for step in stream for name in step.inputs]
    yield flow.before(terms, lambda step: step.op == "Add"), reasons.STREAM  # past a bias


def _streams(
    flow: Flow, large: list[str], activations: Container[str], kept: Container[Step]
) -> list[Step]:
    """The sums of two activations that are chained to any of the large values."""

    def is_sum(step: Step) -> bool:
        return step.op == "Add" and step not in kept and all(n in activations for n in step.inputs)

    sums = list(filter(is_sum, flow.before(large, is_sum)))
    later = flow.after((name for step in sums for name in step.outputs), is_sum)
    return sums + list(filter(is_sum, later))
