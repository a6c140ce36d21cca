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
from fpconv.core.formats import Format
from fpconv.graph import reasons
from fpconv.graph.flow import INPUT, Flow, Test, Unit
from fpconv.onnx.convert.rules import Findings
from fpconv.onnx.convert.rules.operators import (
    ATTENTION,
    BOUNDING,
    HEAVY,
    MOVING,
    SENSITIVE_TO_ZERO,
    is_moving,
)
from fpconv.onnx.store import Extent

HEADROOM = 8  # other inputs may give activations this many times those that were measured

_GUARDING = ("Add", "Sub", "Max", "Clip", "Sum", "Where")
_CARRYING = MOVING - {"Where", "Pad"}  # a constant, still apart from data


class Limits(NamedTuple):
    large: float  # from here up, there is too little headroom
    faint: float  # a tensor wholly below this has lost digits
    tiny: float  # a value below this may be 1% off, or gone

    @property
    def is_narrow(self) -> bool:
        """Whether the range is far less than float32's."""
        return self.large < 1e30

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
                unit.op in SENSITIVE_TO_ZERO for unit in flow.readers.get(name, ())
            )
            too_small = 0 < extent.peak < limits.faint and not weight.is_small
            if (
                extent.peak > limits.large
                or too_small
                or (each_counts and extent.least < limits.tiny)
            ):
                found[name] = extent
    return found


def carries_mask(unit: Unit) -> bool:
    return unit.op not in BOUNDING and unit.op not in HEAVY and unit.op != "Exp"


def is_mask(flow: Flow, name: str, extent: Extent, limits: Limits) -> bool:
    return extent.highest <= limits.large < -extent.lowest and any(
        unit.op == "Softmax" or unit.op in ATTENTION for unit in flow.after([name], carries_mask)
    )


def find(flow: Flow, constants: dict[str, Extent], limits: Limits, measured: bool) -> Findings:
    def scales(unit: Unit) -> bool:
        return unit.op in MOVING if measured else unit.op not in BOUNDING

    def guards(unit: Unit) -> bool:
        return unit.op in MOVING or unit.op in ("Sqrt", "Pow", "Reciprocal")

    mask_starts = _input_masks(flow)
    spreading: dict[Test, list[str]] = {carries_mask: [], scales: [], guards: []}
    for name, extent in constants.items():
        is_negative = extent.highest <= limits.large < -extent.lowest
        if is_mask(flow, name, extent, limits):
            mask_starts.append(name)
            continue
        readers = flow.after([name], lambda unit: unit.op in _CARRYING)
        yield flow.before([name]) + readers, reasons.EXTREME
        for unit in readers:
            if extent.peak > limits.large:
                clamps = unit.op in ("Clip", "Max" if is_negative else "Min")
                if not clamps and unit.op not in BOUNDING:
                    spreading[scales] += unit.outputs
                    spreading[carries_mask] += unit.outputs if is_negative else []
            elif unit.op in _GUARDING:
                spreading[guards] += unit.outputs
            elif unit.op in ("Mul", "Div") or (unit.op in HEAVY and extent.peak < limits.faint):
                spreading[scales] += unit.outputs
    masked = flow.before(mask_starts) + flow.after(mask_starts, carries_mask)
    yield (
        masked,
        reasons.MASK if any(_attends(flow, unit) for unit in masked) else reasons.SOFTMAX_MASK,
    )
    for through, values in spreading.items():
        yield flow.after(values, through), reasons.DOWNSTREAM
    yield (s for s in flow.units if _has_extreme_attribute(flow, s, limits)), reasons.EXTREME


def _attends(flow: Flow, unit: Unit) -> bool:
    if unit.op == "Softmax":
        return any(
            later.op in ("MatMul", "Einsum") for later in flow.after(unit.outputs, is_moving)
        )
    return unit.op in ATTENTION


def _input_masks(flow: Flow) -> list[str]:
    """Float inputs that are only added to scores. A caller may fill them with -3.4e38."""

    def is_added_to_scores(unit: Unit, carriers: set[str]) -> bool:
        if unit.op in ATTENTION:
            return unit.operand(ATTENTION[unit.op]) in carriers
        has_scores = any(name in flow.writer for name in set(unit.inputs) - carriers)
        later = flow.after(unit.outputs, is_moving) if unit.op == "Add" and has_scores else ()
        return any(each.op == "Softmax" for each in later)

    masks = []
    for name in (name for unit in flow.units if unit.op == INPUT for name in unit.outputs):
        reached = flow.after([name], is_moving)
        carriers = {name, *(value for unit in filter(is_moving, reached) for value in unit.outputs)}
        uses = [unit for unit in reached if unit.computes and not is_moving(unit)]
        if uses and all(is_added_to_scores(unit, carriers) for unit in uses):
            masks.append(name)
    return masks


def _has_extreme_attribute(flow: Flow, unit: Unit, limits: Limits) -> bool:
    if not (unit.node and unit.node.attribute) or unit.barred:
        return False
    signature = flow.typed.signature(unit.node)
    if signature is None or "stash_type" in signature.attributes:  # it works in float32 inside
        return False
    if not signature.is_standard and ("Norm" in unit.op or unit.op in ATTENTION):  # so do these
        return False
    sizes = (abs(attribute.f) for attribute in unit.node.attribute)
    return any(limits.large < size < float("inf") or 0 < size < limits.tiny for size in sizes)
