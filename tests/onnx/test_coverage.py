"""What a sample cannot show: other branches, other lengths, and outputs that noise leaves idle."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import fpconv
from fpconv.core.formats import FLOAT16
from fpconv.core.reasons import Reason
from fpconv.graph import reasons
from fpconv.onnx import cast_model
from fpconv.onnx.files import check_onnx
from fpconv.options import Options
from tests.onnx import oracles
from tests.onnx.graphs import F16, F32, converted, kept, narrow_ops, normal, parsed, refusal, types


def branching(condition, extra=""):
    """The else branch passes 65504, and so does what reads it."""
    return parsed(
        f"""g (float[64] x {extra}) => (float[64] y) {{
            {condition}  r = Abs(x)
            [pick] b = If(c) <then_branch = t () => (float[64] p) {{ p = Tanh(r) }},
                else_branch = e () => (float[64] q) {{ [grow] s = Mul(r, k)  q = Mul(s, k) }}>
            [last] y = Add(b, r) }}""",
        k=1000,
        zero=0,
        far=50,
        one=np.array(1),
    )


@pytest.mark.parametrize(
    ("condition", "extra", "feed"),
    [
        ("c = Identity(flag)", ", bool flag", {"flag": np.array(False)}),
        ("m = ReduceMin<keepdims=0>(x)  c = Less(m, zero)", "", {"x": np.ones(64, "f4")}),
        ("c = Greater(n, one)", ", int64 n", {"n": np.array(0)}),
    ],
)
def test_made_up_inputs_are_varied_until_each_branch_has_run(condition, extra, feed):
    _, report = converted(branching(condition, extra), {"x": normal(64)} | feed, verify=True)
    graph = report.graphs[0]
    assert graph.branches == {"pick/then_branch": True, "pick/else_branch": True}
    assert len(graph.input_shapes) == 2
    assert kept(report)["last"] == "activations near the limit"


def test_a_branch_that_never_runs_is_named_and_kept_with_what_follows(run, here):
    model = branching("m = ReduceMax<keepdims=0>(x)  c = Less(m, far)")
    result, report = converted(model, {"x": normal(64, scale=100)}, verify=True)
    assert report.graphs[0].branches == {"pick/then_branch": True, "pick/else_branch": False}
    assert (kept(report)["grow"], kept(report)["last"]) == (
        reasons.NOT_RUN.detail,
        reasons.AFTER_NOT_RUN.detail,
    )
    assert narrow_ops(result)["Tanh"] == 1
    onnx.save(model, "model.onnx")
    shown = " ".join(run("cast", "model.onnx", "--to", "fp16").out.split())
    assert "1 made-up sample: x[64] 1 of 2 branches and loop bodies. Unchecked: pick/else" in shown


def test_a_loop_of_no_rounds_is_a_body_that_did_not_run():
    model = parsed(
        """g (float[4] x, int64 n) => (float[4] y) { [loop] y = Loop(n, , x) <body =
            b (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
                on = Identity(go)  w = Mul(v, v) }> }"""
    )
    feed = {"x": np.float32([1, 2, 30, 4]), "n": np.array(0)}
    result, report = cast_model(model, "fp16", inputs=feed)
    assert oracles.true_error(model, result, feed | {"n": np.array(2)}) < 0.01
    assert report.graphs[0].branches == {"loop/body": False}


SUMS = {
    "cumsum": "s = CumSum(a, zero)",
    "sum": "s = ReduceSum(a, zeros)",
    "sum of all": "s = ReduceL1(a)",
    "product": "t = Transpose(a)  s = MatMul(t, a)",
    "gemm": "s = Gemm<transA=1>(a, a)",
    "einsum": 's = Einsum<equation="ni,nj->ij">(a, a)',
    "scores between channels": "t = Transpose(a)  m = MatMul(t, a)  s = Softmax(m)",
    "fourier": "u = Unsqueeze(a, ends)  f = DFT(u)  r = ReduceMax(f)  s = Squeeze(r, ends)",
    "pool": "t = Transpose(a)  u = Unsqueeze(t, zeros)  p = GlobalLpPool<p=1>(u)  s = Flatten(p)",
    "scan": "f = ReduceMax<keepdims=0>(a, zeros)  l, s = Scan<num_scan_inputs=1, body = "
    "b (float[4] v, float[4] r) => (float[4] n, float[4] o) { n = Add(v, r) o = Neg(n) }>(f, a)",
}


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("kind", SUMS)
def test_a_sum_over_a_free_axis_is_safe_at_any_length(kind, verify):
    model = parsed(
        f"g (float[N,4] x) => (float[A,B] y) {{ a = Abs(x)  {SUMS[kind]}  y = Mul(s, half) }}",
        zero=np.array(0),
        zeros=np.array([0]),
        ends=np.array([0, 3]),
        half=0.5,
    )
    result, report = converted(model, {"x": normal(32_768, 4, scale=4)}, error=0.002, verify=verify)
    assert narrow_ops(result)["Abs"] == 1 and reasons.GROWING.detail in kept(report).values()


def test_a_length_that_an_input_gives_by_value_is_free():
    model = parsed(
        """g (float[1,4] x, int64[2] size) => (float[1,B] y) {
            e = Expand(x, size)  y = ReduceSum(e, zeros) }""",
        zeros=np.array([0]),
    )
    converted(model, {"x": normal(1, 4, scale=9), "size": np.array([100_000, 4])})


@pytest.mark.parametrize(
    ("divisor", "is_mean"),
    [
        ("d = Sqrt(half)", False),
        ("n = Gather(size, zero)  f = Cast<to=1>(n)  d = Sqrt(f)", False),
        ("n = Gather(size, one)  d = Cast<to=1>(n)", False),
        ("n = Gather(size, zero)  d = Cast<to=1>(n)", True),
    ],
)
def test_only_a_division_by_the_length_ends_a_sums_growth(divisor, is_mean):
    model = parsed(
        f"""g (float[N,4] x) => (float[N,4] y) {{ size = Shape(x)  {divisor}
            a = Abs(x)  s = CumSum(a, zero)  q = Div(s, d)  y = MatMul(q, w) }}""",
        zero=np.array(0),
        one=np.array(1),
        half=0.5,
        w=np.full((4, 4), 64, np.float32),
    )
    result, _ = converted(model, {"x": normal(30_000, 4, scale=4)}, error=0.002, verify=True)
    assert narrow_ops(result)["MatMul"] == is_mean


@pytest.mark.parametrize(
    ("body", "sample_length"),
    [
        ("m = ReduceMean(a, zeros)  n = Gather(size, zero)  f = Cast<to=1>(n)  s = Mul(m, f)", 9),
        ("t = ReduceSum(a, zeros)  n = Gather(size, one)  f = Cast<to=1>(n)  s = Div(t, f)", 9),
        ("c = Greater(a, low)  m = Cast<to=1>(c)  t = Transpose(m)  s = MatMul(t, a)", 1),
    ],
    ids=["a mean times its length", "a sum over another length", "a sample of one row"],
)
def test_a_sum_in_disguise_is_safe_at_any_length(body, sample_length):
    model = parsed(
        f"g (float[N,M] x) => (float[A,B] y) {{ size = Shape(x) a = Abs(x) {body} y = Neg(s) }}",
        zeros=np.array([0]),
        zero=np.array(0),
        one=np.array(1),
        low=-1,
    )
    sample = {"x": normal(sample_length, 2, scale=9)}
    converted(model, {"x": normal(32_768, 2, scale=9)}, error=0.002, verify=True, inputs=sample)


@pytest.mark.parametrize(
    ("body", "wide"),
    [
        ("y = ReduceSum(x, one)", 0),
        ("t = Transpose(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)", 0),
        ("e = Exp(x)  s = ReduceSum(e, zero)  d = Div(e, s)  y = Neg(d)", 2),
        ("s = ReduceSum(x, zero)  b = Tanh(s)  y = Neg(b)", 2),
    ],
)
def test_sums_that_do_not_grow_are_converted(body, wide):
    text = f"g (float[N,4] x) => (float[A,B] y) {{ {body} }}"
    _, report = converted(parsed(text, one=np.array([1]), zero=np.array([0])))
    assert len(kept(report)) == wide


def test_a_detector_that_finds_nothing_in_noise_is_compared_before_its_sigmoid():
    text = "g (float[8,64] x) => (float[8,64] y) { m = MatMul(x, w) a = Add(m, b) y = Sigmoid(a) }"
    model = parsed(text, w=normal(64, 64, scale=0.3), b=-70)
    result, report = converted(model, {"x": normal(8, 64, scale=30)}, verify=True)
    graph = report.graphs[0]
    assert (graph.verified, graph.as_logits) == (True, ["y"]) and 0 < graph.errors["y"] < 1e-3
    assert narrow_ops(result)["MatMul"] == 1


@pytest.mark.parametrize("others", ["", ", int64[2] size"])
@pytest.mark.parametrize(
    "found",
    [
        "m = ReduceMax<keepdims=0>(x, one)  c = Greater(m, five)  k = Compress<axis=0>(x, c)",
        "s = Sub(x, five)  k = Relu(s)",
    ],
)
def test_an_output_that_the_sample_leaves_empty_or_zero_is_kept_or_refused(found, others):
    model = parsed(
        f"""g (float[N,32] x) => (float[M,32] y{others}) {{
            {found}  h = MatMul(k, w)  y = Mul(h, h)  size = Shape(x) }}""",
        w=normal(32, 32, scale=200),
        one=np.array([1]),
        five=5,
    )
    feed = {"x": normal(4, 32, scale=4)}
    assert np.isinf(oracles.run_truly(cast_model(model, "fp16", verify=False)[0], feed)[0]).any()
    if others:
        _, report = converted(model, feed, verify=True)
        assert report.graphs[0].errors["y"] is None
        assert len(report.warnings) == 1 and "for y; give --inputs" in report.warnings[0]
    else:
        assert "for y; nothing was written; give --inputs" in str(refusal(model))
    result, report = cast_model(model, "fp16", inputs=feed)
    assert not report.warnings and oracles.true_error(model, result, feed) < 0.01


def test_an_expert_that_no_sample_reaches_is_kept_with_what_follows():
    model = parsed(
        """g (float[4,32] x) => (float[4,32] y) {
            [shared] t = MatMul(x, v)  s = Sub(x, five)  k = Relu(s)
            [expert] e = Gemm(k, w, b)  [join] y = Add(t, e) }""",
        v=normal(32, 32),
        w=np.full((32, 32), 5000, np.float32),
        b=normal(32),
        five=5,
    )
    result, report = converted(model, {"x": normal(4, 32, scale=9)}, verify=True)
    assert kept(report) == dict.fromkeys(["expert", "join"], reasons.BLANK.detail)
    assert narrow_ops(result)["MatMul"] == 1


def durations(decoder):
    """As in a voice model: whole numbers made from data decide the output's length."""
    return parsed(
        """g (float[64,128] x) => (float[N] y) {
            h = MatMul(x, encoder)  a = Abs(h)  m = Mul(a, rate)  c = Ceil(m)
            total = ReduceSum<keepdims=0>(c)  n = Cast<to=7>(total)  s = Unsqueeze(n, zero)
            d = MatMul(x, decoder)  level = ReduceMax<keepdims=0>(d)  y = Expand(level, s) }""",
        encoder=normal(128, 128, seed=1, scale=0.1),
        decoder=normal(128, decoder, seed=2),
        rate=50,
        zero=np.array([0]),
    )


