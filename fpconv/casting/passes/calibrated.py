"""The pass that has weights written with the codes and input scales that calibration found."""

import copy
import re
from collections import defaultdict
from dataclasses import replace

from fpconv.calibrate.staging import Store
from fpconv.casting.plan import Keep, Measurements, Plan, Quantize, Step
from fpconv.core.reasons import Kind, Reason
from fpconv.options import Options
from fpconv.quant.encode import WeightEncoder

_FOLDED = Reason(Kind.LAYER, "dense, with its channels scaled by calibration")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


def use_calibration(plan: Plan, options: Options, measured: Measurements) -> Plan:
    calibration = measured.calibration
    assert calibration
    store, amaxes = Store(calibration.folder), defaultdict[str, float](float)
    # A runtime rounds the inputs of a layer's experts together, and some see few tokens or none.
    for name, amax in calibration.input_amaxes.items():
        key = _EXPERT_NUMBER.sub("", name)
        amaxes[key] = max(amaxes[key], amax)
    largest = max(amaxes.values(), default=0.0) or 1.0

    def with_input_scale(encoder: WeightEncoder) -> WeightEncoder:
        scheme, other = encoder.scheme, copy.copy(encoder)
        amax = amaxes.get(_EXPERT_NUMBER.sub("", encoder.tensor.local_name)) or largest
        divisor = scheme.scale.max * scheme.element.max / amax
        other.packer = replace(encoder.packer, input_scale=divisor)
        return other

    def apply(step: Step) -> Step:
        if isinstance(step.action, Quantize):
            encoder = step.action.encoder
            encoder = with_input_scale(encoder) if encoder.packer.input_scale else encoder
            is_staged = (step.tensor.name, encoder.scheme.name) in calibration.outcomes
            return step._replace(action=Quantize(store.supply(encoder) if is_staged else encoder))
        is_folded = isinstance(step.action, Keep) and step.tensor.local_name in calibration.folds
        return step._replace(action=Keep(_FOLDED)) if is_folded else step

    return plan._replace(steps=tuple(map(apply, plan.steps)))
