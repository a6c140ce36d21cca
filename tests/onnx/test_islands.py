"""A float32 island stays only where the measured range or the error needs it."""

import json

import numpy as np
import pytest

from fpconv.inference.onnxruntime.samples import make_next_step
from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.graphs import F16, F32, converted, kept, narrow_ops, normal, parsed, types, weight
from tests.onnx.test_rules import LOWEST, MASKS, NORMS, ints


def normed(norm, eps=1e-12):
    text = f"g (float[4,16] x) => (float[4,16] y) {{ h = MatMul(x, w) {norm} y = MatMul(n, w) }}"
    return parsed(text, w=normal(16, 16, scale=0.25), two=2, eps=eps, axis=ints(-1))


@pytest.mark.parametrize("scale", [1, 60])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_is_converted_with_headroom_for_its_squares(norm, scale):
    sample = {"x": normal(4, 16, scale=scale)}
    larger = {"x": 7 * sample["x"]}
    larger["x"][0] *= norm == "rms behind casts"  # a row of zeros, where there is an epsilon
    result, report = converted(normed(NORMS[norm]), larger, error=0.003, verify=True, inputs=sample)
    graph = report.graphs[0]
    assert (kept(report), graph.casts_added) == ({}, 2)
    assert graph.scaled_norms == (scale > 1 and norm != "l2")
    assert [constant.why for constant in graph.constants] == ["epsilon"] * ("eps" in NORMS[norm])
    as_deployed = oracles.run(result, larger)[0]
    assert oracles.relative_error(as_deployed, oracles.run(normed(NORMS[norm]), larger)[0]) < 0.003


def test_an_epsilon_that_matters_is_scaled_with_its_norm():
    sample = {"x": normal(4, 16) * np.float32([[60], [1], [0.5], [0.3]])}
    _, report = converted(
        normed(NORMS["rms"], 0.5), sample, error=0.003, verify=True, inputs=sample
    )
    assert not kept(report) and report.graphs[0].constants[0].after < 0.5


@pytest.mark.parametrize(
    ("norm", "scale", "options"),
    [
        (NORMS["rms"], 1000, {}),
        (NORMS["rms"], 1e-3, {}),
        (NORMS["rms"], 1, {"keep": "eps"}),
        (NORMS["rms"].replace("Div(h, r)", "Mul(h, r)"), 30, {}),  # which is no norm
    ],
)
def test_a_norm_that_needs_float32_has_it(norm, scale, options):
    sample = {"x": normal(4, 16, scale=scale)}
    result, report = converted(normed(norm), sample, verify=True, inputs=sample, **options)
    assert "Pow" not in narrow_ops(result) and weight(result, "eps") == np.float32(1e-12)
    assert not report.graphs[0].constants


def test_a_norm_in_a_function_in_a_loop_is_scaled_there():
    model = parsed(
        f"""g (float[4,16] x) => (float[4,16] y) {{ y = Loop(count, , x) <body =
            b (int64 i, bool go, float[4,16] v) => (bool on, float[4,16] u) {{
                on = Identity(go)  u = local.Norm(v, two, eps, axis) }}> }}
        <domain: "local", opset_import: ["" : 18]>
        Norm (h, two, eps, axis) => (n) {{ {NORMS["layer"]} }}""",
        imports=', "local" : 1',
        two=2,
        eps=1e-5,
        axis=ints(-1),
        count=np.array(2),
    )
    sample = {"x": normal(4, 16, scale=60)}
    result, report = converted(model, {"x": 7 * sample["x"]}, verify=True, inputs=sample)
    assert (report.graphs[0].scaled_norms, len(result.functions)) == (1, 1)


def attention(mask, low=LOWEST):
    return parsed(
        f"""g (float[4,4] x, bool[4,4] keep) => (float[4,4] y) {{
            s = MatMul(x, w)  {MASKS[mask]}  p = Softmax(a)  y = MatMul(p, w) }}""",
        w=normal(4, 4, seed=1),
        one=1,
        zero=0,
        low=low,
    )