def test_what_decides_a_length_is_kept_and_the_rest_converted():
    result, report = converted(durations(512), {"x": normal(64, 128, seed=3)}, verify=True)
    assert (types(result)["encoder"], types(result)["decoder"]) == (F32, F16)
    assert reasons.BEFORE_ROUNDING.detail in kept(report).values() and not report.warnings


def test_a_conversion_that_saves_next_to_nothing_says_so_first_with_a_tip_that_works(run, here):
    onnx.save(durations(4), "voice.onnx")
    facts = run("cast", "voice.onnx", "--to", "fp16", "--keep", "none", "--dry-run", "--json").json
    assert facts["warnings"][0].startswith("next to nothing was saved: the result is 99%")
    tip = re.search("use (.*) and no", facts["warnings"][0])[1].split()
    assert run("cast", "voice.onnx", "--to", "fp16", *tip).code == 0
    assert Path("voice.fp16.onnx").stat().st_size < 0.53 * Path("voice.onnx").stat().st_size


def test_an_input_that_is_the_scores_is_no_mask():
    text = "g (float[2,8] x) => (float[2,8] y) { a = Add(x, bias)  y = Softmax(a) }"
    assert not kept(converted(parsed(text, bias=normal(8)))[1])


def test_each_reason_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    texts = [each.detail for each in vars(reasons).values() if isinstance(each, Reason)]
    assert len(texts) > 30 and [text for text in texts if text not in page] == []


