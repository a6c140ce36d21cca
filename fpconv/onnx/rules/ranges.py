"""Constants and activations near the ends of the target's range stay float32."""

from collections.abc import Container, Mapping
from math import inf
from typing import NamedTuple

from fpconv.containers.onnx import Weight
from fpconv.containers.onnx_model import subgraphs_of
from fpconv.core.formats import Format
from fpconv.graph import reasons
from fpconv.graph.edit import nodes_in
from fpconv.graph.flow import INPUT, Findings, Flow, Test, Unit, inputs_of, outputs_of
from fpconv.graph.store import Extent
from fpconv.graph.types import body_name
from fpconv.onnx.rules.operators import (
    ATTENTION,
    BOUNDING,
    HEAVY,
    MOVING,
    SENSITIVE_TO_ZERO,
    is_moving,
    is_unbounded,
)

HEADROOM = 8  # other inputs may give activations this many times those that were measured

_GUARDING = ("Add", "Sub", "Max", "Clip", "Sum", "Where")
_CARRYING = MOVING - {"Where", "Pad"}  # a constant, still apart from data

_NEVER_GROWING = MOVING | {"Neg", "Abs", "Relu"}


class Limits(NamedTuple):
    """The sizes at which a value is at risk in the target format."""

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


def find_out_of_range(
    flow: Flow, weights: Mapping[Weight, Extent], limits: Limits
) -> dict[str, Extent]:
    """Find the constants at risk, by the name of their float32 value, which may be a cast."""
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
            vanishes = each_counts and extent.least < limits.tiny
            if extent.peak > limits.large or too_small or vanishes:
                found[name] = extent
    return found


def carries_mask(unit: Unit) -> bool:
    return unit.op not in BOUNDING and unit.op not in HEAVY and unit.op != "Exp"


def is_mask(flow: Flow, name: str, extent: Extent, limits: Limits) -> bool:
    return extent.highest <= limits.large < -extent.lowest and any(
        unit.op == "Softmax" or unit.op in ATTENTION for unit in flow.after([name], carries_mask)
    )


def find_constants(
    flow: Flow, constants: dict[str, Extent], limits: Limits, measured: bool
) -> Findings:
    """Keep the readers of each constant that is out of range, which is never clamped.

    - A mask is kept from its large negative constant, or from the input that brings it, to the
      softmax. Even a row that is masked whole then comes out as it did.
    - A tiny constant that guards a division or a logarithm is kept as far as that.
    - What any other constant scales is kept until something bounds it, unless it is `measured`.
    """

    def scales(unit: Unit) -> bool:
        return unit.op in MOVING if measured else unit.op not in BOUNDING

    def guards(unit: Unit) -> bool:
        return unit.op in MOVING or unit.op in ("Sqrt", "Pow", "Reciprocal")

    mask_starts = _find_input_masks(flow)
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
    attends = any(_attends(flow, unit) for unit in masked)
    yield masked, reasons.MASK if attends else reasons.SOFTMAX_MASK
    for through, values in spreading.items():
        yield flow.after(values, through), reasons.DOWNSTREAM
    yield (
        (unit for unit in flow.units if _has_extreme_attribute(flow, unit, limits)),
        reasons.EXTREME,
    )


def _attends(flow: Flow, unit: Unit) -> bool:
    if unit.op == "Softmax":
        later = flow.after(unit.outputs, is_moving)
        return any(each.op in ("MatMul", "Einsum") for each in later)
    return unit.op in ATTENTION


def _find_input_masks(flow: Flow) -> list[str]:
    """Find the float inputs that are only added to scores. A caller may fill them with -3.4e38."""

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


def bound_infinite_peaks(
    flow: Flow, peaks: Mapping[str, float], extents: Mapping[Weight, Extent]
) -> dict[str, float]:
    """Bound a peak by its operands where a constant's infinity, exact in any format, hides it."""
    sizes = {**peaks, **{weight.name: extent.peak for weight, extent in extents.items()}}
    for unit in flow.units:
        hidden = [name for name in unit.outputs if sizes.get(name) == inf]
        if hidden and (unit.op in MOVING or unit.op in ("Add", "Max")):
            operands = [sizes.get(name, inf) for name in unit.inputs]
            bound = sum(operands) if unit.op == "Add" else max(operands, default=inf)
            sizes |= dict.fromkeys(hidden, bound)
    return {name: sizes[name] if peak == inf else peak for name, peak in peaks.items()}


def find_activations(
    flow: Flow, peaks: Mapping[str, float], limits: Limits, kept: Container[Unit]
) -> Findings:
    """Keep each value that was measured near a limit, with its writer and its readers.

    A residual stream that nears the limit anywhere is kept whole, with all that adds to it. No
    headroom would do: by the input, a layer of flan-t5 adds either under 1,000 or over 60,000.
    `kept` has the units that are accounted for, such as the sums that make a mask.
    """
    large = [name for name, peak in peaks.items() if peak > limits.large]
    stream = _find_streams(flow, large, peaks, kept)
    yield flow.around(large), reasons.RANGE
    faint = [name for name, peak in peaks.items() if 0 < peak < limits.faint]
    yield flow.around(faint), reasons.TINY
    yield flow.around(outputs_of(stream)), reasons.STREAM
    terms = inputs_of(stream)
    yield flow.before(terms, lambda unit: unit.op == "Add"), reasons.STREAM  # past a bias


def find_unmeasured(flow: Flow, branches: Mapping[str, bool]) -> Findings:
    """Keep the arithmetic of bodies that never ran, and what follows until it is bounded."""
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
    results = outputs_of(filter(is_unbounded, units))
    yield flow.after(results, is_unbounded), reasons.AFTER_NOT_RUN


def find_blank(flow: Flow, peaks: Mapping[str, float], data: set[str]) -> Findings:
    """Keep the arithmetic on data that was always empty or zero, until something bounds it.

    An expert that got no token shows no more of its range than a branch that never ran.
    """
    blank = {name for name, peak in peaks.items() if peak <= 0} & data

    def is_idle(unit: Unit) -> bool:
        if unit.op in HEAVY:  # a bias hides it in the result
            return not blank.isdisjoint([unit.operand(0), unit.operand(1)])
        grows = unit.computes and unit.op not in _NEVER_GROWING and is_unbounded(unit)
        return grows and bool(unit.outputs) and blank.issuperset(unit.outputs)

    idle = [unit for unit in flow.after(blank) if is_idle(unit)]
    yield idle + flow.after(outputs_of(filter(is_unbounded, idle)), is_unbounded), reasons.BLANK


def _find_streams(
    flow: Flow, large: list[str], activations: Container[str], kept: Container[Unit]
) -> list[Unit]:
    """Find the sums of two activations that are chained to any of the large values."""

    def is_sum(unit: Unit) -> bool:
        return unit.op == "Add" and unit not in kept and all(n in activations for n in unit.inputs)

    sums = list(filter(is_sum, flow.before(large, is_sum)))
    later = flow.after(outputs_of(sums), is_sum)
    return sums + list(filter(is_sum, later))
