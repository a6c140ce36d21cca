"""The verifier on its own, for `fpconv check`."""

from dataclasses import replace
from pathlib import Path

from fpconv.core.errors import InputError, needs_extra, some_of
from fpconv.core.formats import Format
from fpconv.onnx.summary import GraphReport
from fpconv.options import Options

with needs_extra("onnx", "checking an ONNX model"):
    from onnx import TensorProto

    from fpconv.containers.onnx_model import FORMATS, Skeleton, read_skeleton
    from fpconv.graph.flatten import flatten
    from fpconv.graph.store import WeightStore
    from fpconv.graph.types import infer_types
    from fpconv.inference.onnxruntime.evaluator import OnnxRuntime
    from fpconv.inference.onnxruntime.samples import describe_inputs
    from fpconv.onnx.engine import Engine, open_runtime
    from fpconv.onnx.own_engine import OwnEngine


def check_onnx(source: Path, other: Path | Format, options: Options) -> GraphReport:
    """Verify the conversion to a format, or compare with another saved model. Writes nothing.

    Raises InputError if a model is damaged, or if the two have other inputs or outputs.
    """
    skeleton = read_skeleton(source)
    with open_runtime(skeleton, options) as runtime:
        if isinstance(other, Path):
            return _compare(skeleton, read_skeleton(other), options, runtime)
        engine = OwnEngine(skeleton, replace(options, to=other), runtime)
        engine.convert()
    engine.count_weights()
    return engine.graph


def _compare(
    source: Skeleton, other: Skeleton, options: Options, runtime: OnnxRuntime | None
) -> GraphReport:
    if differing := sorted(_public_names(source) ^ _public_names(other)):
        raise InputError(
            f"{other.label}: only one of it and {source.label} has {some_of(differing)}; "
            "compare models with the same inputs and outputs"
        )
    typed = infer_types(flatten(other.model, other.label).model, other.label)
    narrow = (TensorProto.BFLOAT16, TensorProto.FLOAT16)
    element = next(filter(typed.has, narrow), TensorProto.FLOAT)
    engine = Engine(source, replace(options, to=FORMATS[element]), runtime)
    failure = engine.compare(WeightStore(other, options), typed)
    graph = engine.graph
    graph.file, graph.engine = other.label, None
    if failure and element != TensorProto.BFLOAT16:  # for which a CPU has few kernels
        graph.unverified = f"onnxruntime cannot run it ({failure})"
    return graph


def _public_names(skeleton: Skeleton) -> set[str]:
    inputs = (f"the input {i.name}" for i in describe_inputs(skeleton.model) if not i.has_default)
    return {*inputs, *(f"the output {label.name}" for label in skeleton.model.graph.output)}
