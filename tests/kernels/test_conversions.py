"""Bits and counts of both back ends, through the public functions."""

import itertools
import zlib
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fpconv
from fpconv.arrays import casting
from fpconv.core.formats import CATALOGUE
from fpconv.core.rounding import Mode, Rounding
from fpconv.core.stats import COUNTS
from fpconv.kernels import compiled, formulas
from fpconv.kernels.conversion import Conversion, Noise, word_type
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.scalar.encode import Category, decode, encode
from tests.oracles import (
    MODES,
    SOURCES,
    TARGETS,
    WITHOUT_NAN,
    assert_same_values,
    doubles,
    expected,
    samples,
)

BACKENDS = ("numpy", "numba")


def check(values, target, backend, mode="nearest-even", saturate=None, flush=False):
    how = {"rounding": mode, "saturate": saturate, "flush_subnormals": flush, "backend": backend}
    result, stats = fpconv.cast_with_stats(values, target, **how)
    wanted, wanted_stats = expected(values, target, mode, saturate, flush)
    assert_same_values(result, wanted)
    assert stats.to_dict() == wanted_stats
    if TARGETS[target].bias not in (127, 1023):
        assert stats.zeros == np.count_nonzero(doubles(values) == 0)
    return result


def in_range(values, target):
    """What the tuned paths take."""
    return values[np.abs(doubles(values)) <= min(TARGETS[target].max, 1e30)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", SOURCES)
def test_numpy_agrees_with_the_oracles_in_every_mode(source, target):
    values = samples(source, target)
    for mode in MODES:
        result = check(values, target, "numpy", mode)
        assert (
            fpconv.cast(values, target, rounding=mode, backend="numpy").tobytes()
            == result.tobytes()
        )
    check(in_range(values, target), target, "numpy")
    check(values, target, "numpy", saturate=True, flush=True)
    if target not in WITHOUT_NAN:
        check(values, target, "numpy", "up", saturate=False)


def check_numba(source, target, mode, saturate=None, flush=False):
    values = samples(source, target)
    how = {"rounding": mode, "saturate": saturate, "flush_subnormals": flush, "seed": 5}
    for some in (values, in_range(values, target)):
        if mode != "stochastic":
            check(some, target, "numba", mode, saturate, flush)
        (ours, stats), (twin, twin_stats) = (
            fpconv.cast_with_stats(some, target, backend=backend, **how) for backend in BACKENDS
        )
        plain = (fpconv.cast(some, target, backend=backend, **how) for backend in BACKENDS)
        assert {y.tobytes() for y in (twin, *plain)} == {ours.tobytes()}
        assert stats.to_dict() == pytest.approx(twin_stats.to_dict(), rel=1e-5, abs=0)


@pytest.mark.parametrize(
    "case",
    [
        ("float32", "bfloat16", "nearest-even"),
        ("float32", "float16", "nearest-even"),
        ("float32", "float16", "stochastic"),
        ("bfloat16", "float16", "up", True, True),
        ("float16", "float32", "nearest-even"),
        ("float64", "float8_e4m3fn", "nearest-away", False),
        ("float64", "tfloat32", "stochastic"),
        ("float8_e5m2fnuz", "float4_e2m1fn", "down"),
        ("float8_e8m0fnu", "float8_e4m3fnuz", "toward-zero"),
    ],
    ids=str,
)
def test_numba_gives_the_same_bits_and_counts(case):
    check_numba(*case)


@pytest.fixture(params=["host", "avx2", "baseline"])
def each_cpu(request, monkeypatch):
    """Loops for this CPU, and for older ones whose instructions it has."""
    host = compiled.host_cpu()
    if request.param == "avx2" and "+avx2" not in host.features:
        pytest.skip("this CPU has no AVX2")
    cpu = {
        "host": host,
        "avx2": host._replace(name="haswell", features="+avx2,+f16c,+fma"),
        "baseline": host._replace(name="generic", features=""),
    }[request.param]
    monkeypatch.setattr(compiled, "host_cpu", lambda: cpu)
    monkeypatch.setattr(compiled, "_loaded", {})
    monkeypatch.setattr(casting, "_kept_caster", cache(casting._new_caster))


@pytest.mark.parametrize(
    ("source", "target"), [("float32", "float16"), ("float16", "bfloat16")], ids=str
)
def test_a_special_value_is_seen_at_any_place_on_any_cpu(each_cpu, source, target):
    """Blocks go from the quick pass to the careful one and back, and end in a part of a vector."""
    check_numba(source, target, "nearest-even")
    rng = np.random.default_rng(3)
    for size in (1, 7, 8, 15, 16, 17, 4095, 4096, 4097, *rng.integers(9000, 30_000, 9)):
        x = rng.standard_normal(size).astype(source)
        with np.errstate(over="ignore"):
            x[rng.integers(0, size, 2)] = rng.choice([np.nan, -np.inf, 65520, 1e-40, 1e-7, 0], 2)
        result = check(x, target, "numba")
        assert fpconv.cast(x, target, backend="numba").tobytes() == result.tobytes()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("source", "target"), list(itertools.product(SOURCES, TARGETS)))
