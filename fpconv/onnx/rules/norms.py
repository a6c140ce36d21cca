"""A norm that is spelled out stays whole.

Squares overflow float16 from 256 up, and vanish below 0.0002. A norm is a square, then a sum or a
mean, then arithmetic on that statistic until it scales the data. Everything from the data to that
scaling is kept, the centring included. The learned gain after it is not part of it.
"""

from collections.abc import Callable

from fpconv.onnx import reasons
from fpconv.onnx.flow import LINK, Flow, Step
from fpconv.onnx.rules import Findings
from fpconv.onnx.rules.operators import MOVING

_MEANS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_SQUARING_MEANS = ("ReduceSumSquare", "ReduceL2")
_RESHAPING = MOVING - {LINK, "Concat", "Where"}
_ON_STATISTIC = _RESHAPING | {"Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu", "Abs"}
_ROOTS = ("Sqrt", "Pow", "Reciprocal")


def find(flow: Flow, is_data: Callable[[str], bool]) -> Findings:
    for step in flow.steps:
        if step.op in _SQUARING_MEANS:
            tail, scales = _to_scaling(flow, step, is_data)
            if scales:
                yield [*_centring(flow, step), step, *tail], reasons.NORM
        elif _squares(step, is_data):
            reached = flow.after(step.outputs, lambda later: later.op in _RESHAPING)
            for mean in (later for later in reached if later.op in _MEANS):
                tail, _ = _to_scaling(flow, mean, is_data)
                yield [*_centring(flow, step), step, mean, *tail], reasons.NORM


def _squares(step: Step, is_data: Callable[[str], bool]) -> bool:
    base, other = step.operand(0), step.operand(1)
    if step.op == "Pow":
        return base is not None and not (other and is_data(other))
    return step.op == "Mul" and base is not None and base == other


def _is_mean(flow: Flow, value: str, depth: int = 3) -> bool:
    """Whether a value is a mean, or made of means alone as in E[x]²."""
    step = flow.writer.get(value)
    if step is None or step.op in _MEANS:
        return step is not None
    first = step.operand(0)
    passes = step.op in _RESHAPING or step.op in ("Mul", "Div", "Pow")
    return bool(depth and passes and first and _is_mean(flow, first, depth - 1))


def _mean_steps(flow: Flow, value: str) -> list[Step]:
    return flow.before(
        [value], lambda step: step.op not in _MEANS and step.op in _ON_STATISTIC | {"Pow"}
    )


def _centring(flow: Flow, square: Step) -> list[Step]:
    """The steps of `x - mean(x)`, for the x that is squared and for each like it."""
    value = square.operand(0) or ""
    writer = flow.writer.get(value)
    data = writer.operand(0) if writer and writer.op == "Sub" else value
    steps = []
    for step in flow.readers.get(data or "", ()):
        if step.op == "Sub" and (mean := step.operand(1)) and _is_mean(flow, mean):
            steps += [step, *_mean_steps(flow, mean)]
    return steps


def _to_scaling(flow: Flow, mean: Step, is_data: Callable[[str], bool]) -> tuple[list[Step], bool]:
    """The steps on a statistic, and whether one of them scales data by it."""
    statistic, pending = set(mean.outputs), list(mean.outputs)
    steps: list[Step] = []
    scales = False
    while pending:
        for step in flow.readers.get(pending.pop(), ()):
            if step in steps or not (step.op in _ON_STATISTIC or step.op in _ROOTS):
                continue
            others = [name for name in step.inputs if name not in statistic and is_data(name)]
            if all(_is_mean(flow, name) for name in others):
                steps += [step, *(s for name in others for s in _mean_steps(flow, name))]
                statistic.update(step.outputs)
                pending += step.outputs
            elif step.op in ("Div", "Mul"):
                steps.append(step)
                scales = True
    return steps, scales
