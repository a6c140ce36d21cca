"""The steps of every cast: plan, stage, run, judge, publish."""

import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from fpconv.casting.journal import Journal, resumable
from fpconv.casting.model import ModelCast
from fpconv.casting.plan import unmatched
from fpconv.casting.report import Report
from fpconv.casting.request import Request
from fpconv.casting.tips import tips_for
from fpconv.casting.workers import connected
from fpconv.core.errors import GateError, UsageError
from fpconv.core.gates import within
from fpconv.options import Need
from fpconv.source.labels import idle_drops, label_of
from fpconv.source.model import Model
from fpconv.source.source import STREAM
from fpconv.storage.transaction import Output, Place, transaction, writing
from fpconv.stream.runner import Tally

if TYPE_CHECKING:
    from fpconv.casting.running import Running


def cast(models: Sequence[Model], request: Request) -> Report:
    start = perf_counter()
    casts = [ModelCast(model, request, alone=len(models) == 1) for model in models]
    report = Report(label_of(models), None, request.options.to.name, dry_run=request.dry_run)
    running = _running(casts, request)
    try:
        with ExitStack() as stack:
            staged, journals, outputs = _stage(casts, request, stack)
            if running and request.rescale:
                running.rescale(report)
            _run(casts, staged, journals, request, report)
            if running:
                running.check(staged[running.job], report)
            for output, members in outputs.items():
                output.publish([job.place() for job in members])
            if not request.dry_run:
                _note_outputs(casts, staged, request, report)
    except GateError as error:
        if isinstance(error.report, Report) and error.report is not report:
            report.absorb(error.report)
        error.report = _completed(report, casts, request, start)
        raise
    return _completed(report, casts, request, start)


def _completed(
    report: Report, casts: Sequence[ModelCast], request: Request, start: float
) -> Report:
    report.warnings = list(dict.fromkeys((*report.warnings, *_idle(casts, request))))
    watched = {gate.event for gate in request.options.fail_on}
    if "inf" in watched and "overflow" not in watched and report.totals.overflow:
        report.warnings.append(
            "values overflowed, which --fail-on inf does not catch: it is for infinities in the "
            "source; add --fail-on overflow"
        )
    report.seconds = perf_counter() - start
    report.tips = list(tips_for(report, casts, request))
    return report


def _running(casts: Sequence[ModelCast], request: Request) -> "Running | None":
    """The conversion of an ONNX model runs it anyway."""
    if not request.check or not any(job.planned.sets for job in casts):
        return None
    if len(casts) > 1:
        raise UsageError("--check and --rescale take one model at a time; name one source")
    from fpconv.casting.running import Running

    return Running(casts[0])


def _stage(
    casts: Sequence[ModelCast], request: Request, stack: ExitStack
) -> tuple[dict[ModelCast, Path], dict[ModelCast, Journal], dict[Output, list[ModelCast]]]:
    """Where each output is written, and the transaction of each folder that gets one."""
    staged, journals, outputs = {}, {}, {}
    places = {job: job.place() for job in casts}
    if twice := [p for p, n in Counter(place.path for place in places.values()).items() if n > 1]:
        raise UsageError(f"{twice[0]}: two of the sources would be written there; cast them apart")
    by_folder = defaultdict(list)
    for job, place in places.items():
        if job.destination.path and not request.dry_run:
            by_folder[place.path.parent].append(job)
        elif (
            not request.dry_run or request.check
        ):  # nothing reaches a pipe unless all of it is good
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fpconv-")))
            stack.enter_context(writing(scratch.parent))
            staged[job] = scratch / "new" / place.path.name
            staged[job].parent.mkdir()
            journals[job] = Journal(scratch, staged[job])
    for folder, members in by_folder.items():
        if request.output and folder == Path(request.output):
            stack.enter_context(_made(folder))
        own = [places[job] for job in members]
        models = [job.model for job in casts]
        folders = any(place.is_folder for place in own)
        resume = request.resume and folders
        output = stack.enter_context(transaction(own, models, force=request.force, resume=resume))
        if folders:
            stack.enter_context(resumable(output, request.options.stamp, resume))
        output.check_space(sum(place.size for place in own) - _size_of(output.staging.new))
        outputs[output] = members
        for job in members:
            staged[job] = output.staged(places[job])
            journals[job] = Journal(output.staging.root, staged[job])
            _clear_files(staged[job], places[job])
    return staged, journals, outputs


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """The folder of `-o FOLDER/`, which goes again if it is new and nothing came of the cast."""
    if folder.exists() or not folder.parent.is_dir():
        yield
        return
    with writing(folder):
        folder.mkdir(exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            folder.rmdir()
        raise


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def _clear_files(staged: Path, place: Place) -> None:
    """Only folders are resumed, but a file may have been staged beside one."""
    for file in () if place.is_folder else place.files:
        staged.with_name(file.name).unlink(missing_ok=True)


def _run(
    casts: Sequence[ModelCast],
    staged: dict[ModelCast, Path],
    journals: dict[ModelCast, Journal],
    request: Request,
    report: Report,
) -> None:
    tally = Tally(request.progress, sum(job.bytes_to_read for job in casts))
    folders = any(job.destination.is_folder for job in casts)
    with connected(request.scheduler if folders else None) as executor:
        for job in casts:
            report.absorb(job.run(staged.get(job), journals.get(job), executor, tally))
    also = []
    streamed = {step.tensor.name for job in casts for step in job.planned.steps}
    if request.tolerance is not None and streamed and not request.check:
        named = ((t.name, t.on_load or t.stats) for t in report.tensors if t.name in streamed)
        also.append(within(request.tolerance, named))
    report.enforce(request.options.fail_on, also)


def _note_outputs(
    casts: Sequence[ModelCast], staged: dict[ModelCast, Path], request: Request, report: Report
) -> None:
    for job in casts:
        if job.destination.path is None:
            job.model.check_unchanged()
            with staged[job].open("rb") as ready:
                shutil.copyfileobj(ready, sys.stdout.buffer, 1 << 20)
            sys.stdout.buffer.flush()
    report.outputs = [str(job.destination.path or STREAM) for job in casts]
    report.output = report.outputs[0] if len(casts) == 1 else request.output or report.outputs[0]


def _idle(casts: Sequence[ModelCast], request: Request) -> Iterator[str]:
    graphs = any(job.graphs for job in casts)
    if not graphs:  # a graph has its own warnings, as patterns also match its nodes
        tensors = [tensor for job in casts for tensor in job.model.tensors]
        yield from unmatched("--rule", (pattern for pattern, _ in request.options.rules), tensors)
        yield from unmatched("--keep", request.options.keep, tensors)
    yield from idle_drops([job.model for job in casts])
    missing = {
        Need.GRAPH: not graphs,
        Need.RUN: not (graphs or request.check),
        Need.FOLDER: not any(job.destination.is_folder for job in casts),
    }
    yield from request.options.idle_flags([need for need in missing if missing[need]])
