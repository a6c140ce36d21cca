"""Constants near the ends of the target's range stay float32, and so does what is made of them.

- A constant out of range is never clamped. Its readers are kept.
- A mask is kept from its large negative constant, or from the input that brings it, to the
  softmax. Even a row that is masked whole then comes out as it did.
- A tiny constant that guards a division or a logarithm is kept as far as that.
- What any other such constant scales is kept until something bounds it, unless its size is
  measured.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fpconv.formats import Format
from fpconv.onnx import reasons
from fpconv.onnx.flow import INPUT, Flow, Step, Test
from fpconv.onnx.rules import Findings
from fpconv.onnx.rules.operators import BOUNDING, HEAVY, MOVING
from fpconv.onnx.store import Extent
from fpconv.onnx.weights import Weight

HEADROOM = 8  # other inputs may give activations this many times those that were measured

_GUARDING = ("Add", "Sub", "Max", "Clip", "Sum", "Where")
_CARRYING = MOVING - {"Where", "Pad"}  # a constant, still apart from data
_SENSITIVE_TO_ZERO = ("Div", "Log", "Sqrt", "Reciprocal", "Pow", "BatchNormalization")
_ATTENTION_MASK = 3  # its position among the inputs


class Limits(NamedTuple):
    large: float  # from here up, there is too little headroom
    faint: float  # a tensor wholly below this has lost digits
    tiny: float  # a value below this may be 1% off, or gone

    @staticmethod
    def of(target: Format, flush_subnormals: bool) -> "Limits":
        tiny = target.smallest_normal if flush_subnormals else 50 * target.smallest_subnormal
        return Limits(target.max / HEADROOM, target.smallest_normal, tiny)


def out_of_range(flow: Flow, weights: Mapping[Weight, Extent], limits: Limits) -> dict[str, Extent]:
    """Constants by the name of their float32 value, which may be a cast of them."""
    casts: dict[str, list[str]] = {}
    for result, value in flow.cast_from.items():
        casts.setdefault(value, []).append(result)
    found = {}
    for weight, extent in weights.items():
        for name in filter(flow.holds, [weight.name, *casts.get(weight.name, ())]):
            each_counts = weight.is_small or any(
                step.op in _SENSITIVE_TO_ZERO for step in flow.readers.get(name, ())
            )
            too_small = 0 < extent.peak < limits.faint and not weight.is_small
            if (
                extent.peak > limits.large
                or too_small
                or (each_counts and extent.least < limits.tiny)
            ):
                found[name] = extent
    return found


def find(flow: Flow, constants: dict[str, Extent], limits: Limits, measured: bool) -> Findings:
    def masks(step: Step) -> bool:
        return step.op not in BOUNDING and step.op not in HEAVY and step.op != "Exp"

    def scales(step: Step) -> bool:
        return step.op in MOVING if measured else step.op not in BOUNDING

    def guards(step: Step) -> bool:
        return step.op in MOVING or step.op in ("Sqrt", "Pow", "Reciprocal")

    mask_starts = _input_masks(flow)
    spreading: dict[Test, list[str]] = {masks: [], scales: [], guards: []}
    for name, extent in constants.items():
        is_negative = extent.highest <= limits.large < -extent.lowest
        if is_negative and any(step.op == "Softmax" for step in flow.after([name], masks)):
            mask_starts.append(name)
            continue
        readers = flow.after([name], lambda step: step.op in _CARRYING)
        yield flow.before([name]) + readers, reasons.EXTREME
        for step in readers:
            if extent.peak > limits.large:
                clamps = step.op in ("Clip", "Max" if is_negative else "Min")
                if not clamps and step.op not in BOUNDING:
                    spreading[scales] += step.outputs
                    spreading[masks] += step.outputs if is_negative else []
            elif step.op in _GUARDING:
                spreading[guards] += step.outputs
            elif step.op in ("Mul", "Div") or (step.op in HEAVY and extent.peak < limits.faint):
                spreading[scales] += step.outputs
    yield flow.before(mask_starts) + flow.after(mask_starts, masks), reasons.MASK
    for through, values in spreading.items():
        yield flow.after(values, through), reasons.DOWNSTREAM
    yield (s for s in flow.steps if _has_extreme_attribute(flow, s, limits)), reasons.EXTREME


def _input_masks(flow: Flow) -> list[str]:
    """Float inputs that are added to attention scores. A caller may fill them with -3.4e38."""

    def moves(step: Step) -> bool:
        return step.op in MOVING

    def is_added_to_scores(step: Step, carriers: set[str]) -> bool:
        if step.op == "Attention":
            return step.operand(_ATTENTION_MASK) in carriers
        return step.op == "Add" and any(s.op == "Softmax" for s in flow.after(step.outputs, moves))

    masks = []
    for name in (name for step in flow.steps if step.op == INPUT for name in step.outputs):
        reached = flow.after([name], moves)
        carriers = {name, *(value for step in filter(moves, reached) for value in step.outputs)}
        if any(is_added_to_scores(step, carriers) for step in reached):
            masks.append(name)
    return masks


def _has_extreme_attribute(flow: Flow, step: Step, limits: Limits) -> bool:
    if not (step.node and step.node.attributes) or step.barred:
        return False
    signature = flow.typed.signature(step.node)
    if signature is None or "stash_type" in signature.attributes:  # it works in float32 inside
        return False
    sizes = (abs(a.value) for a in step.node.attributes.values() if isinstance(a.value, float))
    return any(limits.large < size < float("inf") or 0 < size < limits.tiny for size in sizes)
