"""`fpconv cast`: from a source and a request to a published output and its report."""

import glob
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from fpconv.containers.base import ReadOptions
from fpconv.containers.detect import detect
from fpconv.errors import GateError, UsageError
from fpconv.jobs.graph import cast_graph
from fpconv.jobs.request import Request, file_destination, wants_one_file
from fpconv.models.folder_files import left_out_warnings
from fpconv.models.model import is_folder, open_model
from fpconv.models.source import STREAM, Source, StrPath, located
from fpconv.onnx.options import OnnxOptions
from fpconv.pipeline.cast import PlannedCast
from fpconv.pipeline.publish import check_space, check_vacant, publish, staged, writing
from fpconv.pipeline.report import Report
from fpconv.pipeline.run import Tally


def cast(given: StrPath, reading: ReadOptions, request: Request) -> Report:
    with located(given, reading, whole=not wants_one_file(request)) as source:
        start = perf_counter()

        def complete(report: Report) -> Report:
            report.source, report.seconds = source.label, perf_counter() - start
            for graph in report.graphs:
                graph.file = source.label if graph.file == str(source.path) else graph.file
            report.warnings[:0] = source.warnings
            if request.onnx != OnnxOptions() and not report.graphs:
                report.warnings.append(
                    "there is no ONNX model here, so the ONNX options did nothing"
                )
            return report

        try:
            return complete(_dispatch(source, request))
        except GateError as error:
            complete(error.report)
            raise


def _dispatch(source: Source, request: Request) -> Report:
    folder = is_folder(source.path)
    if folder and not wants_one_file(request):
        from fpconv.jobs.folder.cast import cast_folder

        return cast_folder(source, request)
    if request.resume or request.scheduler:
        source.warnings.append("--resume and --scheduler work on folders, so they did nothing here")
    raw_allowed = source.options.source_format is not None
    kind = "safetensors" if folder else detect(source.path, raw_allowed=raw_allowed)
    destination, container = file_destination(request, source, kind)
    if not request.dry_run:
        _check_destination(destination, request.force)
    if container != "onnx":
        return _cast_tensors(source, request, destination, container, kind)
    if kind != "onnx":
        raise UsageError(
            f"{destination}: weights alone make no ONNX model; write .safetensors, .pt or .npz"
        )
    assert destination, "standard output is raw"
    return _cast_onnx(source, request, destination)


def _check_destination(destination: Path | None, force: bool) -> None:
    if destination:
        check_vacant(destination, force)
    elif sys.stdout.isatty():
        raise UsageError("raw output is not for a terminal; pipe it, or name a file with -o")


def _cast_tensors(
    source: Source, request: Request, destination: Path | None, container: str, kind: str
) -> Report:
    options = request.options
    model = open_model(source.path, replace(source.options, flat=not kind == container == "torch"))
    if kind == "onnx":
        model.notices.append("only the weights are written, without the model's graph")
    if model.folder:
        files = model.folder.files
        model.notices += left_out_warnings(
            files.left_out | dict.fromkeys(files.onnx, "they are graphs")
        )
        model.notices += left_out_warnings(dict.fromkeys(files.copied, "the output is one file"))
        model = model.merged()
    planned = PlannedCast(model, options, container, {})
    tally = Tally(request.progress, planned.bytes_read(0) * (2 if options.keep_on else 1))
    if options.keep_on:
        planned = planned.held_back([planned.run(0, None, tally)])

    def cast_to(path: Path | None) -> Report:
        report = planned.report(source.label, [planned.run(0, path, tally)])
        report.enforce(options.fail_on)
        return report

    if request.dry_run:
        return cast_to(None)
    if destination is None:
        with _then_to_stdout() as path:
            return replace(cast_to(path), output=STREAM)
    check_space(destination, planned.writers[0].size)
    with staged(destination) as path:
        report = cast_to(path)
        publish({path: destination}, request.force)
    return replace(report, output=str(destination))


@contextmanager
def _then_to_stdout() -> Iterator[Path]:
    """Nothing reaches the next program unless all of it is good."""
    with tempfile.TemporaryDirectory(prefix="fpconv-") as folder:
        with writing(Path(folder).parent):
            yield Path(folder, "stdout")
        with Path(folder, "stdout").open("rb") as ready:
            shutil.copyfileobj(ready, sys.stdout.buffer, 1 << 20)
        sys.stdout.buffer.flush()


def _cast_onnx(source: Source, request: Request, destination: Path) -> Report:
    if source.options.source_format or source.options.key is not None:
        raise UsageError(
            f"{source.label}: --from and --key are not for ONNX models; leave them out"
        )

    def cast_to(path: Path | None) -> Report:
        report = cast_graph(source.path, path, request)
        report.enforce(request.options.fail_on)
        return report

    if request.dry_run:
        return cast_to(None)
    with staged(destination) as path:
        report = cast_to(path)
        # The model goes last, so that it never stands without its data.
        written = sorted(path.parent.glob(f"{glob.escape(path.name)}*"), reverse=True)
        publish({file: destination.with_name(file.name) for file in written}, request.force)
    return replace(report, output=str(destination))
