"""onnxruntime runs in a child process, and the result must work with its default options."""

import os
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fpconv
from fpconv.inference.onnxruntime import evaluator
from fpconv.onnx import cast_model
from tests.onnx.graphs import kept, narrow_ops, normal, parsed, perceptron
from tests.onnx.test_properties import Grower
from tests.onnx.test_verify import cancelling

ENDLESS = """g (float[4] x) => (float[4] y) { y = Loop("", on, x) <body =
    b (int64 i, bool go, float[4] v) => (bool again, float[4] w) {
        again = Identity(go)  w = Neg(v) }> }"""

BATCH_FIRST = {
    "lstm": "s = Transpose<perm=[1,0,2]>(x)  all = LSTM<hidden_size=8>(s, a, b) "
    "h = Squeeze(all, one)  t = Transpose<perm=[1,0,2]>(h)",
    "input": "t = Transpose<perm=[1,0,2]>(x)",
    "last": "s = Transpose<perm=[1,2,0]>(x)  t = Identity(s)",
}


def batch_first(kind="lstm"):
    return parsed(
        f"g (float[8,5,8] x) => (float[A,B,8] y) {{ {BATCH_FIRST[kind]}  y = MatMul(t, w) }}",
        opset=17,
        a=normal(1, 32, 8, seed=1, scale=0.3),
        b=normal(1, 32, 8, seed=2, scale=0.3),
        w=normal(8, 8),
        one=np.array([1]),
    )


def assert_all_load(tmp_path, models):
    """In a process of their own, with default options."""
    paths = [tmp_path / f"{index}.onnx" for index in range(len(models))]
    list(map(onnx.save, models, paths))
    script = "import sys, onnxruntime as o; [o.InferenceSession(path) for path in sys.argv[1:]]"
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_batch_first_transpose_does_not_crash_the_optimiser(tmp_path):
    results = [
        cast_model(batch_first(kind), "fp16", verify=verify, convert_io=convert_io)[0]
        for kind in BATCH_FIRST
        for verify, convert_io in [(True, False), (False, False), (False, True)]
    ]
    assert narrow_ops(results[0])["LSTM"] == 1
    assert_all_load(tmp_path, results)


@pytest.mark.parametrize("runs", [True, False])
def test_a_crash_that_no_rule_foresees_is_found_and_avoided(tmp_path, monkeypatch, runs):
    if not runs:
        monkeypatch.setattr("fpconv.onnx.judge.invent_feeds", lambda model: ())
    monkeypatch.setattr("fpconv.onnx.rules.borders.find_fusions", lambda *_: iter(()))
    result, report = cast_model(batch_first(), "fp16")
    assert report.graphs[0].verified == runs and report.graphs[0].nodes_converted
    assert_all_load(tmp_path, [result])


def test_an_operator_with_no_kernel_is_kept(monkeypatch):
    def lacking_relu(self, feeds):
        message = "Could not find an implementation for Relu(14) node with name 'relu'"
        return evaluator.LoadError(message) if "Relu" in narrow_ops(self.model) else None

    monkeypatch.setattr(evaluator.GraphEvaluator, "find_failure", lacking_relu)
    assert kept(cast_model(perceptron(), "fp16")[1]) == {
        "relu": "onnxruntime cannot run it converted"
    }


def test_a_loop_that_never_ends_is_stopped(monkeypatch):
    model = parsed(ENDLESS, on=np.array(True))
    real = evaluator.Child.receive
    calls = iter(
        [60, 0.2, 60, 60, 60, 0.2]
    )  # to load and to run: the source, the result, the source
    monkeypatch.setattr(
        evaluator.Child, "receive", lambda self, _, **stage: real(self, next(calls), **stage)
    )
    assert "ran for over 0.2 s" in cast_model(model, "fp16")[1].graphs[0].unverified
    with pytest.raises(fpconv.InputError, match=r"ran for over 0\.2 s"):
        cast_model(model, "fp16", inputs={"x": normal(4)})


