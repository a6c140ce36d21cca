"""`--rescale` and `--check`: the steps of a cast that run a torch model."""

from collections.abc import Sequence
from pathlib import Path

from fpconv.casting.plan import Plan
from fpconv.casting.report import Report
from fpconv.checking import casts
from fpconv.core.errors import UsageError
from fpconv.core.gates import enforce
from fpconv.options import Options
from fpconv.rescaling import api as rescaling
from fpconv.rescaling.report import RescaleReport


def require_runnable(plans: Sequence[Plan], options: Options) -> None:
    """Refuse a source or an output that cannot be run, before any work is done."""
    if len(plans) > 1:
        raise UsageError("--check and --rescale take one model at a time; name one source")
    model, destination = plans[0].model, plans[0].destination
    casts.require_runnable(model, options)
    if not (destination.is_folder or destination.holds_model) or destination.variant:
        raise UsageError(
            f"{model.label}: {'--rescale' if options.rescale else '--check'} loads the output, "
            "which must be a folder with no --variant; give -o FOLDER/"
        )
    if options.rescale and not (destination.container and destination.container.holds_metadata):
        raise UsageError(
            f"{model.label}: only safetensors can record shifts; leave out --container"
        )


def find_shifts(plan: Plan, options: Options, report: Report) -> RescaleReport:
    """Find the shifts that let the source run in its target, or fail the cast."""
    found = report.rescale = rescaling.find_shifts(plan.model, options)
    report.gates += [] if found.verdict.passed else [found.verdict]
    enforce([found.verdict], report)
    return found


def check_output(plan: Plan, staged: Path, options: Options, report: Report) -> None:
    """Run the staged output beside its source, and fail the cast unless it works."""
    label = str(plan.destination.path)
    ways_out = report.rescale.ways_out if report.rescale else None
    found = report.check = casts.check_cast(plan.model, staged, label, options, ways_out)
    report.warnings += found.warnings
    report.gates.append(found.verdict)
    enforce([found.verdict], report, writes=True)
    report.warnings += report.rescale.warnings if report.rescale else []