def test_numba_on_every_pair(source, target):
    turn = SOURCES.index(source) + list(TARGETS).index(target)
    saturate = [None, True, None if target in WITHOUT_NAN else False, None, None][turn % 5]
    check_numba(source, target, list(Mode)[turn % 6].value, saturate, turn % 7 == 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["float16", "bfloat16"])
def test_every_float32(target):
    tiniest_normal = torch.finfo(getattr(torch, target)).tiny
    for start in range(0, 1 << 32, 1 << 20):
        x = np.arange(start, start + (1 << 20), dtype=np.int64).astype(np.uint32).view(np.float32)
        rounded = torch.from_numpy(x).to(getattr(torch, target))
        bits, y = rounded.view(torch.int16).numpy(), rounded.float().numpy()
        finite, nan = np.isfinite(x), np.isnan(x)
        flags = (nan, np.isinf(x), finite & np.isinf(y), (x != 0) & (y == 0))
        flags += ((y != 0) & (np.abs(y) < tiniest_normal), finite & (x != y))
        counts = list(map(np.count_nonzero, flags))
        for backend in BACKENDS:
            result, stats = fpconv.cast_with_stats(x, target, backend=backend, threads=1)
            same = result.view(np.int16) == bits
            assert np.where(nan, np.isnan(result), same).all() if counts[0] else same.all()
            assert list(stats.to_dict().values())[1:7] == counts
            assert np.array_equal(
                fpconv.cast(x, target, backend=backend).view("i2"), result.view("i2")
            )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "mode"),
    [
        ("float16", "stochastic"),
        ("float16", "up"),
        ("float16", "nearest-away"),
        ("bfloat16", "stochastic"),
        ("bfloat16", "down"),
        ("float8_e4m3fn", "nearest-even"),
        ("float8_e5m2fnuz", "toward-zero"),
    ],
)
def test_back_ends_agree_on_every_float32_in_range(target, mode):
    """The two round in different ways here. Beyond the range they share their formulas."""
    stop, step = int(np.float32(TARGETS[target].max).view(np.uint32)) + (1 << 20), 1 << 20
    for start, sign in itertools.product(range(0, stop, step), (0, 1 << 31)):
        x = (np.arange(start, start + step, dtype=np.uint32) | sign).view(np.float32)
        (ours, stats), (twin, twin_stats) = (
            fpconv.cast_with_stats(x, target, rounding=mode, seed=start, backend=backend)
            for backend in BACKENDS
        )
        assert np.array_equal(ours.view(np.uint8), twin.view(np.uint8))
        assert stats.to_dict() == pytest.approx(twin_stats.to_dict(), rel=1e-4, abs=0)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(CATALOGUE), st.sampled_from(list(TARGETS)), st.sampled_from(Mode))