@pytest.mark.parametrize("mask", ["product", "where", "two masks"])
def test_a_mask_is_brought_into_range_and_a_fully_masked_row_stays_finite(mask):
    sample = {"x": normal(4, 4), "keep": np.tril(np.ones((4, 4), bool))}
    larger = sample | {"x": 7 * sample["x"]}
    result, report = converted(attention(mask), larger, verify=True, inputs=sample)
    assert not kept(report)
    (constant,) = report.graphs[0].to_dict()["constants"]
    assert constant == {"name": "low", "why": "mask", "before": LOWEST, "after": -4096}
    assert report.totals.overflow == 0
    assert np.isfinite(
        oracles.run_truly(result, sample | {"keep": sample["keep"] & False})[0]
    ).all()


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("mask", ["where", "two masks"])
def test_a_mask_of_infinities_needs_no_island(mask, rescale):
    sample = {"x": normal(4, 4), "keep": np.tril(np.ones((4, 4), bool))}
    model = attention(mask, -np.inf)
    result, report = converted(model, sample, verify=True, inputs=sample, rescale=rescale)
    assert not report.warnings
    assert not kept(report) and weight(result, "low") == -np.inf


def test_a_mask_of_infinities_hides_no_overflow():
    model = parsed(
        """g (float[2] x, bool[2] keep) => (float[2] y) {
            m = Where(keep, x, low)  [sum] a = Add(m, x)  p = Softmax(a)  y = Neg(p) }""",
        low=-np.inf,
    )
    sample = {"x": np.float32([5000, 1]), "keep": np.array([True, False])}
    _, report = converted(model, sample, verify=True, inputs=sample)
    assert kept(report)["sum"] == "activations near the limit"


@pytest.mark.parametrize(("scale", "diagonal"), [(2000, 0), (5, -1)])
def test_a_mask_stays_if_the_scores_are_large_or_a_fully_masked_row_counts(scale, diagonal):
    sample = {"x": normal(4, 4, scale=scale), "keep": np.tril(np.ones((4, 4), bool), diagonal)}
    _, report = converted(attention("product"), sample, verify=True, inputs=sample)
    assert "attention mask" in kept(report).values() and not report.graphs[0].constants


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("s = Shape<start=1>(x) f = Cast<to=1>(s) r = Sqrt(f) y = Div(x, r)", {}),
        ("n = Neg(x) y = Add(n, b)", {"b": [1e-40, 0.1, 0.2, 0.3]}),
        ("m = Mul(x, k) y = Div(m, b)", {"k": 1000, "b": 30_000}),
    ],
)
def test_precautions_that_a_run_shows_to_be_needless(body, constants):
    model = parsed(f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}", **constants)
    assert kept(converted(model)[1])
    assert not kept(converted(model, {"x": normal(3, 4)}, verify=True)[1])


CACHE = """g (float[1,8] x, float[N,8] past_key) => (float[1,8] logits, float[M,8] present_key) {
    k = MatMul(x, w)  present_key = Concat<axis=0>(past_key, k)  t = Transpose(present_key)
    s = MatMul(x, t)  p = Softmax(s)  logits = MatMul(p, present_key) }"""


def test_convert_io_takes_names():
    model, feed = parsed(CACHE, w=normal(8, 8)), {"x": normal(1, 8), "past_key": normal(3, 8)}
    result, report = converted(model, feed, verify=True, convert_io="past_*,present_*, presnt")
    public = [types(result)[name] for name in ("x", "past_key", "logits", "present_key")]
    assert (public, report.graphs[0].casts_added) == ([F32, F16, F32, F16], 2)
    assert len(report.warnings) == 1 and "'presnt' matches no input or output" in report.warnings[0]
    assert "now float16: past_key, present_key" in str(report)


@pytest.mark.parametrize("output", ["present_key", "state"])
def test_a_cache_is_filled_from_the_first_step_or_said_to_be_empty(output):
    text = CACHE.replace("N,8", "past,8").replace("present_key", output)
    _, report = converted(parsed(text, w=normal(8, 8)), verify=True)
    lengths = [shapes["past_key"][0] for shapes in report.graphs[0].input_shapes]
    assert lengths == ([0] if output == "state" else [0, 1])
    assert ("Always empty, and so unchecked: past_key" in str(report)) == (output == "state")


