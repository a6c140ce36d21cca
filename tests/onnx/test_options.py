"""Targets, engines, and what the user asks to keep."""

import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxconverter_common import float16

import fpconv
from fpconv.onnx import cast_model
from fpconv.options import Options, Use
from tests.onnx import oracles
from tests.onnx.graphs import (
    BF16,
    F16,
    F32,
    converted,
    kept,
    narrow_ops,
    normal,
    parsed,
    perceptron,
    types,
    weight,
)

X = {"x": normal(4, 32)}
PEER = "onnxconverter-common"


def stored(model):
    return {tensor.name: tensor.data_type for tensor in model.graph.initializer}


@pytest.mark.parametrize(
    ("options", "nodes", "weights"),
    [
        ({"keep": "fir*"}, {"first"}, {"w1"}),
        ({"keep": "w2"}, {"second"}, {"w2"}),
        ({"keep": ["b"]}, {"bias", "relu"}, {"b1"}),
        ({"keep_op": "Relu,Add"}, {"bias", "relu"}, {"b1"}),
        ({"rule": "w?=fp32"}, {"first", "second"}, {"w1", "w2"}),
        ({"rule": {"w1": "fp16"}, "keep": "w*"}, {"second"}, {"w2"}),
    ],
)
def test_keeping(options, nodes, weights):
    result, report = converted(perceptron(), X, **options)
    assert set(kept(report)) == nodes
    assert {name for name, element in stored(result).items() if element == F32} == weights
    assert {tensor.name for tensor in report.tensors if tensor.kept} == weights
    assert not report.warnings


def test_patterns_that_match_nothing_are_warnings():
    _, report = converted(perceptron(), keep="nothing*", keep_op="Relue", rule="none=e4m3")
    assert report.warnings == [
        "--rule 'none' matches no node or tensor",
        "--keep 'nothing*' matches no node or tensor",
        "--keep-op 'Relue' matches no node (did you mean Relu?)",
    ]


def test_keep_on_and_fail_on():
    model = perceptron()
    tiny = weight(model, "w2").copy()
    tiny[0, 0] = 1e-10
    model.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(tiny, "w2"))
    with pytest.raises(fpconv.GateError, match="underflows to zero in w2"):
        cast_model(model, "fp16", fail_on="underflow")
    result, report = converted(model, X, keep_on="underflow", fail_on="underflow")
    assert stored(result) == {"w1": F16, "b1": F16, "w2": F32}
    assert report.tensors[2].kept == "--keep-on underflow"


@pytest.mark.parametrize("rounding", ["toward-zero", "up", "stochastic"])
@pytest.mark.parametrize("width", [8, 1500])
def test_weights_round_as_arrays_do(rounding, width):
    model = perceptron(width)
    result, report = cast_model(model, "fp16", rounding=rounding, seed=7, verify=False, threads=3)
    values = {"w1": weight(model, "w1")}
    wanted, stats = fpconv.cast_with_stats(values, "fp16", rounding=rounding, seed=7)
    assert np.array_equal(weight(result, "w1"), wanted["w1"])
    assert report.tensors[0].stats.to_dict() == pytest.approx(stats.to_dict(), rel=1e-3)


@pytest.mark.parametrize("to", ["fp16", "bf16"])
def test_weights_only_halves_the_model_and_computes_in_float32(to):
    model = perceptron(128)
    result, report = converted(model, {"x": normal(2, 128)}, to, weights_only=True, verify=True)
    assert not narrow_ops(result)
    assert result.ByteSize() < 0.52 * model.ByteSize()
    assert report.graphs[0].loads_on_cpu


def test_a_weights_only_model_can_be_converted_further():
    half, _ = cast_model(perceptron(), "fp16", weights_only=True)
    result, _ = converted(half, X)
    assert [node.op_type for node in result.graph.node].count("Cast") == 2


def test_bfloat16_where_the_opset_allows_it():
    text = "g (float[1,4,8] x) => (float[1,4,8] y) { [conv] c = Conv(x, w) y = Tanh(c) }"
    feed, w = {"x": normal(1, 4, 8)}, normal(4, 4, 1, scale=0.3)
    result, report = converted(parsed(text, opset=18, w=w), feed, "bf16", verify=True)
    assert kept(report) == {"conv": "no bfloat16 at opset 18"}
    assert np.array_equal(weight(result, "w"), w.astype(ml_dtypes.bfloat16))
    assert report.graphs[0].verified

    result, report = converted(
        parsed(text, opset=22, ir_version=10, w=w), feed, "bf16", verify=True
    )
    assert narrow_ops(result) == {"Conv": 1, "Tanh": 1}
    assert (report.graphs[0].verified, report.graphs[0].loads_on_cpu) == (True, False)


def test_bfloat16_before_opset_13_converts_nothing_and_says_why():
    model = perceptron(opset=12)
    result, report = cast_model(model, "bf16")
    assert result == model
    assert "opset 12" in report.warnings[0] and "version_converter" in report.warnings[0]


