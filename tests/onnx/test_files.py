"""Files: external data, links, damage, and reading the weights."""

import random
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

import fpconv
from fpconv.containers.onnx import read
from fpconv.core.formats import FLOAT16, FLOAT32
from fpconv.onnx import cast_model
from fpconv.onnx.files import convert_file
from fpconv.options import Options, Use
from tests.onnx import oracles
from tests.onnx.graphs import normal, parsed, perceptron, weight

X = {"x": normal(2, 64)}


def saved(folder, model=None, external=False, **settings):
    folder.mkdir(exist_ok=True, parents=True)
    path = folder / "model.onnx"
    if external:
        settings = {"save_as_external_data": True, "location": "weights.bin"} | settings
    onnx.save(model or perceptron(64), path, **settings)
    return path


def relocated(path, location, **place):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str({"location": location, **place}.get(entry.key, entry.value))
    path.write_bytes(model.SerializeToString())


@pytest.fixture
def cast(tmp_path):
    """Converts into an empty folder, `cast.folder`."""

    def call(source, target=FLOAT16, **options):
        output = call.folder / "out.onnx"
        report = convert_file(source, output, Options.parse(Use.CAST, options, to=target))
        assert report.bytes_out == sum(file.stat().st_size for file in call.folder.iterdir())
        return output, report

    call.folder = tmp_path / "staging"
    call.folder.mkdir()
    return call


@pytest.mark.parametrize("engine", ["fpconv", "onnxconverter-common"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"external": True},
        {"external": True, "all_tensors_to_one_file": False, "size_threshold": 0},
    ],
)
def test_a_file_is_what_cast_model_gives(tmp_path, cast, settings, engine):
    source = saved(tmp_path / "in", **settings)
    output, report = cast(source, engine=engine)
    onnx.checker.check_model(output, full_check=True)
    wanted, _ = cast_model(perceptron(64), "fp16", engine=engine)
    assert np.array_equal(oracles.run(output, X)[0], oracles.run(wanted, X)[0])
    assert np.array_equal(weight(onnx.load(output), "w2"), weight(wanted, "w2"))
    files = sorted(file.name for file in cast.folder.iterdir())
    assert files == ["out.onnx", "out.onnx.data"][: 1 + bool(settings)]
    assert report.bytes_in == sum(file.stat().st_size for file in source.parent.iterdir())


@pytest.mark.parametrize("external", [False, True])
def test_a_dry_run_reports_the_same_and_writes_nothing(tmp_path, cast, external):
    source = saved(tmp_path / "in", external=external)
    before = sorted(tmp_path.rglob("*"))
    dry = convert_file(source, None, Options(to=FLOAT16))
    assert sorted(tmp_path.rglob("*")) == before
    real = cast(source)[1]
    assert dry.tensors == real.tensors
    assert dry.bytes_out == pytest.approx(real.bytes_out, abs=16)  # the data file's name differs


def test_cast_model_takes_a_path_but_not_a_model_without_its_data(tmp_path):
    source = saved(tmp_path, external=True)
    assert cast_model(source, "fp16")[0] == cast_model(perceptron(64), "fp16")[0]
    with pytest.raises(fpconv.InputError, match="pass the model's path"):
        cast_model(onnx.load(source, load_external_data=False), "fp16")


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, cast, monkeypatch):
    source = saved(tmp_path / "in", cast_model(perceptron(64), "fp16")[0])
    monkeypatch.setattr("fpconv.onnx.files.PROTOBUF_LIMIT", source.stat().st_size)
    output, _ = cast(source, FLOAT32)
    assert read(output).data_files == [cast.folder / "out.onnx.data"]
    assert (
        oracles.relative_error(oracles.run(output, X)[0], oracles.run(perceptron(64), X)[0]) < 0.01
    )


def test_external_data_in_constants_and_subgraphs(tmp_path, cast):
    model = parsed(
        """g (float[2,64] x, bool c) => (float[2,64] y) {
            k = Constant<value_float=0.0>()
            y = If(c) <then_branch = t () => (float[2,64] a) { a = MatMul(x, inner) },
                       else_branch = e () => (float[2,64] b) { b = MatMul(x, k) }> }"""
    )
    constant, branch = model.graph.node[0].attribute[0], model.graph.node[1].attribute[0].g
    constant.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(normal(64, 64), "k")))
    branch.initializer.append(numpy_helper.from_array(normal(64, 64, seed=1), "inner"))
    wanted = [oracles.run(model, X | {"c": np.array(c)})[0] for c in (False, True)]
    source = saved(tmp_path / "in", model, external=True, convert_attribute=True)
    assert [tensor.name for tensor in read(source).tensors] == ["k", "inner"]
    output, report = cast(source)
    assert report.graph.verified and report.bytes_out < 0.55 * report.bytes_in
    for c in (False, True):
        assert (
            oracles.relative_error(oracles.run(output, X | {"c": np.array(c)})[0], wanted[c]) < 0.01
        )


