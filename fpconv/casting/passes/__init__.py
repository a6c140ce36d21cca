"""The passes that make a cast's plan. None of them reads a tensor's values."""

from fpconv.casting.destination import Destination
from fpconv.casting.passes.configs import choose_config_types, plan_side_files
from fpconv.casting.passes.files import arrange_files, fit_containers
from fpconv.casting.passes.select import select_formats, select_sets
from fpconv.casting.plan import Measurements, Pass, Plan
from fpconv.options import Options
from fpconv.source.model import Model


def _quantize(plan: Plan, options: Options, measured: Measurements) -> Plan:
    if not options.schemes:
        return plan
    from fpconv.casting.passes.quantize import quantize  # a plain cast need not import schemes

    return quantize(plan, options, measured)


PASSES: tuple[Pass, ...] = (
    select_sets,
    select_formats,
    _quantize,
    fit_containers,
    choose_config_types,
    arrange_files,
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
    return _quantize(select_formats(plan, options, measured), options, measured)
