"""The pass that stacks each layer's experts, for a layout that stores them so."""

from collections import defaultdict

from fpconv.casting.plan import Measurements, Plan, Quantize, Step
from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError
from fpconv.options import Options
from fpconv.quant.encode import JoinedEncoder, WeightEncoder


def stack_experts(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Join the steps of the experts that are written as one stack, in the place of the first."""
    groups: dict[object, list[tuple[int, Step, WeightEncoder]]] = defaultdict(list)
    for step in plan.steps:
        if isinstance(step.action, Quantize):
            encoder = step.action.encoder
            if place := encoder.packer.layout.place_in_stack(step.outputs[0][0].name):
                groups[step.weights, place[0]].append((place[1], step, encoder))
    joined: dict[Tensor, Step | None] = {}
    for members in groups.values():
        numbers, steps, encoders = zip(*sorted(members, key=lambda each: each[0]), strict=True)
        forms = {(step.tensor.shape, step.tensor.dtype) for step in steps}
        if numbers != tuple(range(len(steps))) or len(forms) > 1:
            raise InputError(
                f"{plan.model.label}: {steps[0].tensor.name} and the experts beside it are "
                "incomplete or unlike; cast the whole folder"
            )
        encoder = JoinedEncoder(encoders)
        joined |= dict.fromkeys(step.tensor for step in steps)
        joined[steps[0].tensor] = steps[0]._replace(tensor=encoder.tensor, action=Quantize(encoder))
    return plan._replace(steps=tuple(filter(None, (joined.get(s.tensor, s) for s in plan.steps))))
