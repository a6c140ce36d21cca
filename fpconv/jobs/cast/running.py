"""`--rescale` and `--check`: the steps of a cast that run a torch model."""

from dataclasses import replace
from pathlib import Path

from fpconv.errors import GateError, UsageError
from fpconv.jobs.cast.model import ModelCast
from fpconv.jobs.check.options import CheckOptions
from fpconv.jobs.check.sources import check_output, runnable_models
from fpconv.jobs.rescale import find_shifts
from fpconv.pipeline.cast import PlannedCast
from fpconv.pipeline.gates import Verdict
from fpconv.pipeline.report import Report


class Running:
    """Making one refuses a source or an output that cannot be run, before any work is done."""

    def __init__(self, job: ModelCast) -> None:
        request, model = job.request, job.model
        self.job, self.source = job, model.folder.root if model.folder else model.path
        runnable_models(self.source, model.label)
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
            inputs=request.onnx.inputs,
            prompts=request.prompts,
            tolerance=request.tolerance,
            rescaled=request.rescale,
            say=getattr(request.progress, "say", lambda stage: None),
        )

    def rescale(self, report: Report) -> None:
        job, model = self.job, self.job.model
        try:
            job.rescaled = find_shifts(model, model.label, job.request.options.target, self.options)
        except GateError as error:
            report.rescale, report.gates = error.report, [Verdict("--rescale", [], str(error))]
            raise GateError(str(error), report) from error
        report.rescale = job.rescaled
        report.warnings += job.rescaled.warnings
        job.planned = PlannedCast(model, replace(job.planned.recipe, shifts=job.rescaled.shifts))

    def check(self, staged: Path, report: Report) -> None:
        labels = self.job.model.label, str(self.job.destination.path)
        target = self.job.request.options.target
        found = report.check = check_output(self.source, staged, target, self.options, labels)
        found.target = self.job.request.options.name
        report.warnings += found.warnings
        report.gates.append(Verdict("--check", [], found.failure))
        if found.failure:
            way_out = f"; try `{found.command}`" if found.command else ""
            raise GateError(f"{found.failure}; nothing was written{way_out}", report)