@pytest.mark.parametrize("narrow", ["fp16", "bf16"])
@pytest.mark.parametrize("convert_io", [False, True])
def test_widening(narrow, convert_io):
    half, _ = cast_model(perceptron(), narrow, convert_io=True, verify=False)
    result, report = cast_model(half, "fp32", convert_io=convert_io)
    onnx.checker.check_model(result, full_check=True)
    assert not narrow_ops(result)
    assert np.array_equal(weight(result, "w1"), weight(half, "w1").astype(np.float32))
    assert (types(result)["x"] == F32) == convert_io
    assert (report.totals.inexact, report.graphs[0].nodes_converted) == (0, 4)


def test_widening_removes_the_casts_and_notes_of_a_conversion():
    half, _ = cast_model(perceptron(), "fp16", keep="relu")
    result, _ = converted(half, to="fp32")
    assert result.graph.node == perceptron().graph.node


def test_from_one_16_bit_type_to_the_other():
    half, _ = cast_model(perceptron(), "fp16")
    result, report = converted(half, to="bf16", verify=True)
    assert F16 not in types(result).values()
    assert stored(result)["w1"] == BF16
    assert (report.tensors[0].source, report.tensors[0].target) == ("float16", "bfloat16")
    assert oracles.true_error(perceptron(), result, X) < 0.01


def test_the_other_engine_gives_its_own_output_and_our_report():
    result, report = cast_model(perceptron(), "fp16", engine=PEER, keep_op="Relu")
    blocked = [*float16.DEFAULT_OP_BLOCK_LIST, "Relu"]
    assert result == float16.convert_float_to_float16(
        perceptron(), keep_io_types=True, op_block_list=blocked
    )
    graph = report.graphs[0]
    assert (graph.engine, graph.nodes_converted, graph.verified) == (PEER, 3, True)
    assert kept(report) == {"relu": "--keep-op"}
    assert report.totals.relative_error == pytest.approx(
        cast_model(perceptron(), "fp16")[1].totals.relative_error, rel=1e-3
    )


def test_the_other_engines_clamping_is_reported_and_fails_the_gate():
    model = parsed("g (float[4] x) => (float[4] y) { y = Add(x, c) }", c=30000)
    _, report = cast_model(model, "fp16", engine=PEER, verify=False)
    assert "clamped 1 value" in report.warnings[0]
    assert report.totals.max_abs_error == 20000
    with pytest.raises(fpconv.GateError, match="leave out --engine"):
        cast_model(model, "fp16", engine=PEER)


def test_the_other_engines_invalid_models_are_refused():
    text = "g (float[4] x) => (float[4] y) { c = Constant<value_float=2.0>() y = Add(x, c) }"
    with pytest.raises(fpconv.InputError, match=f"{PEER} made an invalid model"):
        cast_model(parsed(text), "fp16", engine=PEER, verify=False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "e4m3"}, "choose fp16, bf16 or fp32"),
        ({"rule": "w1=bf16"}, "use fp32 or fp16"),
        ({"tolerance": -1}, "tolerance -1"),
        ({"tolerance": float("nan")}, "tolerance nan"),
        ({"engine": "onnxconverter"}, "did you mean onnxconverter-common"),
        ({"inputs": X, "verify": False}, "--inputs has no use"),
        ({"inputs": [np.zeros(3)]}, "dict of arrays"),
        ({"weights_only": True, "convert_io": True}, "--convert-io has no use"),
        ({"weights_only": True, "to": "fp32"}, "--weights-only"),
        ({"weights_only": True, "engine": PEER}, "no --weights-only"),
        ({"engine": PEER, "to": "bf16"}, "no --to bf16"),
        ({"engine": PEER, "rounding": "up"}, "no --rounding"),
        ({"model": b"bytes"}, "pass an onnx.ModelProto or a path"),
    ],
)
def test_requests_that_make_no_sense(options, words):
    with pytest.raises(fpconv.UsageError, match=words):
        cast_model(**{"model": perceptron(), "to": "fp16"} | options)


def test_saturate_is_not_ignored_in_silence():
    assert (
        "--saturate has no effect" in cast_model(perceptron(), "fp16", saturate=True)[1].warnings[0]
    )


def test_options_can_be_sent_to_another_process():
    options = Options.parse(Use.CAST, {"keep_op": "Relu, Add", "inputs": "a.npz"})
    assert pickle.loads(pickle.dumps(options)) == Options(
        keep_op=("Relu", "Add"), inputs=("a.npz",)
    )


def test_importing_is_light_and_a_missing_extra_is_one_line():
    script = """
import sys, fpconv.onnx
assert not {"onnx", "numpy"} & set(sys.modules)
sys.modules["onnx"] = None
try:
    fpconv.onnx.cast_model("model.onnx", "fp16")
except fpconv.MissingExtraError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'fpconv[onnx]'" in done.stdout, done.stderr
