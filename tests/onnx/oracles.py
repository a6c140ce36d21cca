"""Ways to run a 16-bit model truly, which share no code with fpconv."""

import copy
import itertools

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def session(model, optimise=True):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = 1
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])


def run(model, feed, optimise=True):
    return session(model, optimise).run(None, copy.deepcopy(feed))  # kernels may write to it


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def typed(model):
    """The model with its functions spelled out and each value labelled."""
    return onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model))


def tensor_type(type_):
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return tensor_type(getattr(type_, kind).elem_type)
    return type_.tensor_type if kind == "tensor_type" else onnx.TypeProto.Tensor()


def element_types(model):
    types = {}
    for graph in graphs(model.graph):
        labels = [*graph.input, *graph.output, *graph.value_info]
        types |= {label.name: tensor_type(label.type).elem_type for label in labels}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return types


def narrow_nodes(model):
    """The nodes that do work on or to 16-bit values."""
    model = typed(model)
    types = element_types(model)
    return [
        node
        for graph in graphs(model.graph)
        for node in graph.node
        if node.op_type not in ("Cast", "CastLike", "Constant", "Identity", "Shape", "Size")
        and any(types.get(name) in NARROW for name in (*node.input, *node.output))
    ]


def rounding_twin(model):
    """All in float32, with each tensor that was 16-bit cast down and up again."""
    model = typed(model)
    element, counter = element_types(model), itertools.count()

    def widen(tensor):
        if tensor.data_type in NARROW:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    for graph in reversed(list(graphs(model.graph))):
        labels = [*graph.input, *graph.output, *graph.value_info]
        narrow = {v.name: t for v in labels if (t := v.type.tensor_type.elem_type) in NARROW}
        for label in labels:
            if tensor_type(label.type).elem_type in NARROW:
                tensor_type(label.type).elem_type = TensorProto.FLOAT
        for tensor in [*graph.initializer, *(s.values for s in graph.sparse_initializer)]:
            widen(tensor)
        nodes = []
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype") and attribute.i in NARROW:
                    attribute.i = TensorProto.FLOAT
                elif attribute.HasField("t"):
                    widen(attribute.t)
            # onnxruntime drops a cast that does nothing, even if a subgraph reads it.
            if node.op_type in ("Cast", "CastLike") and all(
                element.get(name) in (*NARROW, TensorProto.FLOAT)
                for name in (node.input[0], node.output[0])
            ):
                node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
            nodes.append(node)
            for index, name in enumerate(node.output):
                if name in narrow:
                    exact, rounded = (f"twin{next(counter)}" for _ in range(2))
                    node.output[index] = exact
                    nodes.append(helper.make_node("Cast", [exact], [rounded], to=narrow[name]))
                    nodes.append(helper.make_node("Cast", [rounded], [name], to=TensorProto.FLOAT))
        del graph.node[:]
        graph.node.extend(nodes)
    return model


def run_truly(model, feed):
    wide = {
        k: v.astype(np.float32) if getattr(v, "dtype", 0) == np.float16 else v
        for k, v in feed.items()
    }
    return run(rounding_twin(model), wide, optimise=False)


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))


def true_error(source, result, feed):
    """The worst output's relative L2 error. NaN counts as infinite."""
    pairs = zip(run_truly(result, feed), run(source, feed), strict=True)
    return max(np.nan_to_num(relative_error(got, want), nan=np.inf) for got, want in pairs)