def test_a_hub_cache_snapshot(tmp_path, cast):
    saved(tmp_path / "blobs", external=True)
    snapshot = tmp_path / "snapshots" / "0123" / "onnx"
    snapshot.mkdir(parents=True)
    for name, blob in [("model.onnx", "aa"), ("weights.bin", "bb")]:
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(Path("../../../blobs") / blob)
    assert read(snapshot / "model.onnx").data_files == [snapshot / "weights.bin"]
    assert cast(snapshot / "model.onnx")[1].graph.verified


def test_a_link_to_a_model_finds_the_data_beside_the_model(tmp_path, cast):
    (tmp_path / "latest.onnx").symlink_to(saved(tmp_path / "v2", external=True))
    assert cast(tmp_path / "latest.onnx")[1].graph.verified


@pytest.mark.parametrize("how", ["parent", "absolute", "backslash", "link"])
def test_data_outside_the_folder_is_refused(tmp_path, cast, how):
    source = saved(tmp_path / "in", external=True)
    other = tmp_path / "other.bin"
    other.write_bytes(bytes(1 << 16))
    (tmp_path / "in" / "link.bin").symlink_to(other)
    locations = {"parent": "../other.bin", "absolute": other, "backslash": "..\\other.bin"}
    relocated(source, locations.get(how, "link.bin"))
    with pytest.raises(fpconv.InputError, match="outside the model's folder"):
        cast(source)
    assert not list(cast.folder.iterdir())


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "x" * 5000}, "is missing"),
        ({"location": "weights.bin", "offset": 1 << 40}, "ends before the data of w1"),
        ({"location": "weights.bin", "offset": -4}, "does not fit its shape"),
        ({"location": "weights.bin", "offset": "start"}, "does not fit its shape"),
        ({"location": "weights.bin", "length": 12}, "does not fit its shape"),
    ],
)
def test_damaged_external_data(tmp_path, cast, place, words):
    source = saved(tmp_path / "in", external=True)
    relocated(source, **place)
    with pytest.raises(fpconv.InputError, match=words):
        cast(source)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("{ y = Relu(nowhere) }", "nowhere is used but never defined"),
        ("{ a = Relu(y) y = Relu(a) }", "cycle"),
        ("{ y = Relu(x) y = Neg(x) }", "y is defined twice"),
        ("{ a = Relu(x) }", "y is used but never defined"),
        (
            '{ y = local.F(x) } <domain: "local", opset_import: ["local" : 1]> '
            "F (a) => (b) { b = local.F(a) }",
            "a function calls itself",
        ),
    ],
)
def test_unsound_graphs(body, words):
    with pytest.raises(fpconv.InputError, match=words):
        cast_model(
            parsed(f"g (float[4] x) => (float[4] y) {body}", imports=', "local" : 1'), "fp16"
        )


def test_functions_that_expand_without_measure_are_refused():
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    doubling = (
        f"{header} F{i} (a) => (c) {{ b = local.F{i + 1}(a) c = local.F{i + 1}(b) }}"
        for i in range(40)
    )
    text = f"g (float[4] x) => (float[4] y) {{ y = local.F0(x) }} {' '.join(doubling)}"
    with pytest.raises(fpconv.InputError, match="expand to over 1,000,000 nodes"):
        cast_model(parsed(text, imports=', "local" : 1'), "fp16")


def damage(tmp_path, model, seeds, verify):
    wire, path = model.SerializeToString(), tmp_path / "model.onnx"
    refused = 0
    for seed in seeds:
        chance, damaged = random.Random(seed), bytearray(wire)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(wire))] = chance.choice(
                [chance.randrange(256), chance.randrange(20)]
            )
        path.write_bytes(damaged[: chance.randrange(len(wire))] if seed % 10 == 0 else damaged)
        try:
            read(path)
            cast_model(path, "fp16", verify=verify)
        except fpconv.Error as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error), seed
            refused += 1
    return refused


def test_any_damage_gives_an_error_of_ours_or_a_model(tmp_path):
    from tests.onnx.test_properties import Grower

    for model in (perceptron(2), Grower(41).model()):
        assert 100 < damage(tmp_path, model, range(300), verify=False) < 300


@pytest.mark.parametrize("external", [False, True])
def test_memory_stays_flat_and_progress_is_reported(tmp_path, cast, external):
    source = saved(tmp_path / "in", perceptron(2400), external=external)
    seen = []
    tracemalloc.start()
    _, report = cast(source, verify=False, progress=lambda *counts: seen.append(counts))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < report.bytes_in / 2
    assert seen == sorted(seen) and len(seen) > 4 and seen[-1][0] == seen[-1][1]


