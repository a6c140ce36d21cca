"""Calibration, the rounding twin, and the search for the nodes to blame."""

import json
from math import hypot, inf

import numpy as np
import pytest

import fpconv
from fpconv.inference.evaluator import output_error
from fpconv.inference.onnxruntime.samples import invent_feeds
from fpconv.onnx import cast_model, tune
from tests.onnx import oracles
from tests.onnx.graphs import (
    F16,
    converted,
    kept,
    narrow_ops,
    normal,
    parsed,
    perceptron,
    refusal,
    types,
)

NEAR = "activations near the limit"
SQUARE = "[square] s = Mul({x}, {x})  [divide] q = Div(s, {x})  [after] {y} = Tanh(q)"


def squaring():
    return parsed(f"g (float[4] x) => (float[4] q, float[4] y) {{ {SQUARE.format(x='x', y='y')} }}")


def full(value):
    return {"x": np.full(4, value, np.float32)}


def test_a_cpu_hides_the_overflow_that_calibration_finds():
    blind, _ = cast_model(squaring(), "fp16", verify=False)
    assert oracles.run(blind, full(300))[0] == pytest.approx(300)
    assert np.isinf(oracles.run_truly(blind, full(300))[0]).all()

    result, report = converted(squaring(), full(300), verify=True, inputs=full(300))
    assert kept(report) == {"square": NEAR, "divide": NEAR}
    assert narrow_ops(result) == {"Tanh": 1}


def test_one_run_of_the_source_gives_its_outputs_and_peaks():
    feed = {"x": normal(4, 32)}
    graph = cast_model(perceptron(), "fp16", inputs=feed)[1].graphs[0]
    assert (graph.runs, graph.peaks["y"]) == (
        2,
        np.abs(oracles.run(perceptron(), feed, False)).max(),
    )


def test_only_float16_needs_its_activations_measured(monkeypatch):
    monkeypatch.setattr("fpconv.onnx.probe.Probe._constant", lambda *_: "missing")
    assert "cannot be measured" in str(refusal(perceptron()))
    _, report = cast_model(perceptron(), "bf16")
    assert report.graphs[0].verified and "cannot be measured" in report.warnings[0]


def test_there_is_headroom_for_larger_inputs():
    converted(squaring(), full(280), verify=True, inputs=full(100))


def test_a_residual_stream_that_nears_the_limit_anywhere_is_kept_whole():
    model = parsed(
        """g (float[1,8] x, float[1,8] late) => (float[1,8] y) {
            r = Relu(x)  p = MatMul(r, w)  b = Add(p, bias)  first = Add(x, b)
            second = Add(first, late)  y = Tanh(second) }""",
        w=np.full((8, 8), 1000, np.float32),
        bias=normal(8),
    )
    quiet = {"x": -np.ones((1, 8), np.float32), "late": np.full((1, 8), -1e5, np.float32)}
    result, _ = converted(model, quiet | {"x": -10 * quiet["x"]}, verify=True, inputs=quiet)
    assert narrow_ops(result) == {"Relu": 1}


def test_each_sample_counts(tmp_path):
    np.savez(tmp_path / "large.npz", **full(300))
    _, report = cast_model(squaring(), "fp16", inputs=[full(1), tmp_path / "large.npz", full(2)])
    assert (kept(report)["square"], report.graphs[0].inputs) == (NEAR, "given")


def test_activations_that_would_vanish_are_kept():
    _, report = converted(squaring(), full(1e-4), verify=True, inputs=full(1e-4))
    assert kept(report)["square"] == "activations too small"


BODY = SQUARE.format(x="x", y="out")
OTHER = "e () => (float[4] other) { other = Neg(x) }"
BRANCH = f"t () => (float[4] out) {{ {BODY} }}"
SCOPES = {
    "then": f"y = If(yes) <then_branch = {BRANCH}, else_branch = {OTHER}>",
    "else": f"y = If(no) <then_branch = {OTHER}, else_branch = {BRANCH}>",
    "loop": "y = Loop(two, , x) <body = b (int64 i, bool go, float[4] v) => "
    f"(bool on, float[4] out) {{ on = Identity(go) {BODY} }}>",
    "scan": "y = Scan<num_scan_inputs=1, body = b (float[4] v, float row) => "
    f"(float[4] out) {{ {BODY} }}>(x, x)",
    "map": f"l = SequenceConstruct(x) m = SequenceMap<body = b (float[4] v) => (float[4] out) {{ "
    f"{BODY} }}>(l) y = ConcatFromSequence<axis=0>(m)",
}


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize("scope", SCOPES)
def test_the_probe_sees_inside_bodies(scope, opset):
    model = parsed(
        f"g (float[4] x) => (float[4] y) {{ {SCOPES[scope]} }}",
        opset=opset,
        yes=np.array(True),
        no=np.array(False),
        two=np.array(2),
    )
    _, report = cast_model(model, "fp16", inputs=full(300))
    assert kept(report) == {"square": NEAR, "divide": NEAR}


