from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest

from fpconv.core.formats import CATALOGUE

DTYPES = {
    fmt.name: dtype
    for fmt in CATALOGUE
    if (dtype := getattr(np, fmt.name, None) or getattr(ml_dtypes, fmt.name, None))
}


def test_finfo_covers_all_but_two_formats():
    assert {fmt.name for fmt in CATALOGUE} - set(DTYPES) == {"tfloat32", "float16_arm"}


@pytest.mark.parametrize("name", DTYPES)
def test_limits_match_finfo(run, name):
    (row,) = run("formats", name, "--json").json
    info = ml_dtypes.finfo(DTYPES[name])
    assert (row["bits"], row["exponent_bits"]) == (info.bits, info.nexp)
    assert row["mantissa_bits"] == info.nmant
    assert row["bias"] == row["has_zero"] - info.minexp
    for limit in ("max", "smallest_normal", "smallest_subnormal", "eps"):
        assert row[limit] == float(getattr(info, limit)), limit
    assert row["decimal_digits"] == int(-np.log10(float(info.eps)))
    if row["bits"] >= 16:
        assert row["decimal_digits"] == info.precision


@pytest.mark.parametrize("name", [n for n, dtype in DTYPES.items() if dtype(1).itemsize <= 2])
def test_integers_and_specials_match_a_list_of_every_value(run, name):
    (row,) = run("formats", name, "--json").json
    patterns = np.arange(1 << row["bits"], dtype=f"u{DTYPES[name](1).itemsize}")
    with np.errstate(invalid="ignore"):
        values = patterns.view(DTYPES[name]).astype(np.float64)
    held = set(values.tolist())
    assert row["exact_integers"] == next(n for n in range(1 << 16) if n + 1 not in held)
    assert row["nan_patterns"] == np.isnan(values).sum()
    assert row["has_nan"] == np.isnan(values).any()
    assert row["has_infinity"] == np.isinf(values).any()
    assert row["has_zero"] == (values == 0).any()
    assert row["has_negative_zero"] == np.signbit(values[values == 0]).any()


def test_the_table_lists_every_name_within_80_columns(run):
    out = run("formats").out
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert "bfloat16 bf16 16 1/8/7 127 inf nan -0" in rows
    assert "bf16 3.39e+38 1.18e-38 9.18e-41 0.0078125 2 256" in rows
    assert {name for fmt in CATALOGUE for name in (fmt.name, *fmt.aliases)} <= set(out.split())
    assert max(map(len, out.splitlines())) <= 80
    assert [row["name"] for row in run("formats", "--json").json] == list(map(str, CATALOGUE))


def test_limits_beyond_float64_are_exact_text(run):
    (row,) = run("formats", "e15m112", "--json").json
    assert int(Decimal(row["max"])) == 2**16384 - 2**16271
    assert "1.19e+4932" in run("formats", "e15m112").out


def test_an_unknown_name_is_refused(run):
    run("formats", "bf17").refused("did you mean bf16", code=2)


def test_scaled_schemes_are_listed_after_the_formats(run):
    rows = [" ".join(line.split()) for line in run("formats").out.splitlines()]
    assert "mxfp4 e2m1 32 values e8m0 4.25" in rows
    (row,) = run("formats", "NVFP4", "--json").json
    assert (row["element"], row["block"], row["bits"]) == ("float4_e2m1fn", [1, 16], 4.5)
    assert "compressed-tensors" in row["layouts"]
