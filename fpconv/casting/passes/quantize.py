"""The pass that has a scheme take the weights that it can."""

from dataclasses import replace

from fpconv.casting.passes.select import UNSCALED, Selector
from fpconv.casting.plan import Convert, Keep, Measurements, Plan, Quantize, Step
from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import Format
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import Scheme
from fpconv.options import Options
from fpconv.quant.plan import ScaledPlan
from fpconv.storage.jsonfile import CONFIG


def quantize(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Scale each weight that --to or a --rule gives a scheme, and say why others stay dense."""
    selector = Selector(options, measured.held)

    def asked(tensor: Tensor) -> Scheme | Reason | None:
        wish = measured.held.get(tensor.name) or selector.asked(tensor)
        return Reason(Kind.ASKED, f"--rule makes it {wish}") if isinstance(wish, Format) else wish

    model, shards = plan.model, [shard for weights in plan.sets for shard in weights.shards]
    scaling = ScaledPlan(model.label, shards, options, asked)
    scaling.check_output(not plan.destination.is_folder)
    steps = tuple(step._replace(action=_choose_action(step, scaling)) for step in plan.steps)
    copied = model.folder.files.copied if model.folder else ()
    has_config = any(path.name == CONFIG for path in copied)  # unless it was dropped
    warnings = scaling.warnings(plan.destination.writes_configs and has_config)
    return replace(plan, steps=steps, scaling=scaling).warn(warnings)


def _choose_action(step: Step, scaling: ScaledPlan) -> Keep | Convert | Quantize:
    tensor, action = step.tensor, step.action
    if encoder := scaling.encoder(tensor):
        return Quantize(encoder)
    if isinstance(action, Keep) and tensor.parts:  # the new config cannot describe its old scales
        dense = scaling.dense_format(tensor)
        return Convert(dense, DType.of(dense))
    if action == Keep(UNSCALED):
        return Keep(scaling.reason(tensor))
    return action