SAMPLE_MODEL = "g (float[N,4] x, int64[N] ids) => (float[N,4] y) { a = Relu(x) y = Gather(a, ids) }"
GOOD = {"x": normal(2, 4), "ids": np.arange(2)}


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"x": GOOD["x"]}, "it lacks ids"),
        (GOOD | {"idz": 1}, "no input 'idz' (did you mean ids?)"),
        (GOOD | {"x": normal(2, 5)}, "x is float32[2,5]"),
        (GOOD | {"x": normal(4)}, "x is float32[4]"),
        (GOOD | {"x": np.zeros((2, 4))}, "x is float64[2,4]"),
        (GOOD | {"ids": np.arange(2, dtype=np.int32)}, "ids is int32[2]"),
    ],
)
def test_wrong_samples_are_refused_with_what_the_model_wants(tmp_path, sample, words):
    np.savez(tmp_path / "sample.npz", **sample)
    for given in (sample, tmp_path / "sample.npz"):
        with pytest.raises(fpconv.InputError) as caught:
            cast_model(parsed(SAMPLE_MODEL), "fp16", inputs=given)
        assert words in str(caught.value)
        assert str(caught.value).endswith("the model wants x float32[N,4], ids int64[N]")


def test_a_sample_in_safetensors(tmp_path):
    save_file(GOOD, tmp_path / "sample.safetensors")
    _, report = cast_model(parsed(SAMPLE_MODEL), "fp16", inputs=tmp_path / "sample.safetensors")
    assert report.graphs[0].input_shapes == [{"x": [2, 4], "ids": [2]}]


def test_a_sample_of_strings(tmp_path):
    text = "g (string[2] s) => (float[2] y) { x = Cast<to=1>(s) y = Tanh(x) }"
    np.savez(tmp_path / "sample.npz", s=["0.5", "1.25"])
    assert cast_model(parsed(text), "fp16", inputs=tmp_path / "sample.npz")[1].graphs[0].verified


def test_a_sample_that_the_model_rejects(capfd):
    with pytest.raises(fpconv.InputError, match=r"does not run on it .*out of data bounds"):
        cast_model(parsed(SAMPLE_MODEL), "fp16", inputs=GOOD | {"ids": np.array([0, 9])})
    assert capfd.readouterr() == ("", "")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_sample_files_that_are_not_plain_arrays(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array(Trap(tmp_path / "ran")), ids=GOOD["ids"])
    np.save(tmp_path / "one.npy", GOOD["x"])
    for name in ("pickled.npz", "one.npy", "absent.npz"):
        with pytest.raises(fpconv.InputError, match=f"{name}: "):
            cast_model(parsed(SAMPLE_MODEL), "fp16", inputs=tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("external", [False, True])
def test_reading_weights_of_each_type(tmp_path, external):
    whole = np.arange(3003).reshape(3, 1001) % 7
    kinds = [np.float64, np.float32, np.float16, np.int64, np.bool_]
    kinds += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.uint4]
    arrays = {np.dtype(kind).name: whole.astype(kind) for kind in kinds}
    model = parsed("g (float[1] x) => (float[1] y) { y = Relu(x) }", **arrays)
    tensors = read(saved(tmp_path, model, external=external)).tensors
    assert [(t.name, t.dtype.name, t.shape) for t in tensors] == [(n, n, (3, 1001)) for n in arrays]
    for tensor in tensors:
        words = arrays[tensor.name].ravel().view(tensor.dtype.word)
        assert np.array_equal(tensor.read_all(), words)
        assert np.array_equal(tensor.read(1000, np.empty(77, words.dtype)), words[1000:1077])


def test_reading_typed_fields_and_sparse_weights(tmp_path):
    model = parsed("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    for name, values in [("half", normal(600).astype(np.float16)), ("single", normal(600))]:
        element = helper.np_dtype_to_tensor_dtype(values.dtype)
        model.graph.initializer.append(helper.make_tensor(name, element, [600], values))
    parts = [
        numpy_helper.from_array(np.float32([5, 6]), "few"),
        numpy_helper.from_array(np.array([1, 7])),
    ]
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 4]))
    half, single, few = read(saved(tmp_path, model)).tensors
    assert np.array_equal(half.read_all().view(np.float16), normal(600).astype(np.float16))
    assert np.array_equal(single.read_all().view(np.float32), normal(600))
    assert (few.shape, few.read_all().view(np.float32).tolist()) == ((2, 4), [5, 6])
    assert few.positions[0].read_all().tolist() == [0, 1, 1, 3]
