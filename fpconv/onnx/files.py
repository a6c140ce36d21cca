"""The jobs on an ONNX model: converting it, from a file or from memory, and only checking it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from fpconv.core.errors import InputError, UsageError, needs_extra, some_of
from fpconv.core.formats import Format
from fpconv.onnx.summary import GraphCast, GraphReport
from fpconv.options import Options

with needs_extra("onnx", "an ONNX model"):
    from onnx import ModelProto, TensorProto

    from fpconv.containers.onnx_model import FORMATS, Skeleton, read_skeleton, skeleton_of
    from fpconv.graph.flatten import flatten
    from fpconv.graph.store import (
        PROTOBUF_LIMIT,
        DataFile,
        WeightStore,
        load_weights,
        size_in_one_file,
        write_one_file,
    )
    from fpconv.graph.types import infer_types
    from fpconv.inference.onnxruntime.evaluator import OnnxRuntime
    from fpconv.inference.onnxruntime.samples import describe_inputs
    from fpconv.onnx.engine import Engine
    from fpconv.onnx.own_engine import OwnEngine
    from fpconv.onnx.peer_engine import PeerEngine


def convert_file(
    source: Path, output: Path | None, options: Options, prefix: str = "", *, piped: bool = False
) -> GraphCast:
    """Convert a saved model, and write it to `output` unless that is None or a verdict fails.

    The weights go to `output.name + ".data"` if the source's were external, or if they must.
    A `piped` output has no place for such a file, and so holds them itself.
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
    if piped and size > PROTOBUF_LIMIT:
        raise UsageError(f"{source}: a model over 2 GB is two files, so name its output with -o")
    if (skeleton.data_files and not piped) or size > PROTOBUF_LIMIT:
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


def _open_runtime(
    source: Skeleton, options: Options, scratch: Path | None = None
) -> AbstractContextManager[OnnxRuntime | None]:
    return OnnxRuntime(source.size, scratch, options.threads) if options.verify else nullcontext()


def _convert(
    source: Skeleton, options: Options, scratch: Path | None = None, prefix: str = ""
) -> tuple[Engine, ModelProto, WeightStore]:
    with _open_runtime(source, options, scratch) as runtime:
        kind = OwnEngine if options.engine == "fpconv" else PeerEngine
        engine = kind(source, options, runtime, prefix)
        return engine, *engine.convert()


def check_onnx(source: Path, other: Path | Format, options: Options) -> GraphReport:
    """Verify the conversion to a format, or compare with another saved model. Writes nothing.

    Raises InputError if a model is damaged, or if the two have other inputs or outputs.
    """
    skeleton = read_skeleton(source)
    if isinstance(other, Path):
        return _compare(skeleton, read_skeleton(other), options)
    engine, _, _ = _convert(skeleton, replace(options, to=other))
    engine.count_weights()
    return engine.graph


def _compare(source: Skeleton, other: Skeleton, options: Options) -> GraphReport:
    if differing := sorted(_public_names(source) ^ _public_names(other)):
        raise InputError(
            f"{other.label}: only one of it and {source.label} has {some_of(differing)}; "
            "compare models with the same inputs and outputs"
        )
    typed = infer_types(flatten(other.model, other.label).model, other.label)
    narrow = (TensorProto.BFLOAT16, TensorProto.FLOAT16)
    element = next(filter(typed.has, narrow), TensorProto.FLOAT)
    with _open_runtime(source, options) as runtime:
        engine = Engine(source, replace(options, to=FORMATS[element]), runtime)
        engine.graph.engine = None
        failure = engine.compare(WeightStore(other, options), typed)
    graph = engine.graph
    graph.file = other.label
    if failure and element != TensorProto.BFLOAT16:  # for which a CPU has few kernels
        graph.unverified = f"onnxruntime cannot run it ({failure})"
    return graph


def _public_names(skeleton: Skeleton) -> set[str]:
    inputs = (f"the input {i.name}" for i in describe_inputs(skeleton.model) if not i.has_default)
    return {*inputs, *(f"the output {label.name}" for label in skeleton.model.graph.output)}
