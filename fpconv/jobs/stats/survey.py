"""One read of a source, through every candidate format's kernel."""

from collections.abc import Sequence
from functools import cache

from fpconv.containers.base import ReadOptions, Tensor
from fpconv.errors import GateError, some_of
from fpconv.formats import Format
from fpconv.jobs.stats.advice import advise
from fpconv.jobs.stats.report import StatsReport, TensorStats
from fpconv.kernels.conversion import Conversion
from fpconv.kernels.profile import Profile
from fpconv.models.model import open_model
from fpconv.models.source import StrPath, located
from fpconv.pipeline.options import Progress
from fpconv.pipeline.plan import Glob, unmatched
from fpconv.pipeline.run import Job, Measured, Runner, Tally


def survey(
    given: StrPath,
    reading: ReadOptions,
    targets: Sequence[Format],
    select: Sequence[str],
    runner: Runner,
    progress: Progress | None,
) -> StatsReport:
    names, globs = [target.name for target in targets], list(map(Glob, select))

    @cache
    def conversions(source: Format | None) -> tuple[Conversion, ...]:
        return tuple(Conversion(source, target, target) for target in targets) if source else ()

    def is_selected(tensor: Tensor) -> bool:
        return not tensor.marker and (not globs or any(glob.matches(tensor) for glob in globs))

    with located(given, reading) as source:
        model = open_model(source.path, source.options, with_onnx=True)
        chosen = [list(filter(is_selected, shard.tensors)) for shard in model.shards]
        jobs = [
            [Job(t, conversions(t.dtype.format)) for t in tensors if t.dtype.format]
            for tensors in chosen
        ]
        runner.advance = Tally(progress, sum(job.tensor.size for lot in jobs for job in lot))
        runner.prepare([job for lot in jobs for job in lot])
        measured: dict[Tensor, Measured] = {}
        for shard, lot in zip(model.shards, jobs, strict=True):
            try:
                results = runner.run(lot, in_order=shard.in_order)
                shard.verify()
            finally:
                model.release()
            measured.update(zip((job.tensor for job in lot), results, strict=True))

    tensors = [_described(t, measured.get(t), names) for tensors in chosen for t in tensors]
    warnings = model.warnings + unmatched("--select", select, model.tensors)
    if model.folder and model.folder.files.weights and model.folder.files.onnx:
        warnings.append(
            f"not read; name one to see its weights: {some_of(map(str, model.folder.files.onnx))}"
        )
    report = StatsReport(source.label, names, tensors, dict(runner.take_exponents()), warnings)
    scaled = any(tensor.parts for tensor in model.tensors)
    report.advice, report.command = advise(report, reading, scaled=scaled)
    return report


def _described(tensor: Tensor, measured: Measured | None, targets: list[str]) -> TensorStats:
    return TensorStats(
        tensor.name,
        tensor.shape,
        tensor.type_name,
        tensor.count,
        tensor.size,
        (measured and measured.profile) or Profile(),
        dict(zip(targets, measured.stats, strict=True)) if measured else {},
        sparse=tensor.layout != "dense",
    )


def enforce(report: StatsReport, fail_on: Sequence[str]) -> None:
    """An event counts if it would occur in any of the candidate formats."""
    for event in fail_on:
        names = [t.name for t in report.tensors if any(getattr(c, event) for c in t.costs.values())]
        if names:
            raise GateError(
                f"{report.source}: --fail-on {event} was met in {some_of(names)}", report
            )
