"""Floats that stand for integers stay exact, as 2049 is not a float16 number.

- Arithmetic on shapes, counts and positions is kept from where they become floats (a Cast, a
  Range, a loop's counter) to where they meet data. The node that meets them is kept too, since
  they may be large.
- Arithmetic that ends as an integer, a Range or the scales of a Resize is kept back to its start.
- Quantising and dequantising are kept with their scales. So are the nodes between the two, which
  a runtime fuses with them.
- Windows and random numbers are generated in float32, the one type that runtimes have them in.
"""

from fpconv.onnx import reasons
from fpconv.onnx.flow import INPUT, LINK, Flow, Step
from fpconv.onnx.graphs import TYPE_ATTRIBUTES
from fpconv.onnx.links import names_of
from fpconv.onnx.rules import Findings
from fpconv.onnx.rules.operators import ARITHMETIC, BOUNDING, HEAVY, MOVING
from fpconv.onnx.weights import Weight

_COUNT_TYPES = {f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (16, 32, 64)}
_SCALE_MAKER = "DynamicQuantizeLinear"


def data_values(flow: Flow, weights: dict[str, Weight]) -> set[str]:
    """The values that depend on float inputs or learned weights, and not only on integers."""
    sources = [name for name, weight in weights.items() if weight.is_matrix]
    sources += [name for s in flow.steps if _brings_data(flow, s, weights) for name in s.outputs]
    reached = flow.after(sources, lambda step: step.op != _SCALE_MAKER)
    return {*sources, *(name for s in reached if s.op != _SCALE_MAKER for name in s.outputs)}


def _brings_data(flow: Flow, step: Step, weights: dict[str, Weight]) -> bool:
    if step.op == "Cast" and step.node and step.outputs:
        name = flow.cast_from.get(step.outputs[0], "")
        if name in weights:
            return weights[name].is_matrix
        maker = step.node.predecessors()[:1]
        is_product = any(node.op_type.endswith("Integer") for node in maker)
        return is_product or flow.types.get(name) not in {*_COUNT_TYPES, "tensor(bool)"}
    is_dequantised = _quantises(step) and step.op != _SCALE_MAKER
    return (
        step.op == INPUT
        or step.barred == reasons.UNKNOWN
        or is_dequantised
        or _generates(flow, step)
    )


def find(flow: Flow, weights: dict[str, Weight], data: set[str]) -> Findings:
    yield from _quantisation(flow)
    yield (step for step in flow.steps if _generates(flow, step)), reasons.GENERATOR

    def counts(step: Step) -> bool:
        return data.isdisjoint(step.inputs)

    starts = [
        step
        for step in flow.steps
        if _starts_counting(flow, step, weights) and (counts(step) or step.op == _SCALE_MAKER)
    ]
    values = [name for step in starts for name in step.outputs]
    yield starts, reasons.COUNTING
    yield filter(counts, flow.after(values, counts)), reasons.COUNTING
    # A square root is left out with the bounded functions: it is how attention gets its scale.
    meeting = flow.after(values, lambda step: counts(step) and step.op not in BOUNDING | {"Sqrt"})
    yield (step for step in meeting if step.op not in HEAVY), reasons.COUNTING
    yield meeting, reasons.COUNT_READER

    def is_plain(step: Step) -> bool:
        return step.op in ARITHMETIC or step.op in MOVING or step.op == INPUT

    yield (step for step in flow.steps if step.op == "Range"), reasons.COUNTING
    ends = [name for step in flow.steps for name in _exact_inputs(flow, step)]
    yield filter(is_plain, flow.before(ends, is_plain)), reasons.COUNTING


def _generates(flow: Flow, step: Step) -> bool:
    if not (step.node and step.outputs) or step.op in MOVING or step.op == "Cast":
        return False
    signature = flow.typed.signature(step.node)
    return signature is not None and not signature.attributes.isdisjoint(TYPE_ATTRIBUTES)


def _quantises(step: Step) -> bool:
    return any(word in step.op for word in ("Quantize", "Dequantize", "QLinear"))


def before_quantisation(flow: Flow) -> list[Step]:
    """Every step that a quantiser depends on. Rounding there tips values into other integers."""
    quantised = [name for step in filter(_quantises, flow.steps) for name in step.inputs]
    return [step for step in flow.before(quantised, lambda step: True) if step.computes]


def _quantisation(flow: Flow) -> Findings:
    steps = list(filter(_quantises, flow.steps))
    yield steps, reasons.QUANTISATION
    dequantised = [name for step in steps if step.op != _SCALE_MAKER for name in step.outputs]
    quantised = [name for step in steps if step.op != _SCALE_MAKER for name in step.inputs]

    def is_fused(step: Step) -> bool:
        return step.op in ("Relu", "Clip")

    before = set(flow.before(quantised, is_fused))
    yield (
        (s for s in flow.after(dequantised, lambda step: step in before) if s in before),
        reasons.QUANTISATION,
    )


def _starts_counting(flow: Flow, step: Step, weights: dict[str, Weight]) -> bool:
    if step.op == "Cast" and step.outputs:
        value = flow.cast_from.get(step.outputs[0], "")
        return flow.types.get(value) in _COUNT_TYPES and value not in weights
    if step.op == LINK:
        return step.node is not None and step.node.op_type == "Loop" and len(step.inputs) > 1
    return step.op in ("Range", _SCALE_MAKER)


def _exact_inputs(flow: Flow, step: Step) -> list[str]:
    if step.op == "Cast" and step.node:
        return step.inputs if flow.types.get(names_of(step.node.outputs)[0]) in _COUNT_TYPES else []
    if step.op == "Range":
        return step.inputs
    if step.op in ("Resize", "Upsample", "OneHot") or _quantises(step):
        return [
            name
            for port, name in (step.reads | step.fixed_reads).items()
            if port.position and (step.op, port.position) != ("OneHot", 2)
        ]
    return []
