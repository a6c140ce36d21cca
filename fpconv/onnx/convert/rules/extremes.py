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

from fpconv.containers.onnx_weights import Weight
from fpconv.formats import Format
from fpconv.onnx import reasons
from fpconv.onnx.convert.rules import Findings
from fpconv.onnx.convert.rules.operators import BOUNDING, HEAVY, MOVING
from fpconv.onnx.graph.flow import INPUT, Flow, Test, Unit
from fpconv.onnx.graph.store import Extent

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
                unit.op in _SENSITIVE_TO_ZERO for unit in flow.readers.get(name, ())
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
    def masks(unit: Unit) -> bool:
        return unit.op not in BOUNDING and unit.op not in HEAVY and unit.op != "Exp"

    def scales(unit: Unit) -> bool:
        return unit.op in MOVING if measured else unit.op not in BOUNDING

    def guards(unit: Unit) -> bool:
        return unit.op in MOVING or unit.op in ("Sqrt", "Pow", "Reciprocal")

    mask_starts = _input_masks(flow)
    spreading: dict[Test, list[str]] = {masks: [], scales: [], guards: []}
    for name, extent in constants.items():
        is_negative = extent.highest <= limits.large < -extent.lowest
        if is_negative and any(unit.op == "Softmax" for unit in flow.after([name], masks)):
            mask_starts.append(name)
            continue
        readers = flow.after([name], lambda unit: unit.op in _CARRYING)
        yield flow.before([name]) + readers, reasons.EXTREME
        for unit in readers:
            if extent.peak > limits.large:
                clamps = unit.op in ("Clip", "Max" if is_negative else "Min")
                if not clamps and unit.op not in BOUNDING:
                    spreading[scales] += unit.outputs
                    spreading[masks] += unit.outputs if is_negative else []
            elif unit.op in _GUARDING:
                spreading[guards] += unit.outputs
            elif unit.op in ("Mul", "Div") or (unit.op in HEAVY and extent.peak < limits.faint):
                spreading[scales] += unit.outputs
    yield flow.before(mask_starts) + flow.after(mask_starts, masks), reasons.MASK
    for through, values in spreading.items():
        yield flow.after(values, through), reasons.DOWNSTREAM
    yield (s for s in flow.units if _has_extreme_attribute(flow, s, limits)), reasons.EXTREME


def _input_masks(flow: Flow) -> list[str]:
    """Float inputs that are added to attention scores. A caller may fill them with -3.4e38."""

    def moves(unit: Unit) -> bool:
        return unit.op in MOVING

    def is_added_to_scores(unit: Unit, carriers: set[str]) -> bool:
        if unit.op == "Attention":
            return unit.operand(_ATTENTION_MASK) in carriers
        return unit.op == "Add" and any(s.op == "Softmax" for s in flow.after(unit.outputs, moves))

    masks = []
    for name in (name for unit in flow.units if unit.op == INPUT for name in unit.outputs):
        reached = flow.after([name], moves)
        carriers = {name, *(value for unit in filter(moves, reached) for value in unit.outputs)}
        if any(is_added_to_scores(unit, carriers) for unit in reached):
            masks.append(name)
    return masks


def _has_extreme_attribute(flow: Flow, unit: Unit, limits: Limits) -> bool:
    if not (unit.node and unit.node.attribute) or unit.barred:
        return False
    signature = flow.typed.signature(unit.node)
    if signature is None or "stash_type" in signature.attributes:  # it works in float32 inside
        return False
    sizes = (abs(attribute.f) for attribute in unit.node.attribute)
    return any(limits.large < size < float("inf") or 0 < size < limits.tiny for size in sizes)
