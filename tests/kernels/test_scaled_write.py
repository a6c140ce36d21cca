import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from fpconv.core.schemes import E8M0, FP8_BLOCK, FP8_CHANNEL, MXFP4, MXFP8, NVFP4, extents
from fpconv.kernels import scaled_write
from fpconv.kernels.scaled_rules import FloatScale, PowerOfTwoScale, TwoLevelScale
from fpconv.kernels.scaled_write import ScalingKernel, UnscalableError, find_amax

SCHEMES = (FP8_CHANNEL, FP8_BLOCK, MXFP8, MXFP4, NVFP4)
DTYPES = {BFLOAT16: ml_dtypes.bfloat16, FLOAT16: "f2", FLOAT32: "f4", FLOAT64: "f8"}
every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def normal(rows, columns, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns)).astype(np.float32)


def scale(values, scheme, source=FLOAT32, backend="numpy", search=True):
    """What the kernel gives, and its values as ml_dtypes decodes them."""
    values = values.astype(DTYPES[source])
    words, element = values.view(f"u{values.itemsize}"), scheme.element
    if scheme.has_global_scale:
        rule = TwoLevelScale(
            element, scheme.scale, FLOAT32, find_amax(words.ravel(), source), search
        )
    else:
        rule = PowerOfTwoScale(element) if scheme.scale == E8M0 else FloatScale(element, FLOAT32)
    height, width = extents(scheme.block, *values.shape)
    kernel = ScalingKernel(source, element, FLOAT32, backend, 0)
    done = kernel.scale(words, (height, width), rule, search=search)

    codes = done.elements.copy()
    if scheme.per_byte == 2:
        codes = np.stack([codes & 15, codes >> 4], axis=1)
    elements = codes.view(element.name).astype(np.float64).reshape(values.shape)
    scales = done.scales.view(scheme.scale.name).astype(np.float64)
    if scheme.has_global_scale:
        scales /= rule.global_scale
    scales = scales.reshape(-1, values.shape[1] // width).repeat(height, 0).repeat(width, 1)
    return done._replace(elements=codes), elements * scales[: len(values)]


def relative_error(decoded, values):
    return np.linalg.norm(decoded - values) / np.linalg.norm(values.astype(np.float64))


@every_scheme
@pytest.mark.parametrize("source", DTYPES, ids=str)
@settings(max_examples=5)
@given(st.integers(0, 99), st.integers(-135, 100), st.integers(0, 30), st.booleans())
def test_the_back_ends_give_the_same_bytes(scheme, source, seed, exponent, spread, search):
    random = np.random.default_rng(seed)
    if source == FLOAT16:
        exponent = exponent % 30 - 20
    sizes = 2.0 ** (exponent - random.uniform(0, spread, (130, 8)).repeat(32, 1))
    values = normal(130, 256, seed) * sizes * (random.random((130, 256)) < 0.9)
    (ours, decoded), (compiled, _) = (
        scale(values, scheme, source, backend, search) for backend in ("numpy", "numba")
    )
    assert np.array_equal(ours.elements, compiled.elements)
    assert np.array_equal(ours.scales, compiled.scales)
    assert ours.stats.to_dict() == pytest.approx(compiled.stats.to_dict(), rel=1e-4)
    assert np.isfinite(decoded).all()


@every_scheme
@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_the_statistics_describe_what_was_written(scheme, backend, size):
    values = normal(200, 256) ** 3 * np.float32(size)
    values[3] = 0
    done, decoded = scale(values, scheme, backend=backend)
    stats = done.stats
    assert (stats.elements, stats.max_abs) == (values.size, np.abs(values).max())
    assert stats.underflow == np.count_nonzero((decoded == 0) & (values != 0)) > 0
    assert stats.relative_error == pytest.approx(relative_error(decoded, values), rel=1e-4)
    assert stats.max_abs_error == pytest.approx(np.abs(decoded - values).max(), rel=1e-4)
    assert (done.scales.view(scheme.scale.name).astype(np.float64) > 0).all()


def test_the_search_comes_close_to_trying_every_scale():
    values = normal(64, 64)
    scales = np.arange(1, 127, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)
    scales = scales[:, None, None] * np.abs(values).max() / 1344
    blocks = values.reshape(-1, 16)
    tried = (blocks / scales).clip(-6, 6).astype("float4_e2m1fn").astype(np.float32) * scales
    best = np.sqrt(np.square(tried - blocks).sum(2).min(0).sum()) / np.linalg.norm(values)
    assert best <= relative_error(scale(values, NVFP4)[1], values) < best * 1.005


@pytest.mark.parametrize(
    ("scheme", "ratio"),
    [(FP8_CHANNEL, 0.93), (FP8_BLOCK, 1), (NVFP4, 0.87)],
    ids=str,
)
def test_the_search_lowers_the_error(scheme, ratio):
    values = normal(256, 256)
    plain, searched = (scale(values, scheme, search=on)[1] for on in (False, True))
    assert relative_error(searched, values) < ratio * relative_error(plain, values)


def test_a_power_of_two_is_not_searched():
    values = normal(256, 256)
    assert np.array_equal(*(scale(values, MXFP4, search=on)[1] for on in (False, True)))


@every_scheme
def test_the_search_keeps_values_that_the_scheme_already_holds(scheme):
    _, once = scale(normal(128, 128), scheme, search=False)
    assert relative_error(scale(once, scheme)[1], once) < 1e-6


@every_scheme
def test_tiles_change_nothing(scheme, monkeypatch):
    values = normal(140, 256)
    whole = scale(values, scheme)[1]
    monkeypatch.setattr(scaled_write, "TILE", 384)
    assert np.array_equal(scale(values, scheme)[1], whole)


@pytest.mark.parametrize("columns", [1, 7, 17, 100])
def test_a_row_of_any_length(columns):
    values = normal(5, columns)
    done, decoded = scale(values, FP8_CHANNEL)
    assert done.stats.elements == values.size
    assert relative_error(decoded, values) < 0.03


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (3e38, "3e")])
def test_what_has_no_scale_is_refused(backend, value, word):
    values = normal(4, 64)
    values[2, 9] = value
    for scheme in (FP8_CHANNEL, MXFP4, NVFP4):
        with pytest.raises(UnscalableError, match=word):
            scale(values, scheme, BFLOAT16, backend)
