"""The pass that has a scheme take the weights that it can."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from fpconv.casting.passes.select import UNSCALED, Selector
from fpconv.casting.plan import Convert, Keep, Measurements, Plan, Quantize, Step
from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import Format
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import Scheme
from fpconv.options import Options
from fpconv.quant.plan import Component, ScaledPlan
from fpconv.storage.jsonfile import CONFIG, read_json_object


def quantize(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Scale each weight that --to or a --rule gives a scheme, and say why others stay dense."""
    selector = Selector(options, measured.held)
    plain = cache(lambda target: Selector(replace(options, to=target), measured.held))

    def asked(tensor: Tensor) -> Scheme | Reason | None:
        wish = measured.choice_for(tensor.name) or selector.asked(tensor)
        return Reason(Kind.ASKED, f"--rule makes it {wish}") if isinstance(wish, Format) else wish

    scaling = ScaledPlan(plan.model.label, _find_components(plan), options, asked)

    def choose(step: Step) -> Keep | Convert | Quantize:
        tensor, action = step.tensor, step.action
        if encoder := scaling.encoder(tensor):
            return Quantize(encoder)
        dense = scaling.dense_format(tensor)
        if isinstance(action, Keep) and tensor.parts:  # the new config has no place for its scales
            return Convert(dense, DType.of(dense))
        if action != Keep(UNSCALED):
            return action
        if scaling.narrows(tensor):
            return plain(dense).choose(tensor, step.weights.loader)
        return Keep(scaling.reason(tensor))

    def apply(step: Step) -> Step:
        if scaling.omits(step.tensor):
            return step._replace(action=Keep(scaling.reason(step.tensor)), written=False)
        return step._replace(action=choose(step))

    steps = tuple(map(apply, plan.steps))
    return plan._replace(steps=steps, scaling=scaling)


def _find_components(plan: Plan) -> dict[Path, Component]:
    """Group the tensors by the folder whose config describes them."""
    steps_in: dict[Path, list[Step]] = defaultdict(list)
    for step in plan.steps:
        steps_in[step.shard.folder].append(step)
    components = {}
    for folder, own in steps_in.items():
        container = own[0].shard.container
        has_config = container.on_disk and not container.is_data and (folder / CONFIG).is_file()
        config = read_json_object(folder / CONFIG) if has_config else {}
        tensors = [step.tensor for step in own]
        components[folder] = Component(tensors, config, own[0].weights.loader.in_pipeline)
    return components