def test_a_mask_that_the_samples_never_use_is_safe_in_a_spelled_out_softmax():
    model = parsed(
        """g (float[2,4] x, bool[2,4] keep) => (float[2,4] y) {
            m = Where(keep, zero, low)  a = Add(x, m)  top = ReduceMax(a, axis)  d = Sub(a, top)
            e = Exp(d)  total = ReduceSum(e, axis)  y = Div(e, total) }""",
        zero=0,
        low=-3e38,
        axis=np.array([1]),
    )
    sample = {"x": normal(2, 4), "keep": np.ones((2, 4), bool)}
    converted(model, sample | {"keep": ~sample["keep"]}, verify=True, inputs=sample)


def test_a_kept_node_reads_its_weight_through_a_cast():
    feed = {"x": normal(4, 32, scale=1e4)}
    result, report = converted(perceptron(), feed, verify=True, inputs=feed)
    assert kept(report)["first"] == NEAR
    assert types(result)["w1"] == F16


def test_the_reported_error_is_that_of_an_independent_twin():
    feed = {"x": normal(8, 32)}
    result, report = cast_model(perceptron(), "fp16", inputs=feed)
    wanted = oracles.true_error(perceptron(), result, feed)
    assert report.graphs[0].errors == {"y": pytest.approx(wanted, rel=1e-3)}
    assert wanted > 1e-4


def test_the_twin_agrees_with_numpy_in_float16():
    model = parsed("g (float[64] x) => (float[64] y) { a = Mul(x, x) b = Add(a, x) y = Div(b, a) }")
    x = normal(64) + 4
    half = x.astype(np.float16)
    wanted = oracles.relative_error((half * half + half) / (half * half), (x * x + x) / (x * x))
    _, report = cast_model(model, "fp16", inputs={"x": x})
    assert report.graphs[0].errors["y"] == pytest.approx(wanted, rel=1e-3)


def cancelling(length=120, at=77):
    """A long chain in which one pair of nodes loses the digits that matter."""
    lines = [
        f"[up] u = Add(v{i}, big) [down] v{i + 1} = Sub(u, big)"
        if i == at
        else f"v{i + 1} = Neg(v{i})"
        for i in range(length)
    ]
    return parsed(f"g (float[64] v0) => (float[64] v{length}) {{ {' '.join(lines)} }}", big=2000)


def test_only_the_nodes_to_blame_are_kept():
    _, report = converted(cancelling(), {"v0": normal(64, seed=5)}, verify=True)
    assert kept(report) == {"up": "too much error", "down": "too much error"}
    assert report.graphs[0].runs < 30


def test_a_weight_to_blame_stays_float32():
    model = parsed(
        """g (float[4,64] x) => (float[4,64] y) {
            d = Sub(a, b)  p = MatMul(x, d)  r = Relu(p)  y = Neg(r) }""",
        a=normal(64, 64) + 1000,
        b=np.full((64, 64), 1000, np.float32),
    )
    result, report = converted(model, {"x": normal(4, 64)}, verify=True)
    assert narrow_ops(result) == {"MatMul": 1, "Relu": 1, "Neg": 1}
    assert report.tensors[0].kept == "too much error, weights too"


def test_error_that_adds_up_from_many_nodes():
    lines = " ".join(f"v{i + 1} = Mul(v{i}, {'ab'[i % 2]})" for i in range(200))
    text = f"g (float[256] v0) => (float[256] v200) {{ {lines} }}"
    a = np.abs(normal(256)) + 1
    model = parsed(text, a=a, b=1 / a)
    _, report = converted(
        model, {"v0": normal(256, seed=9)}, error=0.003, verify=True, tolerance=0.003
    )
    assert 20 <= report.graphs[0].nodes_converted < 200