def test_a_child_that_dies_is_a_finding_and_leaves_nothing(tmp_path, monkeypatch):
    real = evaluator.Child.send

    def send_and_kill(self, *request):
        real(self, *request)
        self._process.kill()

    onnx.save(perceptron(), tmp_path / "model.onnx")
    monkeypatch.setattr(evaluator.Child, "send", send_and_kill)
    report = fpconv.cast_file(tmp_path / "model.onnx", to="fp16")
    assert "onnxruntime crashed" in report.graphs[0].unverified
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.fp16.onnx", "model.onnx"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs pidfd_open")
@pytest.mark.parametrize(("op", "verify"), [("Relu", True), ("com.microsoft.Gelu", False)])
def test_a_missing_onnxruntime_is_named_with_its_extra(tmp_path, op, verify):
    text = f"g (float[4] x) => (float[4] y) {{ y = {op}(x) }}"
    onnx.save(parsed(text, imports=', "com.microsoft": 1'), tmp_path / "model.onnx")
    script = "import runpy, sys; sys.modules['onnxruntime'] = None; "
    script += "runpy.run_module('fpconv', run_name='__main__')"
    arguments = ["cast", tmp_path / "model.onnx", "--to", "fp16", *["--no-verify"] * (not verify)]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode and done.stderr.count("\n") == 1
    assert "pip install 'fpconv[onnx]'" in done.stderr


def test_the_child_ends_with_a_parent_that_is_killed(tmp_path):
    onnx.save(parsed(ENDLESS, on=np.array(True)), tmp_path / "model.onnx")
    script = """
import fpconv.onnx
from fpconv.inference.onnxruntime import evaluator
real = evaluator.Child.receive
def receive(self, limit, **stage):
    answer = real(self, limit, **stage)
    print(self._process.pid, flush=True)
    return answer
evaluator.Child.receive = receive
fpconv.onnx.cast_model("model.onnx", "fp16")"""
    settings = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, **settings) as us:
        worker = os.pidfd_open(int(us.stdout.readline()))
        us.kill()
    assert select.select([worker], [], [], 30)[0] == [worker]
    os.close(worker)


def test_threads_convert_side_by_side():
    with ThreadPoolExecutor(2) as pool:
        reports = pool.map(lambda width: cast_model(perceptron(width), "fp16")[1], [8, 9, 10, 11])
    assert [r.graphs[0].input_shapes for r in reports] == [[{"x": [2, n]}] for n in range(8, 12)]


@pytest.mark.parametrize("to", ["fp16", "bf16"])
def test_a_graph_run_in_parts_gives_what_it_gives_whole(monkeypatch, to):
    models = [perceptron(), *(Grower(seed).model() for seed in range(4))]
    whole = [cast_model(model, to, tolerance=1) for model in models]
    monkeypatch.setattr("fpconv.inference.onnxruntime.parts.MOST_WHOLE", 0)
    monkeypatch.setattr("fpconv.inference.onnxruntime.parts.PER_PART", 0)
    counts = []
    for model, (wanted, report) in zip(models, whole, strict=True):
        result, again = cast_model(model, to, tolerance=1)
        assert result == wanted and again.graphs[0].errors == report.graphs[0].errors
        counts.append(again.graphs[0].parts)
    assert max(counts) > 2


@pytest.mark.parametrize("model", [perceptron, cancelling])
def test_a_second_process_that_starts_early_changes_nothing(tmp_path, monkeypatch, model):
    onnx.save(model(), tmp_path / "model.onnx")
    wanted, _ = cast_model(model(), "fp16")
    monkeypatch.setattr(evaluator, "count_children", lambda size, threads: 2)
    result, report = cast_model(tmp_path / "model.onnx", "fp16")
    assert result == wanted and report.graphs[0].loads_on_cpu
