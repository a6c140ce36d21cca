"""ONNX models through the command."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import fpconv
from tests.onnx import oracles
from tests.onnx.graphs import F16, narrow_ops, normal, parsed, perceptron, types, weight

X = {"x": normal(3, 32)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(perceptron(), "model.onnx")
    return tmp_path


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_cast_and_its_report(run, folder):
    done = run("cast", "model.onnx", "--to", "fp16", "--keep", "relu")
    assert (done.code, done.err, files(folder)) == (0, "", ["model.fp16.onnx", "model.onnx"])
    assert oracles.true_error(perceptron(), onnx.load("model.fp16.onnx"), X) < 0.01
    for words in (
        "3 of 4 nodes (75%)",
        "4 casts added",
        "--keep: relu",
        "made-up",
        "y has an error",
    ):
        assert words in done.out
    assert max(map(len, done.out.splitlines())) <= 80


def test_json_with_samples_and_converted_inputs(run):
    for name in "ab":
        np.savez(name, **X)
    flags = [
        "--inputs",
        "a.npz",
        "--inputs",
        "b.npz",
        "--convert-io",
        "--keep-op",
        "Relu",
        "--json",
    ]
    facts = run("cast", "model.onnx", "--to", "fp16", "-o", "out.onnx", *flags).json
    (graph,) = facts["graphs"]
    assert (graph["file"], graph["inputs"], graph["verified"]) == ("model.onnx", "given", True)
    assert graph["kept"] == [{"name": "relu", "op": "Relu", "why": "--keep-op"}]
    assert 0 < graph["outputs"][0]["relative_error"] < 0.01
    assert [tensor["to"] for tensor in facts["tensors"]] == ["float16"] * 3
    assert types(onnx.load("out.onnx"))["x"] == F16


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--to", "fp16", "--no-verify"], "leave out --no-verify"),
        (["--to", "bf16"], "On a CPU onnxruntime cannot load it"),
        (["--to", "bf16", "--weights-only"], "onnxruntime loads it on a CPU"),
        (["--to", "fp16", "--engine", "onnxconverter-common"], "added by onnxconverter-common"),
        (["--to", "fp16", "--keep", "w*"], "2 weights: --keep"),
    ],
)
def test_the_report_says_what_to_know(run, folder, flags, words):
    done = run("cast", "model.onnx", "--dry-run", *flags)
    assert words in " ".join(done.out.split())
    assert files(folder) == ["model.onnx"]


def test_a_missed_tolerance_exits_3_and_writes_nothing(run, folder):
    done = run("cast", "model.onnx", "--to", "fp16", "--tolerance", "1e-7")
    done.refused("model.onnx", "cannot be met", code=3)
    assert "Failed" in done.out
    assert files(folder) == ["model.onnx"]


@pytest.mark.parametrize("fault", ["cut", "data", "sample"])
def test_bad_input_is_one_line_and_writes_nothing(run, folder, fault):
    flags, words = [], "cut short"
    if fault == "cut":
        (folder / "model.onnx").write_bytes(perceptron().SerializeToString()[:5000])
    elif fault == "data":
        onnx.save(perceptron(), "model.onnx", save_as_external_data=True, location="weights")
        (folder / "weights").unlink()
        words = "'weights' is missing"
    else:
        np.savez("sample.npz", x=np.zeros((3, 32)))
        flags, words = ["--inputs", "sample.npz"], "the model wants x float32[N,32]"
    before = files(folder)
    run("cast", "model.onnx", "--to", "fp16", *flags).refused(words)
    assert files(folder) == before


def test_an_unverifiable_model_is_refused_and_each_way_out_works(run, spawn, folder):
    text = "g (float[N] x) => (float[7,11] y) { r = Reshape(x, shape) y = MatMul(r, w) }"
    onnx.save(parsed(text, shape=np.array([7, 11]), w=normal(11, 11)), "odd.onnx")
    done = spawn("cast", "odd.onnx", "--to", "fp16")
    assert (done.code, done.err.count("\n")) == (3, 1)  # with none of onnxruntime's own noise
    assert "Unverified" in done.out and files(folder) == ["model.onnx", "odd.onnx"]
    np.savez("sample.npz", x=normal(77))
    for way_out in ("--inputs sample.npz", "--weights-only", "--no-verify"):
        assert way_out in done.err
        assert run("cast", "odd.onnx", "--to", "fp16", "--force", *way_out.split()).code == 0
        result = onnx.load("odd.fp16.onnx")
        assert oracles.true_error(onnx.load("odd.onnx"), result, {"x": normal(77)}) < 0.01


def test_names_from_the_model_stay_text(run):
    model = perceptron()
    model.graph.node[2].name = "[red]\x1b[2J"
    model.graph.node[3].output[0] = model.graph.output[0].name = "y\x1b]0;title\x07" + "long" * 40
    onnx.save(model, "model.onnx")
    done = run("cast", "model.onnx", "--to", "fp16", "--keep-op", "Relu")
    assert "\x1b" not in done.out and r"[red]\x1b[2J" in done.out
    assert max(map(len, done.out.splitlines())) <= 80


def test_external_data_in_place(run, folder):
    onnx.save(perceptron(), "model.onnx", save_as_external_data=True, location="model.onnx.data")
    assert run("cast", "model.onnx", "--to", "fp16", "-o", "model.onnx", "--force").code == 0
    assert files(folder) == ["model.onnx", "model.onnx.data"]
    assert oracles.true_error(perceptron(), onnx.load("model.onnx"), X) < 0.01


def save_sharing(folder, first, second, location):
    """Save a model with external data, and a second model that reads the same file."""
    (folder / first).parent.mkdir(exist_ok=True)
    onnx.save(perceptron(), folder / first, save_as_external_data=True, location=location)
    model = onnx.load(folder / first, load_external_data=False)
    data = (folder / first).with_name(location).relative_to((folder / second).parent)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = data.as_posix() if entry.key == "location" else entry.value
    (folder / second).write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("first", "second", "location", "command"),
    [
        ("a.onnx", "b.onnx", "a.onnx.data", "a.onnx -o a.onnx"),
        ("a.onnx", "b.onnx", "a.onnx.data", "b.onnx -o a.onnx"),
        ("a.onnx", "b.onnx", "a.onnx.data", "other/c.onnx -o a.onnx"),
        ("a.onnx", "b.onnx", "a.onnx.data", "other/c.onnx -o a.onnx.data"),
        ("a.onnx", "b.onnx", "w.bin", "model.onnx -o w.bin"),
        ("m/a.onnx", "b.onnx", "a.onnx.data", "m/a.onnx -o m/a.onnx"),
        ("m/a.onnx", "b.onnx", "a.onnx.data", "m -o m"),
        ("m/c.onnx", "m/b.onnx", "c.onnx.data", "other -o m"),
    ],
)
def test_data_that_another_model_reads_is_not_replaced(
    run, folder, first, second, location, command
):
    save_sharing(folder, first, second, location)
    (folder / "other").mkdir()
    onnx.save(perceptron(16), "other/c.onnx", save_as_external_data=True, location="data")
    before = files(folder)
    done = run("cast", *command.split(), "--to", "fp16", "--force", "--no-verify")
    done.refused("reads this file", "another name")
    assert files(folder) == before
    assert np.array_equal(oracles.run(second, X)[0], oracles.run(perceptron(), X)[0])


@pytest.mark.parametrize(
    ("location", "command"), [("a.onnx.data", "m -o m"), ("weights", "m/a.onnx -o m/a.onnx")]
)
def test_models_that_share_data_are_cast_in_place_where_both_survive(
    run, folder, location, command
):
    save_sharing(folder, "m/a.onnx", "m/b.onnx", location)
    (folder / "broken.onnx").write_bytes(b"no model")
    assert run("cast", *command.split(), "--to", "fp16", "--force", "--no-verify").code == 0
    assert narrow_ops(onnx.load("m/a.onnx"))
    for name in ("m/a.onnx", "m/b.onnx"):
        assert oracles.true_error(perceptron(), onnx.load(name), X) < 0.01


def test_a_link_to_the_model_does_not_stop_a_cast_in_place(run, folder):
    onnx.save(perceptron(), "model.onnx", save_as_external_data=True, location="model.onnx.data")
    (folder / "latest.onnx").symlink_to("model.onnx")
    assert run("cast", "model.onnx", "--to", "fp16", "-o", "model.onnx", "--force").code == 0
    assert narrow_ops(onnx.load("latest.onnx"))


def test_a_piped_model_takes_its_external_data_along(run, monkeypatch):
    onnx.save(perceptron(), "model.onnx", save_as_external_data=True, location="weights")
    command = [
        "cast",
        "model.onnx",
        "--to",
        "fp16",
        "--container",
        "onnx",
        "-o",
        "-",
        "--no-verify",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "fpconv", *command], capture_output=True, check=True
    )
    assert oracles.true_error(perceptron(), onnx.load_from_string(done.stdout), X) < 0.01
    monkeypatch.setattr("fpconv.onnx.files.PROTOBUF_LIMIT", 1000)
    run(*command).refused("name its output", code=2)


def test_a_graph_is_not_lost_to_sharding(run, folder):
    command = ["cast", "model.onnx", "--to", "fp16", "--max-shard-size", "1GB"]
    for flags in ([], ["-o", "out/"], ["--container", "onnx"]):
        run(*command, *flags).refused("model.onnx", "has no shards", code=2)
    assert files(folder) == ["model.onnx"]
    assert run(*command, "--container", "safetensors", "-o", "out/").code == 0
    assert set(load_file("out/model.safetensors")) == {"w1", "b1", "w2"}


def test_a_folder_cast_converts_its_models(run, folder):
    (folder / "m" / "onnx").mkdir(parents=True)
    (folder / "m" / "config.json").write_text("{}")
    onnx.save(
        perceptron(), "m/onnx/model.onnx", save_as_external_data=True, location="model.onnx_data"
    )
    assert run("cast", "m", "--to", "fp16").code == 0
    assert files(folder / "m-fp16") == [
        "config.json",
        "onnx",
        "onnx/model.onnx",
        "onnx/model.onnx.data",
    ]
    assert narrow_ops(onnx.load("m-fp16/onnx/model.onnx")).total() == 4


def test_stats_diff_and_load_read_the_weights(run):
    fpconv.cast_file("model.onnx", "half.onnx", to="fp16", verify=False)
    assert np.array_equal(
        fpconv.load("half.onnx")["w1"], weight(perceptron(), "w1").astype(np.float16)
    )
    assert [t["name"] for t in run("stats", "model.onnx", "--json").json["tensors"]] == [
        "w1",
        "b1",
        "w2",
    ]
    differences = run("diff", "model.onnx", "half.onnx", "--json").json["tensors"]
    assert [0 < tensor["relative_error"] < 5e-4 for tensor in differences] == [True] * 3


def test_the_page_has_the_weights_histogram(run, folder):
    assert run("cast", "model.onnx", "--to", "fp16", "--html", "r.html").code == 0
    page = (folder / "r.html").read_text()
    assert 'class="bar"' in page and "casts added" in page