def test_a_tolerance_that_cannot_be_met():
    with pytest.raises(fpconv.GateError, match="tolerance of 1e-07 cannot be met") as caught:
        cast_model(perceptron(), "fp16", tolerance=1e-7)
    facts = json.loads(json.dumps(caught.value.report.to_dict(), allow_nan=False))
    assert (facts["graphs"][0]["verified"], facts["graphs"][0]["outputs"][0]["ok"]) == (
        False,
        False,
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_search_is_bounded_and_sound(seed):
    random = np.random.default_rng(seed)
    errors = random.exponential(5e-5, 3000)
    errors[random.choice(3000, seed % 4, replace=False)] = inf
    runs = []

    def error_of(group):
        runs.append(group)
        return hypot(*errors[list(group)])

    cleared = tune.clear_suspects(range(3000), error_of, hypot(*errors), 0.01, lambda suspect: 1)
    assert len(runs) <= 2 * tune.MAX_SPLITS + tune.MAX_CHECKS
    assert error_of(cleared) <= 0.01
    assert len(cleared) >= 2900


@pytest.mark.parametrize(
    "noise",
    ["n = RandomNormalLike(r)", "n = RandomUniform<shape=[64]>()", "n = Dropout(r, half, on)"],
)
def test_random_outputs_are_compared_under_one_seed(noise):
    text = f"g (float[64] x) => (float[64] y) {{ r = Tanh(x) {noise} y = Add(r, n) }}"
    result, report = cast_model(parsed(text, half=0.5, on=np.array(True)), "fp16")
    assert narrow_ops(result)["Add"] == 1
    assert 0 < report.graphs[0].errors["y"] < 0.002
    assert all(a.name != "seed" for node in result.graph.node for a in node.attribute)


@pytest.mark.parametrize(
    "options", [{}, {"to": "bf16"}, {"engine": "onnxconverter-common"}, {"convert_io": True}]
)
def test_a_model_that_will_not_run_on_made_up_inputs_is_refused(capfd, options):
    text = "g (float[N] x) => (float[7,11] y) { r = Relu(x) y = Reshape(r, shape) }"
    error = refusal(parsed(text, shape=np.array([7, 11])), **options)
    assert "cannot be verified" in str(error) and "--inputs sample.npz" in str(error)
    assert not error.report.graphs[0].verified
    assert capfd.readouterr() == ("", "")


def test_the_callers_samples_are_left_as_they_were():
    model = parsed(
        """g (float[4,2] x, float[2] mean, float[2] var) => (float[4,2] y, float[2] m, float[2] v) {
            y, m, v = BatchNormalization<training_mode=1>(x, one, one, mean, var) }""",
        one=[1, 1],
    )
    sample = {"x": normal(4, 2), "mean": np.ones(2, np.float32), "var": np.ones(2, np.float32)}
    assert cast_model(model, "fp16", inputs=sample)[1].graphs[0].nodes_converted == 1
    assert sample["mean"].tolist() == [1, 1]


def test_no_verify_runs_nothing(monkeypatch):
    monkeypatch.setattr("fpconv.inference.onnxruntime.evaluator.Child.send", None)
    graph = cast_model(perceptron(), "fp16", verify=False)[1].graphs[0]
    assert (graph.runs, graph.verified, graph.unverified) == (0, False, "--no-verify")


def test_made_up_inputs_suit_a_language_model():
    model = parsed(
        """g (int64[batch,sequence] input_ids, int64[batch,sequence] attention_mask,
              int64[batch,sequence] token_type_ids, int64[batch,sequence] position_ids,
              float[batch,2,past_sequence_length,4] past_key, bool[1] use_cache_branch,
              float[1] speed) => (float[batch,sequence,2] y) { y = Gather(table, input_ids) }""",
        table=normal(1000, 2),
    )
    feed = next(invent_feeds(model))
    assert {0, 1, 2, 999} <= set(feed["input_ids"][0]) and feed["input_ids"].max() < 1000
    assert feed["attention_mask"].sum(axis=1).tolist() == [32, 24]
    assert not feed["token_type_ids"].any() and not feed["use_cache_branch"].any()
    assert feed["position_ids"][1].tolist() == list(range(32))
    assert (feed["past_key"].shape, feed["speed"].tolist()) == ((2, 2, 0, 4), [1])


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3e30, 4.5e30], [3e30, 4e30], 0.1),
        ([1.0, np.nan], [1.0, 1.0], inf),
        ([1.0, -inf], [1.0, -1e30], inf),
        ([1.0, 0.0], [1.0, inf], inf),
        ([2.0, -inf, 5.0], [1.0, -inf, np.nan], 1.0),
        ([1.0], [np.nan], None),
        ([1e-9], [0.0], inf),
        ([1.0], [1.0, 1.0], inf),
        ([1, 2, 3, 900], [1, 2, 3, 4], 0.25),
        ([], [], None),
        ([0.0, -inf], [0.0, -inf], None),
        ([0, 0], [0, 0], 0.0),
    ],
)
def test_output_error(got, want, error):
    assert output_error(np.array(want), np.array(got)) == pytest.approx(error)
