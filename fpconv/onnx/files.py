"""Converting an ONNX model, from a file or from memory."""

from pathlib import Path
from time import perf_counter

from fpconv.casting.report import Report
from fpconv.core.errors import UsageError, needs_extra
from fpconv.options import Options, Progress

with needs_extra("onnx", "converting an ONNX model"):
    from onnx import ModelProto

    from fpconv.containers.onnx_model import Skeleton, read_skeleton, skeleton_of
    from fpconv.onnx.own_engine import OwnEngine
    from fpconv.onnx.peer_engine import PeerEngine
    from fpconv.onnx.result import GraphCast, Result
    from fpconv.onnx.writer import (
        PROTOBUF_LIMIT,
        DataFile,
        in_memory,
        size_in_one_file,
        write_one_file,
    )


def convert_file(
    source: Path, output: Path | None, options: Options, prefix: str = ""
) -> GraphCast:
    """Convert a saved model, and write it to `output` unless that is None or a verdict fails.

    The weights go to `output.name + ".data"` if the source's were external, or if they must.
    `prefix` goes before the names of tensors, in the report and optionally in patterns.
    """
    skeleton = read_skeleton(source)
    if options.progress:  # verifying comes first, and may take a while
        options.progress(0, skeleton.size)
    result = convert(skeleton, options, output and output.parent, prefix)
    if result.failures():
        return result.summarize(skeleton.size, 0, prefix)
    result.source.start_output(options.html is not None, options.progress)
    return result.summarize(skeleton.size, _write(result, skeleton, source, output), prefix)


def convert_model(
    model: ModelProto | Path, options: Options
) -> tuple[ModelProto | None, GraphCast]:
    """Convert a model into memory. There is no result if a verdict fails."""
    if not isinstance(model, ModelProto | Path):
        raise UsageError(f"cannot cast a {type(model).__name__}; pass an onnx.ModelProto or a path")
    skeleton = read_skeleton(model) if isinstance(model, Path) else skeleton_of(model, "the model")
    result = convert(skeleton, options)
    if result.failures():
        return None, result.summarize(skeleton.size, 0)
    converted = in_memory(result.model, result.store)
    return converted, result.summarize(skeleton.size, size_in_one_file(result.model, result.store))


def cast_onnx_file(
    source: Path,
    output: Path | None,
    options: Options,
    progress: Progress | None = None,
    prefix: str = "",
) -> Report:
    """Write `output`, or nothing if it is None. The caller stages and publishes it.

    The weights go to `output.name + ".data"` if the source's were external, or if they must.
    `prefix` goes before the names of tensors, in the report and optionally in patterns.
    """
    skeleton = read_skeleton(source)
    if progress:  # verifying comes first, and may take a while
        progress(0, skeleton.size)
    result = convert(skeleton, options, output and output.parent, prefix)
    result.enforce_tolerance(skeleton.size, prefix)
    result.source.start_output(options.html is not None, progress)
    return result.report(skeleton.size, _write(result, skeleton, source, output), prefix)


def _write(result: Result, skeleton: Skeleton, source: Path, output: Path | None) -> int:
    model, store = result.model, result.store
    size = size_in_one_file(model, store)
    if skeleton.data_files or size > PROTOBUF_LIMIT:
        data, path = DataFile(store), Path(f"{output or source}.data")
        wire = data.referring(model, path.name).SerializeToString()
        size = len(wire) + data.size
        if output:
            output.write_bytes(wire)
            data.write(path)
    elif output:
        write_one_file(model, store, output, size)
    return size


def cast_in_memory(
    model: ModelProto | Path,
    options: Options,
) -> tuple[ModelProto, Report]:
    if not isinstance(model, ModelProto | Path):
        raise UsageError(f"cannot cast a {type(model).__name__}; pass an onnx.ModelProto or a path")
    start = perf_counter()
    skeleton = read_skeleton(model) if isinstance(model, Path) else skeleton_of(model, "the model")
    result = convert(skeleton, options)
    result.enforce_tolerance(skeleton.size)
    converted = in_memory(result.model, result.store)
    report = result.report(skeleton.size, size_in_one_file(result.model, result.store))
    report.seconds = perf_counter() - start
    report.enforce(options.fail_on)
    return converted, report


def convert(
    skeleton: Skeleton,
    options: Options,
    scratch: Path | None = None,
    prefix: str = "",
) -> Result:
    engine = OwnEngine if options.engine == "fpconv" else PeerEngine
    return engine(skeleton, options, scratch, prefix).run()
