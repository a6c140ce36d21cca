"""Values near the ends of the target's range stay float32, and so does what is made of them.

- A constant out of range is never clamped. Its readers are kept.
- A mask is kept from its large negative constant, or from the input that brings it, to the
  softmax. Even a row that is masked whole then comes out as it did.
- A tiny constant that guards a division or a logarithm is kept as far as that.
- What any other such constant scales is kept until something bounds it, unless its size is
  measured.
- A measured activation is kept with its writer and its readers.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fpconv.formats import Format
from fpconv.onnx import reasons
from fpconv.onnx.flow import INPUT, Flow, Step
from fpconv.onnx.rules import Findings
from fpconv.onnx.rules.operators import BOUNDING, HEAVY, MOVING
from fpconv.onnx.store import Extent
from fpconv.onnx.weights import Weight

HEADROOM = 8  # other inputs may give activations this many times those that were measured

_GUARDING = ("Add", "Sub", "Max", "Clip", "Sum")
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
        return step.op not in BOUNDING and step.op not in HEAVY

    def scales(step: Step) -> bool:
        return step.op in MOVING if measured else step.op not in BOUNDING

    def guards(step: Step) -> bool:
        return step.op in MOVING or step.op in ("Sqrt", "Pow", "Reciprocal")

    mask_starts, scaled, guarded = _input_masks(flow), [], []
    for name, extent in constants.items():
        steps = flow.after([name], lambda step: step.op in MOVING - {"Where", "Pad"})
        is_negative = extent.highest <= limits.large < -extent.lowest
        if is_negative and any(s.op == "Softmax" for s in flow.after([name], masks)):
            mask_starts.append(name)
            continue
        yield [*steps, *flow.before([name])], reasons.EXTREME
        for step in steps:
            if extent.peak <= limits.large:
                if step.op in _GUARDING or step.op == "Where":
                    guarded += step.outputs
                elif step.op in ("Mul", "Div") or (step.op in HEAVY and extent.peak < limits.faint):
                    scaled += step.outputs
            elif step.op not in BOUNDING and step.op not in (
                "Clip",
                "Max" if is_negative else "Min",
            ):
                scaled += step.outputs
    yield flow.before(mask_starts), reasons.MASK
    yield flow.after(mask_starts, masks), reasons.MASK
    yield flow.after(guarded, guards), reasons.DOWNSTREAM
    yield flow.after(scaled, scales), reasons.DOWNSTREAM
    yield (
        (step for step in flow.steps if _has_extreme_attribute(flow, step, limits)),
        reasons.EXTREME,
    )


def find_measured(flow: Flow, peaks: Mapping[str, float], limits: Limits) -> Findings:
    for reason, names in (
        (reasons.RANGE, [name for name, peak in peaks.items() if peak > limits.large]),
        (reasons.TINY, [name for name, peak in peaks.items() if 0 < peak < limits.faint]),
    ):
        yield flow.around(names), reason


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
