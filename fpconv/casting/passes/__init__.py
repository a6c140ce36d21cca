"""The passes that make a cast's plan. None of them reads a tensor's values."""

from fpconv.casting.destination import Destination
from fpconv.casting.passes.configs import choose_config_types, plan_side_files
from fpconv.casting.passes.files import arrange_files, fit_containers
from fpconv.casting.passes.select import select_formats, select_sets
from fpconv.casting.plan import Measurements, Pass, Plan, Quantize
from fpconv.core.errors import UsageError, needs_extra
from fpconv.options import Options
from fpconv.source.model import Model
from fpconv.storage.jsonfile import CONFIG


def _writes_gguf(plan: Plan) -> bool:
    return (plan.destination.container or plan.model.shards[0].container).holds_model


def _quantize(plan: Plan, options: Options, measured: Measurements) -> Plan:
    if _writes_gguf(plan):
        with needs_extra("gguf", f"{plan.model.label}: writing GGUF"):
            from fpconv.casting.passes.llamacpp import choose_types

        return choose_types(plan, options, measured)
    if not options.schemes:
        return plan
    from fpconv.casting.passes.quantize import quantize  # a plain cast need not import schemes

    return quantize(plan, options, measured)


def _keep_codes(plan: Plan, options: Options, measured: Measurements) -> Plan:
    if not any(step.tensor.parts and isinstance(step.action, Quantize) for step in plan.steps):
        return plan
    from fpconv.casting.passes.repack import keep_codes

    return keep_codes(plan, options, measured)


def _use_calibration(plan: Plan, options: Options, measured: Measurements) -> Plan:
    if not measured.calibration:
        return plan
    from fpconv.casting.passes.calibrated import use_calibration

    return use_calibration(plan, options, measured)


def _confirm_runtimes(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Refuse a scaled output that would not work where it is meant to, and note where it does."""
    if not plan.scaling:
        return plan
    destination, folder = plan.destination, plan.model.folder
    has_config = any(path.name == CONFIG for path in folder.files.copied) if folder else False
    notices = plan.scaling.confirm(
        is_folder=destination.is_folder, writes_configs=destination.writes_configs and has_config
    )
    return plan._replace(notices=(*plan.notices, *notices))


def _arrange(plan: Plan, options: Options, measured: Measurements) -> Plan:
    if not _writes_gguf(plan):
        return arrange_files(choose_config_types(plan, options, measured), options, measured)
    from fpconv.casting.passes.llamacpp import lay_out

    return lay_out(plan, options, measured)


def _stack_experts(plan: Plan, options: Options, measured: Measurements) -> Plan:
    if not (plan.scaling and plan.scaling.layout.stacks_experts):
        return plan
    from fpconv.casting.passes.stack import stack_experts

    return stack_experts(plan, options, measured)


def _confirm_names(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Refuse a scaled folder in which its layout's loader would find no weights."""
    pattern = plan.scaling.layout.weight_files if plan.scaling else "*"
    paths = [file.path for file in plan.files if plan.scaling and plan.destination.is_folder]
    if paths and not any(path.match(pattern) for path in paths):
        raise UsageError(
            f"{plan.model.label}: {paths[0]} would not be found, as the loader looks "
            f"for {pattern}; rename the weights, or leave out --container"
        )
    return plan


PASSES: tuple[Pass, ...] = (
    select_sets,
    select_formats,
    _quantize,
    _keep_codes,
    _use_calibration,
    _confirm_runtimes,
    _stack_experts,
    fit_containers,
    _arrange,
    _confirm_names,
    plan_side_files,
)


def plan_cast(
    model: Model, destination: Destination, options: Options, measured: Measurements
) -> Plan:
    """Plan a cast from tensor headers. Raise UsageError if the options do not fit the model."""
    plan = Plan(model, destination)
    for apply in PASSES:
        plan = apply(plan, options, measured)
    return plan


def plan_tensors(model: Model, options: Options) -> Plan:
    """Decide only what would become of each tensor, for a job that writes no file."""
    plan, measured = Plan(model, Destination(None), tuple(model.sets)), Measurements()
    for apply in (select_formats, _quantize, _keep_codes):
        plan = apply(plan, options, measured)
    return plan
