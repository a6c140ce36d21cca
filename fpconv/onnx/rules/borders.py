"""Where a border between precisions cannot or should not fall.

- A sequence or an optional cannot be cast, so all steps that touch one go together.
- Moving values, or working out constants, gains nothing between kept steps. It only rounds.
"""

from collections.abc import Mapping

from fpconv.onnx import reasons
from fpconv.onnx.flow import Flow, Step
from fpconv.onnx.rules import Findings
from fpconv.onnx.rules.operators import MOVING


def find_containers(flow: Flow, kept: Mapping[Step, str]) -> Findings:
    pending = list(kept) + [step for step in flow.steps if step.fixed_reads and step not in kept]
    while pending:
        step = pending.pop()
        for name in step.inputs + step.outputs if step in kept else step.fixed_reads.values():
            if flow.types[name] != flow.source_type:
                new = [other for other in flow.around([name]) if other not in kept]
                pending += new
                yield new, reasons.SEQUENCE


def find_hops(flow: Flow, kept: Mapping[Step, str], data: set[str]) -> Findings:
    def moves(step: Step) -> bool:
        return step.op in MOVING and step not in kept

    def is_constant(step: Step) -> bool:
        return step.computes and step not in kept and data.isdisjoint(step.inputs + step.outputs)

    def fed_by(steps: list[Step]) -> set[Step]:
        return set(filter(moves, flow.after((n for step in steps for n in step.outputs), moves)))

    def feeding(steps: list[Step]) -> set[Step]:
        return set(filter(moves, flow.before((n for step in steps for n in step.inputs), moves)))

    # Between the model's own inputs and outputs alone, there is nothing to protect.
    inner = [
        step for step in kept if step.computes or kept[step] not in (reasons.PUBLIC, reasons.CAST)
    ]
    read = [name for step in inner for name in step.inputs]
    yield list(filter(is_constant, flow.before(read, is_constant))), reasons.BETWEEN
    inner += [step for step, why in kept.items() if why == reasons.BETWEEN]
    every = list(kept)
    yield (fed_by(inner) & feeding(every)) | (fed_by(every) & feeding(inner)), reasons.BETWEEN
