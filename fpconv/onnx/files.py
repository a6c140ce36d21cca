"""Converting an ONNX model, from a file or from memory."""

from pathlib import Path
from time import perf_counter

from fpconv.errors import UsageError, needs_extra
from fpconv.onnx.options import OnnxOptions
from fpconv.pipeline.options import CastOptions, Progress
from fpconv.pipeline.report import Report

with needs_extra("onnx", "converting an ONNX model"):
    from onnx import ModelProto

    from fpconv.containers.onnx_model import Skeleton, adopt_model, open_model
    from fpconv.onnx.outcome import Outcome
    from fpconv.onnx.own_engine import OwnEngine
    from fpconv.onnx.peer_engine import PeerEngine
    from fpconv.onnx.writer import (
        PROTOBUF_LIMIT,
        DataFile,
        in_memory,
        size_in_one_file,
        write_one_file,
    )


def cast_onnx_file(
    source: Path,
    output: Path | None,
    options: CastOptions,
    onnx_options: OnnxOptions,
    progress: Progress | None = None,
) -> Report:
    """Write `output`, or nothing if it is None. The caller stages and publishes it.

    The weights go to `output.name + ".data"` if the source's were external, or if they must.
    """
    skeleton = open_model(source)
    if progress:  # verifying comes first, and may take a while
        progress(0, skeleton.size)
    outcome = _converted(skeleton, options, onnx_options, output and output.parent)
    model, store = outcome.model, outcome.store
    size = size_in_one_file(model, store)
    if skeleton.data_files or size > PROTOBUF_LIMIT:
        data = DataFile(Path(f"{output or source}.data"), store)
        wire = data.referring(model).SerializeToString()
        size = len(wire) + data.size
        if output:
            output.write_bytes(wire)
            data.flush(progress)
    elif output:
        write_one_file(model, store, output, progress)
    return outcome.report(skeleton.size, size, None if output else progress)


def cast_in_memory(
    model: ModelProto | Path, options: CastOptions, onnx_options: OnnxOptions
) -> tuple[ModelProto, Report]:
    if not isinstance(model, ModelProto | Path):
        raise UsageError(f"cannot cast a {type(model).__name__}; pass an onnx.ModelProto or a path")
    start = perf_counter()
    skeleton = open_model(model) if isinstance(model, Path) else adopt_model(model, "the model")
    outcome = _converted(skeleton, options, onnx_options, scratch=None)
    result = in_memory(outcome.model, outcome.store)
    report = outcome.report(skeleton.size, size_in_one_file(outcome.model, outcome.store))
    report.seconds = perf_counter() - start
    report.enforce(options.fail_on)
    return result, report


def external_files(source: Path) -> list[Path]:
    """The data files that a model refers to."""
    return list(dict.fromkeys(open_model(source).data_files.values()))


def _converted(
    skeleton: Skeleton, options: CastOptions, onnx_options: OnnxOptions, scratch: Path | None
) -> Outcome:
    engine = OwnEngine if onnx_options.engine == "fpconv" else PeerEngine
    outcome = engine(skeleton, options, onnx_options, scratch).run()
    outcome.enforce_tolerance(skeleton.size)
    return outcome
