"""Converting an ONNX model, from a file or from memory."""

from pathlib import Path

from fpconv.core.errors import UsageError, needs_extra
from fpconv.onnx.summary import GraphCast
from fpconv.options import Options

with needs_extra("onnx", "converting an ONNX model"):
    from onnx import ModelProto

    from fpconv.containers.onnx_model import Skeleton, read_skeleton, skeleton_of
    from fpconv.graph.store import (
        PROTOBUF_LIMIT,
        DataFile,
        WeightStore,
        load_weights,
        size_in_one_file,
        write_one_file,
    )
    from fpconv.onnx.engine import Engine, open_runtime
    from fpconv.onnx.own_engine import OwnEngine
    from fpconv.onnx.peer_engine import PeerEngine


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
    engine, model, store = _convert(skeleton, options, output and output.parent, prefix)
    if engine.find_failures():
        return engine.summarize(0)
    engine.store.start_output(options.html is not None, options.progress)
    size = size_in_one_file(model, store)
    if skeleton.data_files or size > PROTOBUF_LIMIT:
        data, path = DataFile(store), Path(f"{output or source}.data")
        wire = data.refer_to_data(model, path.name).SerializeToString()
        size = len(wire) + data.size
        if output:
            output.write_bytes(wire)
            data.write(path)
    elif output:
        write_one_file(model, store, output, size)
    return engine.summarize(size)


def convert_model(
    model: ModelProto | Path, options: Options
) -> tuple[ModelProto | None, GraphCast]:
    """Convert a model into memory. There is no result if a verdict fails."""
    if not isinstance(model, ModelProto | Path):
        raise UsageError(f"cannot cast a {type(model).__name__}; pass an onnx.ModelProto or a path")
    skeleton = read_skeleton(model) if isinstance(model, Path) else skeleton_of(model, "the model")
    engine, result, store = _convert(skeleton, options)
    if engine.find_failures():
        return None, engine.summarize(0)
    return load_weights(result, store), engine.summarize(size_in_one_file(result, store))


def _convert(
    source: Skeleton, options: Options, scratch: Path | None = None, prefix: str = ""
) -> tuple[Engine, ModelProto, WeightStore]:
    kind = OwnEngine if options.engine == "fpconv" else PeerEngine
    with open_runtime(source, options, scratch) as runtime:
        engine = kind(source, options, runtime, prefix)
        return engine, *engine.convert()
