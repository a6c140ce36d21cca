"""Casting one ONNX file, alone or as part of a folder."""

from pathlib import Path

from fpconv.containers.base import ReadOptions
from fpconv.errors import needs_extra
from fpconv.jobs.request import Request
from fpconv.pipeline.report import Report
from fpconv.pipeline.run import Runner


def cast_graph(source: Path, output: Path | None, request: Request) -> Report:
    with needs_extra("onnx", f"{source}: an ONNX model"):
        from fpconv.onnx.files import cast_onnx_file

    options = request.options
    report = cast_onnx_file(source, output, options, request.onnx, request.progress)
    if options.profile:
        from fpconv.jobs.stats.survey import survey

        runner = Runner(options.backend, options.threads, profile=True)
        report.exponents = survey(
            source, ReadOptions(), [options.target], (), runner, None
        ).exponents
    return report