def test_check_in_a_format_and_against_a_saved_model(here):
    text = "g (float[4] x) => (float[4] y) { n = Neg(x) [square] s = Mul(n, n) y = Div(s, x) }"
    source, options = here / "a.onnx", Options(inputs=({"x": np.float32([1, 2, 3, 300])},))
    onnx.save(parsed(text), source)
    fpconv.cast_file(source, "blind.onnx", to="fp16", verify=False, convert_io=True)
    in_target = check_onnx(source, FLOAT16, options)
    assert in_target.verified and in_target.kept[0].name == "square"
    blind = check_onnx(source, here / "blind.onnx", options)
    assert (blind.verified, blind.target, blind.peaks["s"]) == (False, "float16", 90_000)
    assert check_onnx(source, here / "blind.onnx", Options()).verified
    onnx.save(parsed(text.replace("y", "z")), "other.onnx")
    with pytest.raises(fpconv.InputError, match="the output y, the output z"):
        check_onnx(source, here / "other.onnx", options)


def test_check_does_not_pass_a_model_that_gives_only_zeros(here):
    text = "g (float[N,32] x) => (float[N,32] y) { h = MatMul(x, w)  s = Sub(h, c)  y = Relu(s) }"
    onnx.save(parsed(text, w=normal(32, 32), c=500), "m.onnx")
    report = fpconv.check("m.onnx", to="fp16")
    assert not report.ok and "not checked" in report.failure
    assert len(report.advice) == 1 and "--inputs" in report.advice[0]


@pytest.mark.parametrize("verify", [True, False])
def test_underflow_that_a_run_showed_to_be_harmless_needs_no_remedy(here, verify):
    w = normal(32, 32)
    w[:2] = 1e-9
    text = "g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }"
    onnx.save(parsed(text, w=w), "m.onnx")
    report = fpconv.cast_file("m.onnx", "out.onnx", "fp16", verify=verify)
    assert report.totals.underflow == 64 and bool(report.tips) != verify
