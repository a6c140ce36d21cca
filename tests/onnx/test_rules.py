"""What is known to break stays float32, with nothing run."""

import numpy as np
import pytest

from fpconv.onnx import cast_model
from tests.onnx import oracles
from tests.onnx.graphs import (
    F16,
    F32,
    converted,
    kept,
    narrow_ops,
    normal,
    parsed,
    refusal,
    types,
    weight,
)

LOWEST = float(np.finfo(np.float32).min)


def ints(*values):
    return np.array(values, np.int64)


def assert_exact(model, result, feed, output=0):
    assert np.array_equal(oracles.run_truly(result, feed)[output], oracles.run(model, feed)[output])


NORMS = {
    "rms": "s = Pow(h, two) m = ReduceMean(s, axis) e = Add(m, eps) r = Sqrt(e) n = Div(h, r)",
    "rms by Mul": "s = Mul(h, h) m = ReduceMean(s, axis) e = Add(m, eps) r = Sqrt(e) "
    "i = Reciprocal(r) n = Mul(h, i)",
    "rms behind casts": "c = Cast<to=1>(h) s = Pow(c, two) m = ReduceMean(s, axis) r = Sqrt(m) "
    "i = Div(two, r) n = Mul(h, i)",
    "layer": "u = ReduceMean(h, axis) d = Sub(h, u) s = Pow(d, two) m = ReduceMean(s, axis) "
    "e = Add(m, eps) r = Sqrt(e) n = Div(d, r)",
    "layer by moments": "u = ReduceMean(h, axis) s = Mul(h, h) m = ReduceMean(s, axis) "
    "q = Mul(u, u) v = Sub(m, q) e = Add(v, eps) r = Sqrt(e) d = Sub(h, u) n = Div(d, r)",
    "l2": "r = ReduceL2(h, axis) c = Clip(r, eps) z = Shape(h) e = Expand(c, z) n = Div(h, e)",
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_spelled_out_norm_stays_whole(norm):
    model = parsed(
        f"""g (float[2,16] x) => (float[2,16] y) {{
            h = MatMul(x, w)  {NORMS[norm]}  y = MatMul(n, w) }}""",
        w=normal(16, 16),
        two=2,
        eps=1e-5,
        axis=ints(-1),
    )
    result, report = converted(model, {"x": normal(2, 16, scale=300)})
    assert narrow_ops(result) == {"MatMul": 2}
    assert "spelled-out norm" in kept(report).values()
    assert report.graphs[0].casts_added == 4


def test_all_turns_the_norm_rule_off():
    text = f"g (float[2,16] h) => (float[2,16] n) {{ {NORMS['rms']} }}"
    model = parsed(text, two=2, eps=1e-3, axis=ints(-1))
    result, _ = converted(model, {"h": normal(2, 16)}, all=True)
    assert narrow_ops(result).total() == 5


def test_shape_arithmetic_through_floats_is_exact():
    model = parsed(
        """g (float[N] x, float[1] factor) => (float[M] y) {
            s = Shape(x)  f = Cast<to=1>(s)  g = Mul(f, factor)  h = Floor(g)  n = Cast<to=7>(h)
            r = Relu(x)  y = Slice(r, zero, n) }""",
        zero=ints(0),
    )
    result, _ = converted(model, {"x": normal(4098), "factor": np.float32([0.5])})
    assert oracles.run_truly(result, {"x": normal(4098), "factor": np.float32([0.5])})[0].shape == (
        2049,
    )
    assert narrow_ops(result)["Relu"] == 1


def test_range_and_positions_are_exact():
    model = parsed(
        """g (float[2051] x) => (float[2051] y, float[2051] steps) {
            steps = Range(zero, end, one)  angle = Mul(steps, rate)
            s = Sin(angle)  y = Mul(x, s) }""",
        opset=22,
        zero=0,
        end=2051,
        one=1,
        rate=0.7,
    )
    feed = {"x": normal(2051)}
    result, _ = converted(model, feed, error=0.002)
    assert_exact(model, result, feed, output=1)
    assert narrow_ops(result) == {"Mul": 1}


def test_a_count_too_large_for_float16_divides_in_float32():
    model = parsed(
        """g (float[N] x) => (float y) {
            n = Size(x)  f = Cast<to=1>(n)  m = ReduceMax<keepdims=0>(x)  y = Div(m, f) }"""
    )
    converted(model, {"x": normal(70_000)})


def test_resize_scales_and_a_constant_shared_with_them():
    model = parsed(
        """g (float[1,1,1,3000] x) => (float[1,1,1,M] y, float[4] z) {
            scales = Mul(base, one)  y = Resize<mode="nearest">(x, , scales)
            m = ReduceMax<keepdims=0>(x)  z = Mul(m, base) }""",
        base=[1, 1, 1, 0.6831],
        one=1,
    )
    result, _ = converted(model, {"x": normal(1, 1, 1, 3000)})
    assert weight(result, "base")[3] == np.float32(0.6831)
    assert narrow_ops(result) == {"Resize": 1, "ReduceMax": 1, "Mul": 1}


@pytest.mark.parametrize("opset", [13, 21])
def test_quantisation_is_untouched(opset):
    model = parsed(
        """g (float[4,64] x) => (float[4,64] y, float[4,64] z) {
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
            a = Add(d, d)  p = QuantizeLinear(a, scales)  y = DequantizeLinear(p, scales)
            z = Tanh(y) }""",
        opset=opset,
        scale=0.0123,
        zero=np.array(0, np.int8),
        scales=np.abs(normal(64)) / 50 + 0.01,
    )
    feed = {"x": normal(4, 64)}
    result, _ = converted(model, feed)
    assert np.array_equal(oracles.run_truly(result, feed)[0], oracles.run(model, feed, False)[0])
    assert narrow_ops(result) == {"Tanh": 1}


def test_the_sums_of_an_integer_product_are_scaled_in_float32():
    model = parsed(
        """g (float[2,256] x) => (float[2,8] y) {
            q, scale, zero = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, zero)
            f = Cast<to=1>(i)  s = Mul(scale, w_scale)  p = Mul(f, s)  y = Relu(p) }""",
        w=np.full((256, 8), 60, np.int8),
        w_scale=1e-5,
    )
    result, _ = converted(model, {"x": np.abs(normal(2, 256))})
    assert narrow_ops(result) == {"Relu": 1}


@pytest.mark.parametrize("value", [30000, 1e6, -1e6, 1e-12])
@pytest.mark.parametrize("stored", ["initializer", "double", "fill"])
def test_a_constant_out_of_range_is_neither_clamped_nor_zeroed(value, stored):
    maker = {
        "initializer": "",
        "double": "c = Cast<to=1>(wide)",
        "fill": f"s = Shape(x) c = ConstantOfShape<value=float[1]{{{float(value)}}}>(s)",
    }[stored]
    constants = {
        "initializer": {"c": value},
        "double": {"wide": np.array(float(value))},
        "fill": {},
    }
    model = parsed(
        f"""g (float[8] x) => (float[8] y) {{
            {maker}  t = Tanh(x)  [scale] p = Mul(t, c)  a = Add(p, p)  y = Add(a, p) }}""",
        **constants[stored],
    )
    result, report = converted(model, {"x": normal(8)})
    assert narrow_ops(result) == {"Tanh": 1}
    assert kept(report)["scale"] == "constant out of range"
    assert (report.totals.overflow, report.totals.underflow) == (0, 0)


@pytest.mark.parametrize("use", ["y = Log(e)", "r = Sqrt(e) y = Div(x, r)"])
def test_a_tiny_epsilon_still_guards(use):
    text = f"g (float[3] x) => (float[3] y) {{ a = Abs(x) e = Add(a, eps) {use} }}"
    result, _ = converted(parsed(text, eps=1e-12), {"x": np.float32([0, 1, 2])})
    assert narrow_ops(result) == {"Abs": 1}


def test_clipping_at_the_float32_limit_does_not_spread():
    text = "g (float[8] x) => (float[8] y) { c = Clip(x, zero, top) y = Neg(c) }"
    result, _ = converted(parsed(text, zero=0, top=-LOWEST), {"x": normal(8)})
    assert narrow_ops(result) == {"Neg": 1}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"verify": True},
        {"weights_only": True},
        {"all": True},
        {"rescale": True, "verify": True},
    ],
)
@pytest.mark.parametrize("event", ["overflow", "underflow"])
def test_a_weight_that_the_target_would_destroy_stays_and_is_counted(event, options):
    w = normal(64, 64, scale=1 if event == "overflow" else 1e-10)
    w[5, 5] *= 1e5 / w[5, 5] if event == "overflow" else 1
    model = parsed("g (float[2,64] x) => (float[2,64] y) { r = Abs(x) y = MatMul(r, w) }", w=w)
    result, report = converted(model, {"x": normal(2, 64)}, **options)
    assert np.array_equal(weight(result, "w"), w)
    (row,) = report.tensors
    assert (row.kept, row.stats.max_abs) == ("constant out of range", np.abs(w).max())
    assert getattr(row.stats, event) == (1 if event == "overflow" else w.size)
    assert f"--fail-on {event} failed" in str(refusal(model, fail_on=event, **options))


