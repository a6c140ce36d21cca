"""Small models for tests, and the properties that every conversion must have."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from fpconv import GateError
from fpconv.onnx import cast_model
from tests.onnx import oracles

F16, F32, BF16 = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.BFLOAT16


def parsed(text, opset=18, ir_version=9, imports="", **weights):
    """A model from ONNX's text form, with the keywords as initializers."""
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}{imports}]>'
    model = parser.parse_model(f"{header}\n{text}")
    for name, values in weights.items():
        values = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def perceptron(width=32, **settings):
    return parsed(
        f"""g (float[N,{width}] x) => (float[N,{width}] y) {{
            [first] h = MatMul(x, w1)
            [bias] b = Add(h, b1)
            [relu] r = Relu(b)
            [second] y = MatMul(r, w2)
        }}""",
        w1=normal(width, width, seed=1, scale=0.2),
        b1=normal(width, seed=2),
        w2=normal(width, width, seed=3, scale=0.2),
        **settings,
    )


def all_nodes(model):
    return [node for graph in oracles.graphs(model.graph) for node in graph.node]


def types(model):
    return oracles.element_types(oracles.typed(model))


def narrow_ops(model):
    return Counter(node.op_type for node in oracles.narrow_nodes(model))


def kept(report):
    return {node.name: node.why for node in report.graphs[0].kept}


def weight(model, name):
    return next(numpy_helper.to_array(t) for t in model.graph.initializer if t.name == name)


def refusal(model, to="fp16", **options):
    """Return the error of a cast that must fail its gate."""
    with pytest.raises(GateError) as caught:
        cast_model(model, to, **options)
    return caught.value


def assert_casts_are_tidy(model):
    """One per value and type, none that does nothing, and none between floats after a cast."""
    model = oracles.typed(model)
    element = oracles.element_types(model)
    casts = [node for node in all_nodes(model) if node.op_type == "Cast"]
    made = {node.output[0] for node in casts}
    floats = (F16, F32, BF16)
    borders = [
        (node.input[0], element[node.output[0]])
        for node in casts
        if element.get(node.input[0]) in floats and element[node.output[0]] in floats
    ]
    assert len(borders) == len(set(borders))
    assert not [name for name, to in borders if element[name] == to or name in made]


def converted(model, feed=None, to="fp16", error=0.01, **options):
    """Convert by the static rules unless told otherwise, and check what must always hold."""
    before = model.SerializeToString()
    options = {"verify": False} | options
    result, report = cast_model(model, to, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    if to != "bf16":
        oracles.session(result)
    if not options.get("convert_io"):
        assert result.graph.input == model.graph.input
        assert result.graph.output == model.graph.output
    if result != model:
        assert_casts_are_tidy(result)
    if feed is not None:
        assert oracles.true_error(model, result, feed) <= error
    again = {key: value for key, value in options.items() if key not in ("inputs", "rescale")} | {
        "verify": False
    }
    assert cast_model(result, to, **again)[0] == result
    return result, report


def softmax_layer():
    w = np.random.default_rng(0).standard_normal((16, 16)).astype("f4")
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 16]) for n in "xy")
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], "product"),
        helper.make_node("Softmax", ["h"], ["y"], "softmax"),
    ]
    body = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(w, "w")])
    return helper.make_model(body, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
