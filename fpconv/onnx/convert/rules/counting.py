"""Floats that stand for integers stay exact, as 2049 is not a float16 number.

- Arithmetic on shapes, counts and positions is kept from where they become floats (a Cast, a
  Range, a loop's counter) to where they meet data. The node that meets them is kept too, since
  they may be large.
- Arithmetic that ends as an integer, a Range or the scales of a Resize is kept back to its start.
- Quantising and dequantising are kept with their scales. So are the nodes between the two, which
  a runtime fuses with them.
- Windows and random numbers are generated in float32, the one type that runtimes have them in.
"""

from collections.abc import Container

from fpconv.containers.onnx_weights import Weight
from fpconv.graph import reasons
from fpconv.graph.edit import TYPE_ATTRIBUTES
from fpconv.graph.flow import INPUT, LINK, Flow, Unit
from fpconv.onnx.convert.rules import Findings
from fpconv.onnx.convert.rules.operators import ARITHMETIC, BOUNDING, HEAVY, MOVING

_COUNT_TYPES = {f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (16, 32, 64)}
_SCALE_MAKER = "DynamicQuantizeLinear"


def data_values(flow: Flow, weights: dict[str, Weight]) -> set[str]:
    """The values that depend on float inputs or learned weights, and not only on integers."""
    sources = [name for name, weight in weights.items() if weight.is_matrix]
    sources += [name for s in flow.units if _brings_data(flow, s, weights) for name in s.outputs]
    reached = flow.after(sources, lambda unit: unit.op != _SCALE_MAKER)
    return {*sources, *(name for s in reached if s.op != _SCALE_MAKER for name in s.outputs)}


def _brings_data(flow: Flow, unit: Unit, weights: dict[str, Weight]) -> bool:
    if unit.op == "Cast" and unit.node and unit.outputs:
        name = flow.cast_from.get(unit.outputs[0], "")
        if name in weights:
            return weights[name].is_matrix
        is_product = name in flow.maker and flow.maker[name].op_type.endswith("Integer")
        return is_product or flow.types.get(name) not in {*_COUNT_TYPES, "tensor(bool)"}
    is_dequantised = _quantises(unit) and unit.op != _SCALE_MAKER
    return (
        unit.op == INPUT
        or unit.barred == reasons.UNKNOWN
        or is_dequantised
        or _generates(flow, unit)
    )


def find(flow: Flow, weights: dict[str, Weight], data: set[str], small: Container[str]) -> Findings:
    """`small` are values that were made of integers, but need not be exact."""
    yield from _quantisation(flow)
    yield (unit for unit in flow.units if _generates(flow, unit)), reasons.GENERATOR

    def counts(unit: Unit) -> bool:
        return data.isdisjoint(unit.inputs)

    starts = [
        unit
        for unit in flow.units
        if _starts_counting(flow, unit, weights)
        and (counts(unit) or unit.op == _SCALE_MAKER)
        and not any(name in small for name in unit.outputs)
    ]
    values = [name for unit in starts for name in unit.outputs]
    yield starts, reasons.COUNTING
    yield filter(counts, flow.after(values, counts)), reasons.COUNTING
    # A square root is left out with the bounded functions: it is how attention gets its scale.
    meeting = flow.after(values, lambda unit: counts(unit) and unit.op not in BOUNDING | {"Sqrt"})
    yield (unit for unit in meeting if unit.op not in HEAVY), reasons.COUNTING
    yield meeting, reasons.COUNT_READER

    def is_plain(unit: Unit) -> bool:
        return unit.op in ARITHMETIC or unit.op in MOVING or unit.op == INPUT

    yield (unit for unit in flow.units if unit.op == "Range"), reasons.COUNTING
    ends = [name for unit in flow.units for name in _exact_inputs(flow, unit)]
    yield filter(is_plain, flow.before(ends, is_plain)), reasons.COUNTING


def _generates(flow: Flow, unit: Unit) -> bool:
    if not (unit.node and unit.outputs) or unit.op in MOVING or unit.op == "Cast":
        return False
    signature = flow.typed.signature(unit.node)
    return signature is not None and not signature.attributes.isdisjoint(TYPE_ATTRIBUTES)


def _quantises(unit: Unit) -> bool:
    return any(word in unit.op for word in ("Quantize", "Dequantize", "QLinear"))


def before_rounding(flow: Flow, data: set[str]) -> dict[Unit, str]:
    """Every unit on which a quantiser, or data's rounding to whole numbers, depends. A small
    error there tips a value into another integer, such as a syllable's length."""
    found: dict[Unit, str] = {}
    rounding = [
        unit
        for unit in flow.units
        if (
            unit.op in ("Ceil", "Floor", "Round")
            or (unit.op == "Cast" and _exact_inputs(flow, unit))
        )
        and not data.isdisjoint(unit.inputs)
    ]
    quantising = list(filter(_quantises, flow.units))
    for ends, why in (rounding, reasons.BEFORE_ROUNDING), (quantising, reasons.BEFORE_QUANTISATION):
        before = flow.before((name for unit in ends for name in unit.inputs), lambda unit: True)
        found |= {unit: why for unit in before + ends if unit.computes}
    return found


def _quantisation(flow: Flow) -> Findings:
    units = list(filter(_quantises, flow.units))
    yield units, reasons.QUANTISATION
    dequantised = [name for unit in units if unit.op != _SCALE_MAKER for name in unit.outputs]
    quantised = [name for unit in units if unit.op != _SCALE_MAKER for name in unit.inputs]

    def is_fused(unit: Unit) -> bool:
        return unit.op in ("Relu", "Clip")

    before = set(flow.before(quantised, is_fused))
    yield (
        (s for s in flow.after(dequantised, lambda unit: unit in before) if s in before),
        reasons.QUANTISATION,
    )


def _starts_counting(flow: Flow, unit: Unit, weights: dict[str, Weight]) -> bool:
    if unit.op == "Cast" and unit.outputs:
        value = flow.cast_from.get(unit.outputs[0], "")
        return flow.types.get(value) in _COUNT_TYPES and value not in weights
    if unit.op == LINK:
        return unit.node is not None and unit.node.op_type == "Loop" and len(unit.inputs) > 1
    return unit.op in ("Range", _SCALE_MAKER)


def _exact_inputs(flow: Flow, unit: Unit) -> list[str]:
    if unit.op == "Cast" and unit.node:
        return unit.inputs if flow.types.get(unit.node.output[0]) in _COUNT_TYPES else []
    if unit.op == "Range":
        return unit.inputs
    if unit.op in ("Resize", "Upsample", "OneHot") or _quantises(unit):
        return [
            name
            for port, name in (unit.reads | unit.fixed_reads).items()
            if port.position and (unit.op, port.position) != ("OneHot", 2)
        ]
    return []