def test_a_bfloat16_weight_past_the_range_of_float16_survives():
    w = normal(64, 64)
    w[5, 5] = 2.0**17
    model = parsed("g (float[2,64] x) => (float[2,64] y) { r = Abs(x) y = MatMul(r, w) }", w=w)
    result, _ = converted(cast_model(model, "bf16", verify=False)[0])
    assert weight(result, "w")[5, 5] == 2.0**17


def test_stray_tiny_values_in_a_matrix_are_counted():
    w = normal(64, 64)
    w[:3, 0] = 1e-12
    model = parsed("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=w)
    result, report = converted(model, {"x": normal(2, 64)})
    assert (types(result)["w"], report.totals.underflow) == (F16, 3)


MASKS = {
    "product": "f = Cast<to=1>(keep) i = Sub(one, f) m = Mul(i, low) u = Identity(m) a = Add(s, u)",
    "where": "a = Where(keep, s, low)",
    "two masks": "m = Where(keep, zero, low) b = Add(s, m) c = Add(b, m) a = Max(c, low)",
    "input": "m = Identity(bias) a = Add(s, m)",
}


@pytest.mark.parametrize("to", ["fp16", "bf16"])
@pytest.mark.parametrize("low", [LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("mask", MASKS)
def test_a_fully_masked_row_gives_no_nan(mask, low, to):
    model = parsed(
        f"""g (float[4,4] x, bool[4,4] keep, float[4,4] bias) => (float[4,4] y) {{
            s = MatMul(x, w)  {MASKS[mask]}  p = Softmax(a)  y = MatMul(p, w) }}""",
        w=normal(4, 4, seed=1),
        one=1,
        zero=0,
        low=low,
    )
    keep = np.tril(np.ones((4, 4), bool), -1)
    feed = {"x": normal(4, 4), "keep": keep, "bias": np.where(keep, 0, low).astype(np.float32)}
    if to == "bf16" and low != LOWEST and mask != "input":
        feed["keep"] = ~keep.T  # in range for bfloat16: no row is masked whole
    result, report = converted(model, feed, to=to, error=0.002 if to == "fp16" else 0.02)
    assert narrow_ops(result)["MatMul"] == 2
    assert report.totals.relative_error > 1e-8


def test_convert_io_leaves_a_mask_input_wide_and_says_so():
    model = parsed(
        """g (float[4,4] x, float[4,4] bias) => (float[4,4] y) {
            s = MatMul(x, x)  a = Add(s, bias)  y = Softmax(a) }"""
    )
    result, report = converted(model, convert_io=True)
    assert [v.type.tensor_type.elem_type for v in result.graph.input] == [F16, F32]
    assert "bias (may mask a softmax)" in report.warnings[0]


@pytest.mark.parametrize(("reduction", "narrow"), [("none", 1), ("add", 0), ("max", 0)])
def test_a_scatter_that_reduces_is_kept_for_older_runtimes(reduction, narrow):
    text = f'g (float[4] x) => (float[4] y) {{ y = ScatterND<reduction="{reduction}">(x, at, v) }}'
    result, _ = converted(parsed(text, at=np.array([[1], [2]]), v=[1, 2]), {"x": normal(4)})
    assert narrow_ops(result)["ScatterND"] == narrow


def test_an_attribute_out_of_range_keeps_its_node():
    model = parsed("g (float[4,4] x) => (float[4,4] y) { [gemm] y = Gemm<alpha=1e6>(x, x) }")
    assert kept(cast_model(model, "fp16", verify=False)[1]) == {"gemm": "constant out of range"}
