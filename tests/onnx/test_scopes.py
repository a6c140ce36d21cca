"""Subgraphs, functions, sequences, sparse weights and metadata all survive."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.graphs import F16, F32, converted, kept, narrow_ops, normal, parsed, perceptron

X = {"x": normal(4)}
LOCAL = ', "local" : 1'
FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
both_ways = pytest.mark.parametrize("verify", [False, True])


@both_ways
@pytest.mark.parametrize("condition", [True, False])
def test_branches_that_capture_values_and_reuse_names(condition, verify):
    model = parsed(
        """g (float[4] x, bool c) => (float[4] y) {
            r = Relu(x)
            b = If(c) <
                then_branch = a () => (float[4] out) { t = Add(r, w)  out = Mul(t, x) },
                else_branch = b () => (float[4] out) <float[4] own = {1, 2, 3, 4}> {
                    t = Sub(r, own)  out = Mul(t, w) }>
            y = Neg(b) }""",
        w=normal(4, seed=1),
    )
    result, report = converted(model, X | {"c": np.array(condition)}, verify=verify)
    assert narrow_ops(result) == {"Relu": 1, "If": 1, "Add": 1, "Sub": 1, "Mul": 2, "Neg": 1}
    assert (report.graphs[0].casts_added, report.graphs[0].verified) == (2, verify)


LOOP = """g (float[4] x) => (float[4] y, float[N,4] all) {{
    y, all = Loop(count, , x) <body = b (int64 i, bool go, float[4] v) =>
        (bool again, float[4] next, float[4] each) {{
            again = Identity(go)  {body}  each = Tanh(next) }}> }}"""


@both_ways
def test_a_loop_with_a_captured_weight(verify):
    text = LOOP.format(body="p = Mul(v, w)  next = Add(p, x)")
    model = parsed(text, count=np.array(3), w=normal(4, seed=1))
    result, _ = converted(model, X, verify=verify)
    assert narrow_ops(result) == {"Loop": 1, "Mul": 1, "Add": 1, "Tanh": 1}


def test_a_kept_accumulator_is_carried_in_float32():
    model = parsed(LOOP.format(body="[sum] next = Add(v, one)"), count=np.array(3000), one=1)
    result, _ = converted(model, X, keep="sum")
    assert np.array_equal(oracles.run_truly(result, X)[0], oracles.run(model, X)[0])


def test_a_float_counter_does_not_stall_at_2048():
    text = LOOP.format(body="next = Add(v, one)").replace("(count, , x)", "(count, , start)")
    converted(parsed(text, count=np.array(3000), one=1, start=np.zeros(4, np.float32)), X)


@both_ways
def test_scan(verify):
    model = parsed(
        """g (float[4] x, float[5,4] rows) => (float[4] y, float[4,5] all) {
            y, all = Scan<num_scan_inputs=1, scan_output_axes=[1],
                body = b (float[4] state, float[4] row) => (float[4] next, float[4] each) {
                    next = Add(state, row)  each = Mul(next, x) }>(x, rows) }"""
    )
    result, _ = converted(model, X | {"rows": normal(5, 4)}, verify=verify)
    assert narrow_ops(result) == {"Scan": 1, "Add": 1, "Mul": 1}


SEQUENCES = """g (float[4] x) => (float[8] y) {
    e = SequenceEmpty()  r = Relu(x)  a = SequenceInsert(e, r)  [last] b = SequenceInsert(a, x)
    m = SequenceMap<body = f (float[4] v) => (float[4] u) { u = Mul(v, r) }>(b)
    y = ConcatFromSequence<axis=0>(m) }"""


@both_ways
def test_sequences(verify):
    result, report = converted(parsed(SEQUENCES), X, verify=verify)
    assert narrow_ops(result)["SequenceInsert"] == 2
    assert not kept(report)


def test_all_that_touch_a_sequence_stay_together():
    result, report = converted(parsed(SEQUENCES), X, keep="last")
    assert "SequenceInsert" not in narrow_ops(result)
    assert kept(report)["SequenceEmpty"] == "shares a sequence with a kept node"


@both_ways
def test_optionals(verify):
    model = parsed(
        """g (float[4] x, optional(float[4]) extra) => (float[4] y) {
            r = Relu(x)  o = Optional(r)  a = OptionalGetElement(o)
            b = OptionalGetElement(extra)  y = Add(a, b) }"""
    )
    result, _ = converted(model, X | {"extra": normal(4, seed=1)}, verify=verify)
    assert narrow_ops(result) == {"Relu": 1, "Optional": 1, "OptionalGetElement": 1, "Add": 1}


FUNCTIONS = f"""g (float[4] x) => (float[4] y) {{
    [one] a = local.Block<slope=0.5>(x, w)  [two] b = local.Block<slope=0.5>(a, w)
    [three] c = local.Block<slope=0.5>(b, w)  y = Neg(c) }}
{FUNCTION} Block <slope> (v, gain) => (out) {{
    p = Mul(v, gain)  out = local.Leak<alpha: float = @slope>(p) }}
{FUNCTION} Leak <alpha: float = 0.1> (v) => (out) {{ out = LeakyRelu<alpha: float = @alpha>(v) }}
{FUNCTION} Idle (v) => (out) {{ out = Abs(v) }}"""


@both_ways
def test_functions_are_converted_and_stay_functions(verify):
    model = parsed(FUNCTIONS, imports=LOCAL, w=normal(4, seed=1))
    result, _ = converted(model, X, verify=verify)
    assert sorted(f.name for f in result.functions) == ["Block", "Idle", "Leak"]
    assert [node.name for node in result.graph.node if node.domain] == ["one", "two", "three"]
    assert narrow_ops(result) == {"Mul": 3, "LeakyRelu": 3, "Neg": 1}


@pytest.mark.parametrize(("options", "narrow"), [({"keep": "two"}, 2), ({"keep_op": "Leak"}, 0)])
def test_a_call_can_be_kept(options, narrow):
    model = parsed(FUNCTIONS, imports=LOCAL, w=normal(4, seed=1))
    result, report = converted(model, X, **options)
    assert narrow_ops(result)["LeakyRelu"] == narrow
    assert not report.warnings


def test_a_norm_inside_a_function_inside_a_branch():
    model = parsed(
        f"""g (float[4] x, bool c) => (float[4] y) {{ y = local.Either(x, c) }}
        {FUNCTION} Either (v, c) => (out) {{
            r = Neg(v)
            out = If(c) <then_branch = a () => (float[4] t) {{ t = local.Norm(r) }},
                         else_branch = b () => (float[4] e) {{ e = Relu(r) }}> }}
        {FUNCTION} Norm (v) => (out) {{
            s = Mul(v, v)  m = ReduceMean(s)  r = Sqrt(m)  out = Div(v, r) }}""",
        imports=LOCAL,
    )
    result, _ = converted(model, {"x": normal(4, scale=2000), "c": np.array(True)})
    assert sorted(f.name for f in result.functions) == ["Either", "Norm"]
    assert narrow_ops(result) == {"Neg": 1, "Relu": 1}


def test_a_large_constant_in_a_function_is_stored_once():
    model = parsed(
        f"""g (float[2,64] x) => (float[2,64] y) {{
            a = local.Dense(x)  b = local.Dense(a)  y = Neg(b) }}
        {FUNCTION} Dense (v) => (out) {{ w = Constant<value_float=0.0>()  out = MatMul(v, w) }}""",
        imports=LOCAL,
    )
    value = helper.make_attribute("value", numpy_helper.from_array(normal(64, 64, scale=0.1)))
    model.functions[0].node[0].attribute[0].CopyFrom(value)
    result, report = converted(model, {"x": normal(2, 64)})
    assert result.ByteSize() < 0.55 * model.ByteSize()
    assert report.totals.elements == report.graphs[0].weights == 64 * 64


def sparse(count, side=64):
    values = numpy_helper.from_array(normal(count), "w")
    return helper.make_sparse_tensor(
        values, numpy_helper.from_array(np.arange(count) * 3), [side, side]
    )


@pytest.mark.parametrize("count", [5, 20_000])
def test_a_sparse_initializer(count):
    model = parsed("g (float[2,256] x) => (float[2,256] y) { y = MatMul(x, w) }")
    model.graph.sparse_initializer.append(sparse(count, 256))
    result, report = cast_model(model, "fp16")
    (after,) = result.graph.sparse_initializer
    assert np.array_equal(numpy_helper.to_array(after.values), normal(count).astype(np.float16))
    assert after.indices == model.graph.sparse_initializer[0].indices
    feed = {"x": normal(2, 256)}
    assert oracles.relative_error(oracles.run(result, feed)[0], oracles.run(model, feed)[0]) < 0.01
    assert not report.warnings
    assert report.graphs[0].verified


def test_a_sparse_constant():
    model = parsed(
        "g (float[2,64] x) => (float[2,64] y) { w = Constant<value_float=0.0>() y = MatMul(x, w) }"
    )
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("sparse_value", sparse(5)))
    result, report = cast_model(model, "fp16")
    constant = next(node for node in result.graph.node if node.op_type == "Constant")
    assert constant.attribute[0].sparse_tensor.values.data_type == F16
    assert report.graphs[0].verified


def test_a_classifier_that_returns_maps():
    model = parsed(
        """g (float[1,2] x) => (seq(map(int64, float)) y) {
            p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 7]>(p) }""",
        imports=', "ai.onnx.ml" : 1',
    )
    result, report = converted(model, verify=True)
    assert oracles.run(result, {"x": np.zeros((1, 2), np.float32)})[0] == [{3: 0.5, 7: 0.5}]
    assert (report.graphs[0].nodes_converted, report.graphs[0].verified) == (1, True)


def test_metadata_survives():
    model = perceptron(ir_version=10)
    model.producer_name, model.model_version, model.domain = "maker", 7, "org.example"
    for index, part in enumerate(
        [model, model.graph, model.graph.node[0], model.graph.initializer[0], model.graph.input[0]]
    ):
        part.doc_string = f"about {index}"
        part.metadata_props.add(key="key", value=str(index))
    model.graph.quantization_annotation.add(tensor_name="h")
    result, _ = converted(model)
    node = next(node for node in result.graph.node if node.name == "first")
    for index, part in enumerate(
        [result, result.graph, node, result.graph.initializer[0], result.graph.input[0]]
    ):
        assert part.doc_string == f"about {index}"
        assert [(entry.key, entry.value) for entry in part.metadata_props] == [("key", str(index))]
    assert (result.producer_name, result.model_version, result.domain) == (
        "maker",
        7,
        "org.example",
    )
    assert result.graph.quantization_annotation == model.graph.quantization_annotation
    assert result.opset_import == model.opset_import


def test_training_info_survives_with_what_it_updates():
    model = perceptron()
    step = onnx.parser.parse_graph("t () => (float[32,32] new) { new = Neg(w2) }")
    model.training_info.append(helper.make_training_info(step, [("w2", "new")], None, None))
    result, _ = converted(model)
    assert result.training_info == model.training_info
    stored = {tensor.name: tensor.data_type for tensor in result.graph.initializer}
    assert (stored["w1"], stored["w2"]) == (F16, F32)


def test_weights_in_typed_fields():
    model = parsed("g (float[2,32] x) => (float[2,32] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(
        helper.make_tensor("w", TensorProto.FLOAT, [32, 32], normal(1024))
    )
    result, _ = converted(model, {"x": normal(2, 32)})
    assert not result.graph.initializer[0].float_data
