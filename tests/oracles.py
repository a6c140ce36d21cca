"""Answers that owe nothing to fpconv's code: ml_dtypes decodes, gfloat rounds, NumPy counts."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as known

MODES = {
    "nearest-even": gfloat.RoundMode.TiesToEven,
    "nearest-away": gfloat.RoundMode.TiesToAway,
    "toward-zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


def _info(name, exponent, mantissa, bias=None, *, infinity=True, nans=None, negative_zero=True):
    return gfloat.FormatInfo(
        name,
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=2 ** (exponent - 1) - 1 if bias is None else bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if infinity else gfloat.Domain.Finite,
        has_nz=negative_zero,
        num_high_nans=2**mantissa - 1 if nans is None else nans,
        has_subnormals=True,
        is_twos_complement=False,
    )


TARGETS = {
    "float64": known.format_info_binary64,
    "float32": known.format_info_binary32,
    "tfloat32": _info("tf32", 8, 10),
    "float16": known.format_info_binary16,
    "bfloat16": known.format_info_bfloat16,
    "float16_arm": _info("ahp", 5, 10, infinity=False, nans=0),
    "float8_e4m3fn": known.format_info_ocp_e4m3,
    "float8_e5m2": known.format_info_ocp_e5m2,
    "float8_e4m3fnuz": _info("e4m3fnuz", 4, 3, 8, infinity=False, nans=0, negative_zero=False),
    "float8_e5m2fnuz": _info("e5m2fnuz", 5, 2, 16, infinity=False, nans=0, negative_zero=False),
    "float6_e2m3fn": known.format_info_ocp_e2m3,
    "float6_e3m2fn": known.format_info_ocp_e3m2,
    "float4_e2m1fn": known.format_info_ocp_e2m1,
    "e6m9": _info("e6m9", 6, 9),
    "e7m23": _info("e7m23", 7, 23),
    "e10m30": _info("e10m30", 10, 30),
}
WITHOUT_NAN = ("float16_arm", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")
SOURCES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", *WITHOUT_NAN[1:]),
)


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def doubles(array):
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.float64)


def samples(source, target):
    """Every pattern of a narrow source. For a wide one, boundary exponents crossed with ties."""
    dtype = dtype_of(source)
    info = ml_dtypes.finfo(dtype)
    if info.bits <= 16:
        values = np.arange(2**info.bits).astype(f"u{dtype.itemsize}").view(dtype)
    else:
        to, bias, word = TARGETS[target], info.maxexp - 1, f"u{dtype.itemsize}"
        lowest = 1 - to.bias
        edges = [*range(lowest - min(to.precision, 12) - 3, lowest + 2), lowest - to.precision, 0]
        edges += [to.emax - 1, to.emax, to.emax + 1, -bias, 1 - bias, bias, bias + 1]
        fields = np.unique(np.clip(np.array(edges) + bias, 0, 2 * bias + 1)).astype(word)
        full = 2**info.nmant - 1
        patterns = [
            (pattern + nudge) & full
            for bit in range(info.nmant)
            for pattern in (1 << bit, 3 << bit, full << bit, 0)
            for nudge in (-1, 0, 1)
        ]
        crossed = (fields[:, None] << info.nmant | np.array(patterns, word)).ravel()
        anything = np.frombuffer(np.random.default_rng(0).bytes(2000 * dtype.itemsize), word)
        values = np.concatenate([crossed, crossed | 1 << info.bits - 1, anything]).view(dtype)
    return values[~np.isnan(doubles(values))] if target in WITHOUT_NAN else values


def expected(values, target, mode="nearest-even", saturate=None, flush=False):
    """The rounded values as float64, and the statistics."""
    info, x = TARGETS[target], doubles(values)
    has_infinity = info.domain == gfloat.Domain.Extended
    saturate = not has_infinity if saturate is None else saturate
    finite = np.isfinite(x)
    clean = np.where(finite, x, 0)
    with np.errstate(all="ignore"):
        y = gfloat.round_ndarray(info, clean, MODES[mode], sat=True)
        if target == "float64":  # nothing rounds, and gfloat's own arithmetic would overflow
            y = clean
        # Half of a large value rounds alike, and shows what an unbounded exponent would give.
        half = gfloat.round_ndarray(info, clean / 2, MODES[mode], sat=True)
        overflow = (np.abs(clean) > info.max) & (np.abs(half) > info.max / 2)
    inward = (mode == "toward-zero") | ((mode == "up") & (x < 0)) | ((mode == "down") & (x > 0))
    past = np.copysign(np.inf if has_infinity else np.nan, x)
    if not saturate:
        y = np.where(overflow & ~inward, past, y)
    if flush:
        y = np.where(np.abs(y) < info.smallest_normal, 0, y)
    clamps = saturate and not has_infinity
    y = np.where(np.isinf(x), np.copysign(info.max, x) if clamps else past, y)
    y = np.where(np.isnan(x), np.nan, y)
    y = np.where(y == 0, np.copysign(0, x) if info.has_nz else 0, y)

    good = finite & ~overflow
    error = np.abs(y[good] - x[good])
    counts = {
        "nan": np.isnan(x),
        "inf": np.isinf(x),
        "overflow": overflow,
        "underflow": finite & (x != 0) & (y == 0),
        "subnormal": (y != 0) & (np.abs(y) < info.smallest_normal),
        "inexact": finite & (x != y),
    }
    stats = {"elements": x.size} | {name: int(flags.sum()) for name, flags in counts.items()}
    stats["max_abs"] = np.abs(clean).max(initial=0)
    stats["max_abs_error"] = pytest.approx(error.max(initial=0), rel=1e-6, abs=0)
    stats["relative_error"] = pytest.approx(norm_ratio(error, x[good]), rel=2e-4, abs=1e-300)
    return y, stats


def norm_ratio(top, bottom):
    a, b = np.abs(top).max(initial=0), np.abs(bottom).max(initial=0)
    return a / b * np.linalg.norm(top / a) / np.linalg.norm(bottom / b) if a and b else 0


def assert_same_values(got, wanted):
    """Signs of zeros count, and NaNs are compared by class."""
    got, wanted = doubles(got), doubles(wanted)
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()
