"""Where a border between precisions cannot or should not fall.

- A sequence or an optional cannot be cast, so all units that touch one go together.
- Moving values, or working out constants, gains nothing between kept units. It only rounds.
- onnxruntime crashes as it loads a MatMul that reads, through a cast, a Transpose which moves the
  first axis behind the other batch axes, unless both operands are known to have one rank. It adds
  such casts itself on a CPU, so both nodes are kept.
- Older releases of onnxruntime, such as 1.22, load a float16 scatter that reduces, and then fail.
"""

from collections.abc import Mapping

from onnx import TensorProto

from fpconv.containers.onnx import Weight
from fpconv.graph import reasons
from fpconv.graph.flow import Findings, Flow, Kept, Unit, inputs_of, outputs_of
from fpconv.onnx.rules.operators import MOVING


def find_containers(flow: Flow, kept: Kept) -> Findings:
    pending = list(kept) + [unit for unit in flow.units if unit.fixed_reads and unit not in kept]
    while pending:
        unit = pending.pop()
        for name in unit.inputs + unit.outputs if unit in kept else unit.fixed_reads.values():
            if flow.types[name] != flow.source_type:
                new = [other for other in flow.around([name]) if other not in kept]
                pending += new
                yield new, reasons.SEQUENCE


def find_fusions(flow: Flow, weights: Mapping[str, Weight]) -> Findings:
    def rank_of(name: str) -> int | None:
        shape = weights[name].shape if name in weights else flow.typed.shape(name)
        return None if shape is None else len(shape)

    def is_dropped(unit: Unit) -> bool:
        return unit.op in ("Identity", "Dropout")

    for unit in flow.units:
        if unit.op != "Transpose" or not unit.node or not weights.keys().isdisjoint(unit.inputs):
            continue
        order = [axis for attribute in unit.node.attribute for axis in attribute.ints]
        last = len(order) - 1
        if last > 1 and order in ([*range(1, last), 0, last], [*range(1, last), last, 0]):
            for later in flow.after(unit.outputs, is_dropped):
                if later.op == "MatMul" and set(map(rank_of, later.inputs)) != {len(order)}:
                    yield [unit, later], reasons.FUSION


def find_scatters(flow: Flow) -> Findings:
    for unit in flow.units if flow.target == TensorProto.FLOAT16 else ():
        is_scatter = unit.op in ("ScatterND", "ScatterElements")
        if unit.node and is_scatter and any(a.s not in (b"", b"none") for a in unit.node.attribute):
            yield [unit], reasons.RUNTIME


def find_hops(flow: Flow, kept: Kept, data: set[str]) -> Findings:
    def moves(unit: Unit) -> bool:
        return unit.op in MOVING and unit not in kept

    def is_constant(unit: Unit) -> bool:
        return unit.computes and unit not in kept and data.isdisjoint(unit.inputs + unit.outputs)

    def fed_by(units: list[Unit]) -> set[Unit]:
        return set(filter(moves, flow.after(outputs_of(units), moves)))

    def feeding(units: list[Unit]) -> set[Unit]:
        return set(filter(moves, flow.before(inputs_of(units), moves)))

    # Between the model's own inputs and outputs alone, there is nothing to protect.
    inner = [
        unit for unit in kept if unit.computes or kept[unit] not in (reasons.PUBLIC, reasons.CAST)
    ]
    read = inputs_of(inner)
    yield list(filter(is_constant, flow.before(read, is_constant))), reasons.BETWEEN
    inner += [unit for unit, why in kept.items() if why == reasons.BETWEEN]
    every = list(kept)
    between = (fed_by(inner) & feeding(every)) | (fed_by(every) & feeding(inner))
    yield sorted(between, key=flow.position.__getitem__), reasons.BETWEEN
