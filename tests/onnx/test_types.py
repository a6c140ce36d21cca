"""Types follow from the schemas, and casts stand only on the borders."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.graphs import (
    F16,
    F32,
    all_nodes,
    converted,
    kept,
    narrow_ops,
    normal,
    parsed,
    perceptron,
    refusal,
    types,
    weight,
)

X = {"x": normal(4)}


def casts(model):
    return [node for node in all_nodes(model) if node.op_type == "Cast"]


def test_a_plain_model_gets_one_cast_at_each_end():
    source = perceptron()
    result, report = converted(source, {"x": normal(3, 32)})
    assert [node.op_type for node in result.graph.node] == [
        "Cast",
        "MatMul",
        "Add",
        "Relu",
        "MatMul",
        "Cast",
    ]
    assert np.array_equal(weight(result, "w1"), weight(source, "w1").astype(np.float16))
    graph = report.graphs[0]
    assert (graph.nodes, graph.nodes_converted, graph.casts_added) == (4, 4, 2)
    assert graph.weights == graph.weights_converted == 2 * 32 * 32 + 32


@pytest.mark.parametrize("readers", ["y = Relu(c)", "a = Relu(c) b = Neg(c) y = Add(a, b)"])
@pytest.mark.parametrize("source_type", ["float", "double", "uint8", "float16"])
def test_an_existing_cast_to_float(source_type, readers):
    model = parsed(f"g ({source_type}[4] x) => (float[4] y) {{ c = Cast<to=1>(x) {readers} }}")
    model = onnx.shape_inference.infer_shapes(model)
    feed = {"x": np.arange(1, 5).astype("float32" if source_type == "float" else source_type)}
    result, _ = converted(model, feed)
    assert narrow_ops(result)["Relu"] == 1
    assert len(casts(result)) == (1 if source_type == "float16" else 2)


def test_a_cast_read_in_both_precisions_is_made_in_both():
    model = parsed(
        """g (double[4] x) => (float[4] y, float[4] z) {
            c = Cast<to=1>(x)  y = Relu(c)  [exact] z = Neg(c) }"""
    )
    feed = {"x": np.array([1.0001, 2, 3, 4])}
    result, _ = converted(model, feed, keep="exact")
    assert [node.input[0] for node in casts(result)].count("x") == 2
    assert np.array_equal(oracles.run_truly(result, feed)[1], -feed["x"].astype(np.float32))


def test_stale_labels_in_the_source_are_put_right():
    model = parsed(
        "g (float[4] x) => (float[4] y) { a = Relu(x) b = Neg(a) [k] c = Abs(b) y = Exp(c) }"
    )
    for name, stale in [("a", TensorProto.DOUBLE), ("c", F16), ("gone", F32)]:
        model.graph.value_info.append(helper.make_tensor_value_info(name, stale, [4]))
    result, _ = converted(model, keep="k")
    assert {v.name: v.type.tensor_type.elem_type for v in result.graph.value_info} == {
        "a": F16,
        "c": F32,
    }


@pytest.mark.parametrize(
    "maker",
    [
        "c = Constant<value_float=1.5>()",
        "c = Constant<value_floats=[1.0, 2.0, 3.0, 4.0]>()",
        "s = Shape(x) c = ConstantOfShape(s)",
        "s = Shape(x) c = ConstantOfShape<value=float[1]{0.5}>(s)",
        "k = Constant<value_int=2>() c = CastLike(k, x)",
    ],
)
def test_constants_in_each_form(maker):
    result, _ = converted(parsed(f"g (float[4] x) => (float[4] y) {{ {maker} y = Add(x, c) }}"), X)
    assert narrow_ops(result)["Add"] == 1
    assert len(casts(result)) == 2 + ("CastLike" in maker)


@pytest.mark.parametrize(
    "maker",
    [
        "RandomNormal<shape=[3,3], seed=1.0>()",
        "RandomUniform<shape=[3,3], dtype=1, seed=1.0>()",
        "RandomNormalLike<seed=1.0>(r)",
        "RandomUniformLike<dtype=1, seed=1.0>(r)",
        "EyeLike(r)",
        "EyeLike<dtype=1>(r)",
    ],
)
def test_generators_keep_the_type_that_they_state(maker):
    model = parsed(
        f"g (float[3,3] x) => (float[3,3] y) {{ r = Relu(x) c = {maker} y = Add(r, c) }}"
    )
    result, _ = converted(model, {"x": normal(3, 3)})
    assert types(result)["c"] == F32
    assert narrow_ops(result)["Add"] == 1


def test_layer_normalization_keeps_its_statistics_in_float32():
    model = parsed(
        """g (float[2,8] x) => (float[2,8] y, float[2,1] mean, float[2,1] z) {
            y, mean, inverse = LayerNormalization<epsilon=1e-12>(x, gain)  z = Neg(inverse) }""",
        gain=normal(8),
    )
    result, _ = converted(model, {"x": normal(2, 8)})
    assert narrow_ops(result)["LayerNormalization"] == 1
    assert types(result)["inverse"] == F32


@pytest.mark.parametrize("opset", [18, onnx.defs.onnx_opset_version()])
def test_the_schema_at_the_models_opset_decides(opset):
    narrow = opset >= 28
    model = parsed("g (float[4] x) => (float[4] y) { [celu] y = Celu(x) }", opset=opset)
    result, report = cast_model(model, "fp16", verify=False)
    assert narrow_ops(result)["Celu"] == narrow
    assert kept(report) == ({} if narrow else {"celu": f"no float16 at opset {opset}"})


def test_an_unknown_operator_stays_float32_with_its_weights():
    model = parsed(
        """g (float[4,8] x) => (float[4,8] y) {
            a = Relu(x)  [odd] b = acme.Odd(a, table)  c = Add(b, bias)  y = Tanh(c) }""",
        imports=', "acme" : 1',
        table=normal(32, 32),
        bias=normal(8),
    )
    result, report = cast_model(model, "fp16", verify=False)
    onnx.checker.check_model(result, full_check=True)
    odd = next(node for node in result.graph.node if node.name == "odd")
    assert [types(result)[name] for name in odd.input] == [F32, F32]
    assert kept(report) == {"odd": "unknown operator"}
    assert "cannot load the source" in str(refusal(model))
    _, report = cast_model(model, "fp16", weights_only=True)
    assert report.graphs[0].nodes_converted == 0


def test_onnxruntimes_operators_follow_its_schemas():
    model = parsed(
        """g (float[4] x) => (float[4] y) {
            a = com.microsoft.Gelu(x)  b = Relu(a)  c = Neg(b)  y = com.microsoft.Gelu(c) }""",
        imports=', "com.microsoft" : 1',
    )
    result, report = cast_model(model, "fp16")
    assert (report.graphs[0].nodes_converted, report.graphs[0].verified) == (4, True)
    assert oracles.true_error(model, result, X) < 0.01


def test_no_hop_between_float32_nodes():
    model = parsed(
        """g (float[2,2] x) => (float[2,2] y, float[2,2] z) {
            [k1] a = Exp(x)  [k2] b = Log(a)  t = Transpose(b)  [k3] y = Neg(t)  z = Relu(b) }"""
    )
    feed = {"x": normal(2, 2)}
    result, _ = converted(model, feed, keep="k?")
    assert np.array_equal(oracles.run_truly(result, feed)[0], oracles.run(model, feed, False)[0])
    assert narrow_ops(result) == {"Relu": 1}


@pytest.mark.parametrize("convert_io", [False, True])
def test_outputs_that_are_used_inside_or_are_inputs(convert_io):
    model = parsed(
        """g (float[4] x) => (float[4] x, float[4] a, float[4] b, float[4] same, float[4] w) {
            a = Relu(x)  b = Add(a, w)  same = Cast<to=1>(a) }""",
        w=[0.5, 1, 2, 3],
    )
    result, _ = converted(model, X, convert_io=convert_io)
    assert [v.name for v in result.graph.output] == ["x", "a", "b", "same", "w"]
    public = {v.type.tensor_type.elem_type for v in (*result.graph.input, *result.graph.output)}
    assert public == {F16 if convert_io else F32}
    assert len(casts(result)) == (0 if convert_io else 4)


def test_float64_and_integer_paths_are_left_alone():
    model = parsed(
        """g (float[4] x, double[4] d, int64[4] i) => (float[4] y, double[4] e, int64[4] j) {
            y = Relu(x)  e = Mul(d, third)  j = Add(i, i) }""",
        third=np.array([1 / 3]),
    )
    feed = X | {"d": np.arange(4.0), "i": np.arange(4) + 2**40}
    result, report = converted(model, feed)
    assert narrow_ops(result) == {"Relu": 1}
    assert weight(result, "third") == 1 / 3
    assert report.tensors[0].kept == "float64 is left as it is"


def test_an_already_mixed_model_loses_its_inner_casts():
    model = parsed(
        """g (float[4] x) => (float[4] y) {
            a = Relu(x)  h = Cast<to=10>(a)  n = Neg(h)  w = Cast<to=1>(n)  y = Exp(w) }"""
    )
    result, _ = converted(model, X)
    assert [node.op_type for node in result.graph.node] == ["Cast", "Relu", "Neg", "Exp", "Cast"]


def test_a_second_conversion_respects_what_the_first_kept_by_request():
    first, _ = cast_model(perceptron(), "fp16", keep="second")
    second, report = cast_model(first, "fp16")
    assert second == first
    assert "nothing was converted" in report.warnings[0]


def test_unsorted_nodes_and_clashing_node_names():
    model = parsed("g (float[4] x) => (float[4] y) { [n] y = Neg(a)  [n] a = Relu(x) }")
    result, _ = converted(model)
    assert np.allclose(oracles.run(result, X)[0], -np.maximum(X["x"], 0), atol=1e-3)


def with_default(ir_version=8):
    text = "g (float[2,64] x, float[64,64] w, float gain) => (float[2,64] y) { m = MatMul(x, w) "
    text += "a = Add(m, b) y = Mul(a, gain) }"
    return parsed(text, 8, ir_version, w=normal(64, 64), gain=2, b=normal(64))


@pytest.mark.parametrize("ir_version", [3, 8])
def test_an_old_exporters_initializers_are_weights_though_they_are_inputs(ir_version):
    model = with_default(ir_version)
    model.graph.input.append(helper.make_tensor_value_info("b", F32, [64]))
    result, report = cast_model(model, "fp16")
    onnx.checker.check_model(result, full_check=True)
    assert result.ByteSize() < 0.52 * model.ByteSize() and len(casts(result)) == 2
    assert [v.name for v in result.graph.input] == ["x", "w", "gain", "b"]
    assert ("also inputs" in "".join(report.warnings)) == (ir_version > 3)
    feed = {"x": normal(2, 64)}
    assert oracles.relative_error(oracles.run(result, feed)[0], oracles.run(model, feed)[0]) < 0.002


def test_the_twin_rounds_a_weight_that_is_also_an_input():
    feed = {"x": normal(2, 64)}
    result, report = cast_model(with_default(), "fp16", inputs=feed)
    wanted = oracles.true_error(with_default(), result, feed)
    assert report.graphs[0].errors["y"] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({}, (F16, F32)),
        ({"keep": "w"}, (F32, F32)),
        ({"inputs": {"x": normal(2, 64), "w": normal(64, 64)}}, (F32, F32)),
        ({"inputs": {"x": normal(2, 64), "w": normal(64, 64)}, "convert_io": True}, (F16, F16)),
    ],
)
def test_a_setting_or_a_default_that_is_fed_keeps_its_type(options, stored):
    result, report = cast_model(with_default(), "fp16", **options)
    onnx.checker.check_model(result, full_check=True)
    assert (types(result)["w"], types(result)["gain"]) == stored
    assert report.graphs[0].verified
