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

from fpconv.containers.onnx import Weight
from fpconv.graph import reasons
from fpconv.graph.edit import TYPE_ATTRIBUTES
from fpconv.graph.flow import INPUT, LINK, Findings, Flow, Kept, Unit, inputs_of, outputs_of
from fpconv.onnx.rules.operators import ARITHMETIC, BOUNDING, HEAVY, MOVING

_COUNT_TYPES = {f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (16, 32, 64)}
_SCALE_MAKER = "DynamicQuantizeLinear"


def find_data(flow: Flow, weights: dict[str, Weight]) -> set[str]:
    """Find the values that depend on float inputs or learned weights, and not only on integers."""
    sources = [name for name, weight in weights.items() if weight.is_matrix]
    sources += outputs_of(unit for unit in flow.units if _brings_data(flow, unit, weights))
    reached = flow.after(sources, lambda unit: unit.op != _SCALE_MAKER)
    return {*sources, *outputs_of(unit for unit in reached if unit.op != _SCALE_MAKER)}


def _brings_data(flow: Flow, unit: Unit, weights: dict[str, Weight]) -> bool:
    if unit.op == "Cast" and unit.node and unit.outputs:
        name = flow.cast_from.get(unit.outputs[0], "")
        if name in weights:
            return weights[name].is_matrix
        is_product = name in flow.maker and flow.maker[name].op_type.endswith("Integer")
        return is_product or flow.types.get(name) not in {*_COUNT_TYPES, "tensor(bool)"}
    is_dequantised = _quantises(unit) and unit.op != _SCALE_MAKER
    is_opaque = unit.op == INPUT or unit.barred == reasons.UNKNOWN
    return is_opaque or is_dequantised or _generates(flow, unit)


def find(flow: Flow, weights: dict[str, Weight], data: set[str], small: Container[str]) -> Findings:
    """Keep integer arithmetic. `small` values were made of integers, but need not be exact."""
    yield from _find_quantisation(flow)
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
    values = outputs_of(starts)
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


def find_before_rounding(flow: Flow, data: set[str]) -> Kept:
    """Find every unit on which a quantiser, or data's rounding to whole numbers, depends.

    A small error there tips a value into another integer, such as a syllable's length.
    """
    found: Kept = {}

    def rounds(unit: Unit) -> bool:
        is_to_integer = unit.op == "Cast" and bool(_exact_inputs(flow, unit))
        return is_to_integer or unit.op in ("Ceil", "Floor", "Round")

    rounding = [unit for unit in flow.units if rounds(unit) and not data.isdisjoint(unit.inputs)]
    quantising = list(filter(_quantises, flow.units))
    for ends, why in (rounding, reasons.BEFORE_ROUNDING), (quantising, reasons.BEFORE_QUANTISATION):
        before = flow.before(inputs_of(ends), lambda unit: True)
        found |= {unit: why for unit in before + ends if unit.computes}
    return found


def _find_quantisation(flow: Flow) -> Findings:
    units = list(filter(_quantises, flow.units))
    yield units, reasons.QUANTISATION
    static = [unit for unit in units if unit.op != _SCALE_MAKER]
    fused = set(flow.before(inputs_of(static), lambda unit: unit.op in ("Relu", "Clip")))
    between = flow.after(outputs_of(static), fused.__contains__)
    yield filter(fused.__contains__, between), reasons.QUANTISATION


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