def test_the_make_next_step_has_one_token_a_longer_mask_and_the_next_position():
    ones, cache = np.ones((1, 3), np.int64), normal(1, 2, 3, 4)
    feed = {"input_ids": ones, "attention_mask": ones, "encoder_attention_mask": ones}
    feed |= {"position_ids": np.arange(3)[None], "past_key_values.0.key": cache[:, :, :0]}
    step = make_next_step(feed, {"present.0.key": cache})
    assert [array.shape[-1] for array in step.values()] == [1, 4, 3, 1, 4]
    assert step["position_ids"] == 3 and step["past_key_values.0.key"] is cache


STREAMS = {
    "spelled out": NORMS["rms"],
    "operator": "n = LayerNormalization<epsilon=100.0>(h, gain, bias)",
}


def stream(norm, activation="Relu"):
    """A residual stream that passes 65504 on its way to a norm."""
    return parsed(
        f"""g (float[4,64] x) => (float[4,64] y) {{
            first = MatMul(x, embed)  u = Gemm(x, up, bias)
            a = {activation}(u)  d = MatMul(a, down)
            h = Add(first, d)  {norm}  y = MatMul(n, head) }}""",
        embed=normal(64, 64, seed=1, scale=100),
        up=normal(64, 64, seed=2, scale=30),
        down=normal(64, 64, seed=3, scale=60),
        head=normal(64, 64, seed=4),
        gain=normal(64, seed=5),
        bias=normal(64, seed=6),
        two=2,
        eps=100,
        axis=ints(-1),
    )


@pytest.mark.parametrize("activation", ["Relu", "Softplus"])
@pytest.mark.parametrize("norm", STREAMS)
def test_rescaling_leaves_no_product_in_float32_and_keeps_the_function(norm, activation):
    model = stream(STREAMS[norm], activation)
    assert narrow_ops(cast_model(model, "fp16")[0])["MatMul"] < 3
    for scale in (1, 1e-3):  # at which the epsilon counts
        feed = {"x": normal(4, 64, seed=9, scale=scale)}
        result, report = converted(model, feed, error=0.003, verify=True, rescale=True)
    assert (narrow_ops(result)["MatMul"], narrow_ops(result)["Gemm"]) == (3, 1)
    shifts = report.graphs[0].shifts
    assert "head" not in shifts and not report.warnings
    wanted = np.ldexp(weight(model, "embed"), shifts["embed"]).astype(np.float16)
    assert np.array_equal(weight(result, "embed"), wanted)
    record = json.loads(next(e.value for e in result.metadata_props if e.key == "fpconv.shifts"))
    assert record["shifts"]["embed"] == [{"exponents": [shifts["embed"]]}]


def test_rescaling_is_offered_only_where_a_stream_is_kept_and_it_was_not_tried():
    def is_offered(model, **options):
        return "--rescale may convert" in str(cast_model(model, "fp16", **options)[1])

    assert is_offered(stream(NORMS["rms"]))
    assert not is_offered(stream("n = Softplus(h)"), rescale=True)
    assert not is_offered(normed(NORMS["rms"]))


def test_rescaling_leaves_a_healthy_model_alone():
    model = normed(NORMS["rms"])
    assert cast_model(model, "fp16", rescale=True)[0] == cast_model(model, "fp16")[0]


def test_what_no_shift_can_help_stays_float32_and_is_named():
    model = stream("[odd] n = Softplus(h)")
    _, report = converted(model, {"x": normal(4, 64)}, verify=True, rescale=True)
    assert "Softplus in odd needs its true scale" in report.warnings[0]


def test_a_kept_weight_is_not_shifted():
    model = stream(NORMS["rms"])
    result, _ = converted(model, {"x": normal(4, 64)}, verify=True, rescale=True, keep="embed")
    assert np.array_equal(weight(result, "embed"), weight(model, "embed"))
