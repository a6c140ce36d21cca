"""Where a border between precisions cannot or should not fall.

- A sequence or an optional cannot be cast, so all units that touch one go together.
- Moving values, or working out constants, gains nothing between kept units. It only rounds.
"""

from collections.abc import Mapping

from fpconv.onnx import reasons
from fpconv.onnx.convert.rules import Findings
from fpconv.onnx.convert.rules.operators import MOVING
from fpconv.onnx.graph.flow import Flow, Unit


def find_containers(flow: Flow, kept: Mapping[Unit, str]) -> Findings:
    pending = list(kept) + [unit for unit in flow.units if unit.fixed_reads and unit not in kept]
    while pending:
        unit = pending.pop()
        for name in unit.inputs + unit.outputs if unit in kept else unit.fixed_reads.values():
            if flow.types[name] != flow.source_type:
                new = [other for other in flow.around([name]) if other not in kept]
                pending += new
                yield new, reasons.SEQUENCE


def find_hops(flow: Flow, kept: Mapping[Unit, str], data: set[str]) -> Findings:
    def moves(unit: Unit) -> bool:
        return unit.op in MOVING and unit not in kept

    def is_constant(unit: Unit) -> bool:
        return unit.computes and unit not in kept and data.isdisjoint(unit.inputs + unit.outputs)

    def fed_by(units: list[Unit]) -> set[Unit]:
        return set(filter(moves, flow.after((n for unit in units for n in unit.outputs), moves)))

    def feeding(units: list[Unit]) -> set[Unit]:
        return set(filter(moves, flow.before((n for unit in units for n in unit.inputs), moves)))

    # Between the model's own inputs and outputs alone, there is nothing to protect.
    inner = [
        unit for unit in kept if unit.computes or kept[unit] not in (reasons.PUBLIC, reasons.CAST)
    ]
    read = [name for unit in inner for name in unit.inputs]
    yield list(filter(is_constant, flow.before(read, is_constant))), reasons.BETWEEN
    inner += [unit for unit, why in kept.items() if why == reasons.BETWEEN]
    every = list(kept)
    yield (fed_by(inner) & feeding(every)) | (fed_by(every) & feeding(inner)), reasons.BETWEEN
