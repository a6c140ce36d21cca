"""What the reader lists, under which names, and what it makes of damage."""

import random
import sys
from functools import partial

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import fpconv
from fpconv.containers.onnx import read
from fpconv.core.formats import BFLOAT16, FLOAT16
from fpconv.onnx.files import convert_file
from fpconv.options import Options
from tests.onnx.graphs import normal, parsed, perceptron

NAMES = ["offset", "w", "w#2", "Scale/gain"]


@pytest.fixture
def scoped(tmp_path):
    """Two branches with a weight of the same name, and a function with one, called twice."""
    model = parsed(
        """g (float[8,32] x, bool c) => (float[8,32] y) {
            offset = Constant<value_float=0.0>()  h = Add(x, offset)
            a = local.Scale(h)  b = local.Scale(a)
            y = If(c) <then_branch = t () => (float[8,32] p) { p = MatMul(b, w) },
                       else_branch = e () => (float[8,32] q) { q = MatMul(b, w) }> }
        <domain: "local", opset_import: ["" : 18]>
        Scale (v) => (out) { gain = Constant<value_float=1.1>()  out = Mul(v, gain) }""",
        imports=', "local" : 1',
    )
    for constant in (model.graph.node[0], model.functions[0].node[0]):
        value = helper.make_attribute("value", numpy_helper.from_array(normal(8, 32)))
        constant.attribute[0].CopyFrom(value)
    for seed, branch in enumerate(model.graph.node[-1].attribute):
        branch.g.initializer.append(numpy_helper.from_array(normal(32, 32, seed=seed), "w"))
    onnx.save(model, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_every_command_sees_the_same_names(scoped, run):
    output = scoped.with_name("half.onnx")
    report = fpconv.cast_file(scoped, output, to="fp16", verify=False)
    assert [(t.name, t.target) for t in report.tensors] == [(n, "float16") for n in NAMES]
    assert list(fpconv.load(scoped)) == list(fpconv.load(output)) == NAMES
    for command in (["stats", scoped], ["diff", scoped, output]):
        assert {t["name"] for t in run(*command, "--json").json["tensors"]} == set(NAMES)
    assert b"fpconv.name" not in output.read_bytes()


@pytest.mark.parametrize("start", ["", "net.onnx/"])
@pytest.mark.parametrize("name", NAMES)
def test_keep_takes_those_names(scoped, name, start):
    options = Options(to=FLOAT16, keep=(start + name,), verify=False)
    report = convert_file(scoped, None, options, prefix="net.onnx/")
    assert [t.name for t in report.tensors if t.kept == "--keep"] == [f"net.onnx/{name}"]


@pytest.mark.parametrize("place", ["constant", "fill", "attribute", "training", "float8"])
def test_a_nan_is_seen_wherever_it_is_stored(tmp_path, run, place):
    model, nan = perceptron(4, opset=21, imports=', "ai.onnx.ml" : 1'), np.float32([np.nan])
    tensor = numpy_helper.from_array(nan, "bad")
    nodes = {
        "constant": helper.make_node("Constant", [], ["bad"], value_float=np.nan),
        "fill": helper.make_node("ConstantOfShape", ["shape"], ["bad"], value=tensor),
        "attribute": helper.make_node("Scaler", ["x"], ["bad"], domain="ai.onnx.ml", scale=nan),
    }
    model.graph.initializer.append(numpy_helper.from_array(np.array([2]), "shape"))
    if place in nodes:
        model.graph.node.append(nodes[place])
    elif place == "training":
        model.training_info.add().algorithm.initializer.append(tensor)
    else:
        model.graph.initializer.append(helper.make_tensor("bad", tensor.FLOAT8E4M3FN, [1], nan))
    onnx.save(model, path := tmp_path / "model.onnx")
    for command in (["stats"], ["cast", "--to", "fp16", "--no-verify"]):
        run(*command, path, "--fail-on", "nan").refused("bad", code=3)


def test_a_small_constant_does_not_swamp_the_weights(tmp_path, run):
    text = "g (float[4] x) => (float[4] y) { k = Constant<value_float=-3e38>() a = Mul(x, w) "
    onnx.save(parsed(text + "y = Max(a, k) }", w=normal(4)), path := tmp_path / "model.onnx")
    assert [t["name"] for t in run("stats", path, "--json").json["tensors"]] == ["w"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_more_data_files_than_may_be_open(tmp_path, spawn):
    import resource

    lines = " ".join(f"v{i + 1} = Max(v{i}, w{i})" for i in range(100))
    weights = {f"w{i}": normal(512, seed=i) for i in range(100)}
    model = parsed(f"g (float[512] v0) => (float[512] v100) {{ {lines} }}", **weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    done = spawn("cast", tmp_path / "m.onnx", "--to", "fp16", "--json", preexec_fn=limit)
    assert done.json["graphs"][0]["verified"], done.err


def test_the_checkpoint_names_its_data_and_the_formats_that_its_opset_has(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(perceptron(opset=11), path, save_as_external_data=True, location="data")
    checkpoint = read(path)
    assert checkpoint.data_files == [tmp_path / "data"]
    assert FLOAT16 in checkpoint.origin and BFLOAT16 not in checkpoint.origin


def test_damage_gives_one_line_or_the_values_that_protobuf_reads(tmp_path):
    model, path = perceptron(17), tmp_path / "model.onnx"
    model.graph.initializer.append(helper.make_tensor("typed", 1, [300], normal(300)))
    wire = model.SerializeToString()
    data = [normal(300).tobytes(), *(tensor.raw_data for tensor in model.graph.initializer[:3])]
    inside = {wire.index(each) + at for each in data for at in range(len(each))}
    structure, compared = [at for at in range(len(wire)) if at not in inside], 0
    for seed in range(1500):
        chance, damaged = random.Random(seed), bytearray(wire)
        at = chance.choice(structure)
        damaged[at : at + chance.choice([0, 1, 1, 2])] = chance.randbytes(chance.choice([0, 1, 1]))
        path.write_bytes(damaged)
        try:
            checkpoint = read(path)
        except fpconv.InputError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error), seed
            continue
        got = [tensor.read_all().tobytes() for tensor in checkpoint.tensors]
        try:
            wanted = onnx.ModelProto.FromString(bytes(damaged)).graph.initializer
        except DecodeError:
            pytest.fail(f"seed {seed}: we read what protobuf refuses")
        assert got == [numpy_helper.to_array(tensor).tobytes() for tensor in wanted], seed
        compared += 1
    assert 200 < compared < 1300
