"""Finding the shifts that let a model run in float16."""

from typing import Any

from fpconv.checking.options import CheckOptions
from fpconv.core.errors import UsageError, needs_extra
from fpconv.core.formats import BFLOAT16, FLOAT16, Format
from fpconv.core.gates import Verdict, enforce
from fpconv.inference.saved import SavedModel
from fpconv.shifts.report import RescaleReport
from fpconv.source.model import Model


def find_shifts(
    model: Model, saved: list[SavedModel], target: Format, options: CheckOptions
) -> RescaleReport:
    """The shifts of a folder's tensors. Raises GateError where none can help."""
    _check_target(target)
    options.say("importing torch")
    with needs_extra("check", f"{model.label}: rescaling it"):
        from fpconv.rescaling.saved import shifts_of_saved

    models = shifts_of_saved(model, saved, target, options)
    return _enforced(RescaleReport(model.label, target.name, models))


def rescale_module(module: Any, target: Format, options: CheckOptions) -> RescaleReport:
    """Shift an nn.Module in place. Raises GateError, and leaves it, if it would still fail."""
    _check_target(target)
    from fpconv.rescaling.repair import rescale_in_place

    model = rescale_in_place(module, target, options)
    return _enforced(RescaleReport(type(module).__name__, target.name, [model]))


def _check_target(target: Format) -> None:
    if target not in (FLOAT16, BFLOAT16):
        raise UsageError(
            f"rescaling brings activations into the range of a 16-bit format, not {target}; "
            "give --to fp16, or leave out --rescale"
        )


def _enforced(report: RescaleReport) -> RescaleReport:
    enforce([Verdict("--rescale", [], report.failure)], report)
    return report
