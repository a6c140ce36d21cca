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
from tests.onnx.graphs import kept, narrow_ops, normal, parsed, perceptron, refusal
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


def test_a_crash_that_no_rule_foresees_is_found_and_avoided(tmp_path, monkeypatch):
    monkeypatch.setattr("fpconv.onnx.rules.borders.find_fusions", lambda *_: iter(()))
    result, report = cast_model(batch_first(), "fp16")
    assert report.graphs[0].verified and report.graphs[0].nodes_converted
    assert_all_load(tmp_path, [result])


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_an_operator_with_a_bad_kernel_is_kept(monkeypatch, fault):
    real = evaluator.GraphEvaluator.run

    def run_with_bad_relu(self, feeds):
        if self.as_written or "Relu" not in narrow_ops(self.model):
            return real(self, feeds)
        if fault == "missing":
            raise evaluator.LoadError("Could not find an implementation for Relu(14) node")
        return [{"y": outputs["y"] * 1.1} for outputs in real(self, feeds)]

    monkeypatch.setattr(evaluator.GraphEvaluator, "run", run_with_bad_relu)
    _, report = cast_model(perceptron(8), "fp16")
    assert kept(report) == {"relu": "onnxruntime cannot run it converted"}


@pytest.mark.parametrize("to", ["fp32", "bf16"])
def test_a_result_that_computes_in_float32_must_load_if_its_source_does(monkeypatch, to):
    source = perceptron(8) if to == "bf16" else cast_model(perceptron(8), "fp16")[0]
    real = evaluator.GraphEvaluator.run

    def run_only_the_source(self, feeds):
        if self.as_written or self.model == source:
            return real(self, feeds)
        raise evaluator.LoadError("no such kernel")

    monkeypatch.setattr(evaluator.GraphEvaluator, "run", run_only_the_source)
    with pytest.raises(fpconv.InputError, match="no such kernel"):
        cast_model(source, to, weights_only=to == "bf16")


def test_onnxruntime_starts_only_in_children_with_its_telemetry_off(tmp_path):
    """Each process notes how it finds the variable as it imports onnxruntime, then sets it."""
    (tmp_path / "sitecustomize.py").write_text(
        """
import os, sys
def note(event, details):
    if event == "import" and details[0] == "onnxruntime":
        with open("imports", "a") as log:
            print(sys.argv[0] == "cast.py", os.environ.get("ORT_DISABLE_TELEMETRY"), file=log)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.addaudithook(note)"""
    )
    (tmp_path / "cast.py").write_text(
        """
import fpconv
fpconv.cast_file("fused.onnx", to="fp16")
fpconv.cast_file("plain.onnx", to="fp16", engine="onnxconverter-common")"""
    )
    text = "g (float[4] x) => (float[4] y) { y = com.microsoft.Gelu(x) }"
    onnx.save(parsed(text, imports=', "com.microsoft": 1'), tmp_path / "fused.onnx")
    onnx.save(perceptron(), tmp_path / "plain.onnx")
    (home := tmp_path / "home").mkdir()
    env = {k: v for k, v in os.environ.items() if not k.startswith(("ORT_", "XDG_", "CI"))}
    env |= dict.fromkeys(["HOME", "TMPDIR"], str(home))
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "cast.py"], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "imports").read_text().splitlines() == ["False 1"] * 2
    assert not list(home.iterdir())


def test_a_loop_that_never_ends_is_stopped(monkeypatch):
    model = parsed(ENDLESS, on=np.array(True))
    real = evaluator.Child.receive

    def receive(self, limit, *, loading):
        return real(self, limit if loading else 0.2, loading=loading)

    monkeypatch.setattr(evaluator.Child, "receive", receive)
    assert "ran for over 0.2 s" in str(refusal(model))
    with pytest.raises(fpconv.InputError, match=r"ran for over 0\.2 s"):
        cast_model(model, "fp16", inputs={"x": normal(4)})


def test_a_child_that_dies_is_a_finding_and_leaves_nothing(tmp_path, monkeypatch):
    real = evaluator.Child.send

    def send_and_kill(self, *request):
        real(self, *request)
        self._process.kill()

    onnx.save(perceptron(), tmp_path / "model.onnx")
    monkeypatch.setattr(evaluator.Child, "send", send_and_kill)
    with pytest.raises(fpconv.GateError, match="onnxruntime crashed"):
        fpconv.cast_file(tmp_path / "model.onnx", to="fp16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx"]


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