def test_the_kernels_agree_with_the_scalar_reference(data, source, name, mode):
    """This also covers NaN payloads, which the oracles do not."""
    target = fpconv.get_format(name)
    rounding = Rounding(mode, data.draw(st.sampled_from([None, True])), data.draw(st.booleans()))
    top = min(source.max_code + 1, source.code_mask)
    pattern = st.integers(0, 2**source.bits - 1) | st.integers(top, source.code_mask)
    patterns = data.draw(st.lists(pattern, min_size=1, max_size=20))
    words = np.array(patterns, word_type(source))
    out, noise = np.empty(words.size, word_type(target)), Noise.at(3, "w", 0)
    Kernel(Conversion(source, target, target, rounding), "numpy", 0).convert(words, out, noise)
    indices = np.arange(words.size, dtype=np.uint32)
    draws = formulas.draw(indices, *map(np.uint32, noise[1:]))
    for bits, got, draw in zip(patterns, out.tolist(), draws.tolist(), strict=True):
        value = decode(bits, source)
        if value.kind is not Category.NAN or target.has_nan:
            assert got == encode(value, target, rounding, Fraction(draw, 2**31)).bits


def test_float64_is_rounded_once():
    assert fpconv.cast(np.array([65519.999]), "fp16")[0] == 65504


def test_nan_keeps_its_sign_and_top_payload():
    x = np.array([0xFFC20000, 0x7FA00000, 0x7F800001], np.uint32).view(np.float32)
    assert fpconv.cast(x, "bf16").view(np.uint16).tolist() == [0xFFC2, 0x7FA0, 0x7FC0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e-13, 1, 1e13, 1e30, 1e37])
def test_errors_hold_at_any_magnitude(backend, scale):
    x = (np.random.default_rng(1).standard_normal(CHUNK + 999) * scale).astype(np.float32)
    check(x, "bfloat16", backend)
    x[0] = 1  # exact, and maybe far larger than any error
    check(x, "bfloat16", backend)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_errors_hold_at_float64s_extremes(scale):
    x = np.random.default_rng(1).standard_normal(5000) * scale
    for backend in BACKENDS:
        check(x, "float8_e4m3fn", backend, "nearest-away", False)


@pytest.mark.parametrize(
    ("value", "low", "high"), [(1 + 2**-12, 1, 1 + 2**-10), (2**-36, 0, 2**-24)]
)
def test_stochastic_rounding_is_unbiased(value, low, high):
    count, chance = 1 << 20, (value - low) / (high - low)
    y = doubles(fpconv.cast(np.full(count, value, np.float32), "fp16", rounding="stochastic"))
    assert set(np.unique(y)) == {low, high}
    assert abs((y == high).mean() - chance) < 4 * (chance / count) ** 0.5
    assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < 0.01


def test_stochastic_bits_depend_on_seed_and_index_alone(monkeypatch):
    x = np.random.default_rng(2).standard_normal(9 * CHUNK + 5).astype(np.float32)

    def bits(**how):
        return fpconv.cast_with_stats(x, "fp16", rounding="stochastic", **how)[0].tobytes()

    first = bits(seed=1, threads=1, backend="numba")
    assert bits(seed=2, backend="numba") != first
    monkeypatch.setattr("fpconv.arrays.casting.CHUNK", 1 << 15)
    assert bits(seed=1, threads=3, backend="numpy") == first


def test_stats_add_up():
    x = samples("float32", "float16")
    parts = [fpconv.cast_with_stats(part, "fp16")[1] for part in np.array_split(x, 7)]
    assert sum(parts).to_dict() == expected(x, "float16")[1]


@pytest.mark.parametrize(
    ("target", "mode"),
    [("bfloat16", "nearest-even"), ("float16", "nearest-even"), ("float16", "up")],
)
def test_flushing_in_the_fpu_changes_no_bits_or_counts(target, mode):
    x = np.arange(1, 0x39000000, 99_991, dtype=np.uint32).view(np.float32)  # up to 2^-13
    wanted, counts = expected(x, target, mode)
    torch.set_flush_denormal(True)
    try:
        results = [
            fpconv.cast_with_stats(x, target, rounding=mode, backend=name) for name in BACKENDS
        ]
    finally:
        torch.set_flush_denormal(False)
    for result, stats in results:
        assert_same_values(result, wanted)
        assert [getattr(stats, name) for name in COUNTS] == [counts[name] for name in COUNTS]


def test_stochastic_bits_are_those_of_the_first_release():
    x = np.ldexp(np.arange(-500, 501) / 7, np.arange(1001) % 40 - 33).astype(np.float32)
    for backend in BACKENDS:
        y = fpconv.cast({"w": x}, "fp16", rounding="stochastic", seed=7, backend=backend)["w"]
        assert zlib.crc32(y) == 0x1E03DE58
