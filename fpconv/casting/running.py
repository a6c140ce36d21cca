"""`--rescale` and `--check`: the steps of a cast that run a torch model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fpconv.casting.model import ModelCast
from fpconv.casting.report import Report
from fpconv.casting.weights import PlannedCast
from fpconv.checking.options import CheckOptions
from fpconv.checking.report import CheckReport
from fpconv.checking.sources import check_output, files_not_run, runnable_models
from fpconv.core.errors import GateError, UsageError
from fpconv.core.formats import FLOAT16
from fpconv.core.gates import Verdict
from fpconv.report.progress import Progress
from fpconv.rescaling import find_shifts
from fpconv.shifts.report import RescaleReport
from fpconv.source.labels import command_line

# --rescale checks too, and writes only safetensors.
_NOT_REPEATED = ("check", "container", "html", "resume", "scheduler", "executor", "progress")


class Running:
    """Making one refuses a source or an output that cannot be run, before any work is done."""

    def __init__(self, job: ModelCast) -> None:
        request, model = job.request, job.model
        self.job, self.source = job, model.folder.root if model.folder else model.path
        self.saved = runnable_models(self.source, model.label)
        flag = "--rescale" if request.rescale else "--check"
        if not job.destination.is_folder or job.destination.arrangement.variant:
            raise UsageError(
                f"{model.label}: {flag} loads the output, which must be a folder with no "
                "--variant; give -o FOLDER/"
            )
        if request.rescale and job.destination.arrangement.container != "safetensors":
            raise UsageError(
                f"{model.label}: only safetensors can record shifts; leave out --container"
            )
        self.options = CheckOptions(
            inputs=request.options.inputs,
            prompts=request.prompts,
            tolerance=request.tolerance,
            rescaled=request.rescale,
            say=Progress.of(request.progress).stage,
        )

    def rescale(self, report: Report) -> None:
        job, model = self.job, self.job.model
        try:
            job.rescaled = find_shifts(model, self.saved, job.request.options.target, self.options)
        except GateError as error:
            report.rescale, report.gates = error.report, [Verdict("--rescale", [], str(error))]
            raise GateError(str(error), report) from error
        report.rescale = job.rescaled
        job.planned = PlannedCast(model, replace(job.planned.recipe, shifts=job.rescaled.shifts))

    def check(self, staged: Path, report: Report) -> None:
        labels = self.job.model.label, str(self.job.destination.path)
        target = self.job.request.options.target
        found = report.check = check_output(self.source, staged, target, self.options, labels)
        found.target = self.job.request.options.to.name
        streamed = (weights for weights in self.job.model.sets if not weights.is_graph)
        found.files_not_run = files_not_run(streamed, self.saved)  # a graph has its own check
        if found.command and target == FLOAT16:
            found.command = _with_rescale(self.job) or found.command
        report.warnings += found.warnings
        report.gates.append(Verdict("--check", [], found.failure))
        rescaled = self.job.rescaled
        if found.failure:
            way_out = f"; try `{found.command}`" if found.command else ""
            way_out = _after_rescaling(rescaled, found) if rescaled else way_out
            raise GateError(f"{found.failure}; nothing was written{way_out}", report)
        report.warnings += rescaled.warnings if rescaled else []


def _with_rescale(job: ModelCast) -> str | None:
    """The user's own command with --rescale, if all of it can be pasted."""
    request = job.request
    if request.options.schemes or any(isinstance(x, Mapping) for x in request.options.inputs):
        return None
    given = {name: value for name, value in request.given.items() if name not in _NOT_REPEATED}
    flags = {"to": "fp16", "rescale": True, "dst": request.output, **given}
    command = command_line("cast", [job.model], flags)
    return command if command and command.isprintable() else None


def _after_rescaling(rescaled: RescaleReport, found: CheckReport) -> str:
    """The way out, if the unseen sample overflowed where the traced one did no harm."""
    overflowing = {model.name for model in found.models if model.overflow and not model.ok}
    for model in rescaled.models:
        if model.name in overflowing:
            return f"; {model.way_out}" if model.stuck else "; trace more with --prompt or --inputs"
    return ""
