import decimal
import random
import struct
from decimal import Decimal
from fractions import Fraction

import gmpy2
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fpconv
from fpconv import inspect
from fpconv.core.formats import CATALOGUE

SMALL = [fmt for fmt in CATALOGUE if fmt.bits <= 8]
MPFR_MODES = {
    "nearest-even": gmpy2.RoundToNearest,
    "toward-zero": gmpy2.RoundToZero,
    "up": gmpy2.RoundUp,
    "down": gmpy2.RoundDown,
}


def fraction(text):
    return Fraction(Decimal(text))


def test_every_fact_of_one_value():
    assert inspect("3.14", "bf16").to_dict() == {
        "input": "3.14",
        "format": "bfloat16",
        "bits": "0x4049",
        "class": "normal",
        "sign": 0,
        "exponent": 128,
        "mantissa": 73,
        "exact": "3.140625",
        "shortest": "3.14",
        "hex_float": "0x1.92p+1",
        "rounded": "up",
        "tie": False,
        "overflow": False,
        "underflow": False,
        "error": "0.000625",
        "relative_error": "0.00019904458598726115",
        "ulp_error": "0.04",
        "ulp": "0.015625",
        "previous": "3.125",
        "next": "3.15625",
        "quiet": None,
        "payload": None,
    }


@pytest.mark.parametrize(
    ("text", "name", "options", "expected"),
    [
        ("65519.999", "fp16", {}, {"exact": "65504", "overflow": False, "next": "inf"}),
        ("65520", "fp16", {}, {"exact": "inf", "overflow": True, "error": "inf", "next": None}),
        ("-65520", "fp16", {}, {"rounded": "down", "error": "-inf", "next": "-65504"}),
        ("70000", "fp16", {"saturate": True}, {"error": "-4496", "overflow": True}),
        ("500", "e4m3", {}, {"exact": "448", "overflow": True, "next": None}),
        ("500", "e4m3", {"saturate": False}, {"class": "nan", "overflow": True, "error": None}),
        ("-inf", "e4m3", {}, {"exact": "-448", "rounded": "up", "overflow": False}),
        ("inf", "fp16", {}, {"rounded": "exact", "error": "0", "previous": "65504", "ulp": None}),
        ("2^-25", "fp16", {}, {"exact": "0", "underflow": True, "tie": True}),
        ("2^-25", "fp16", {"rounding": "nearest-away"}, {"bits": "0x0001", "class": "subnormal"}),
        ("-1e-6", "fp16", {"flush_subnormals": True}, {"exact": "-0", "underflow": True}),
        ("0x0001", "fp16", {"flush_subnormals": True}, {"class": "subnormal", "previous": "0"}),
        ("-0", "e4m3fnuz", {}, {"bits": "0x00", "rounded": "exact"}),
        ("2049", "fp16", {}, {"exact": "2048", "tie": True, "previous": "2047", "next": "2050"}),
        ("2049." + "0" * 30 + "1", "fp16", {}, {"exact": "2050", "tie": False}),
        ("0xfd01", "fp16", {}, {"exact": "-nan", "quiet": False, "payload": 0x101, "next": None}),
        ("1/3", "bf16", {}, {"error": "0.00065104166666666667"}),
        ("pi", "fp64", {}, {"error": "-1.2246467991473532e-16"}),
        ("3.14", "tf32", {}, {"bits": "0x20248", "exact": "3.140625"}),
        ("0.25", "e8m0", {}, {"bits": "0x7d", "previous": "0.125", "next": "0.5"}),
        ("max", "ahp", {}, {"bits": "0x7fff", "exact": "131008"}),
        ("1e999999999", "fp64", {}, {"exact": "inf", "overflow": True}),
        ("1e999999999", "fp16", {"saturate": True}, {"error": "-1e+999999999"}),
        ("-1e-999999999", "fp16", {}, {"exact": "-0", "error": "1e-999999999"}),
        ("2^-999999999", "e15m112", {"rounding": "up"}, {"mantissa": 1, "exponent": 0}),
        ("0x1p999999999", "fp32", {"rounding": "down"}, {"bits": "0x7f7fffff"}),
    ],
)
def test_edges(text, name, options, expected):
    facts = inspect(text, name, **options).to_dict()
    assert {key: facts[key] for key in expected} == expected


@pytest.mark.parametrize("mode", MPFR_MODES)
@pytest.mark.parametrize("name", ["fp64", "fp32", "tf32", "fp16", "bf16", "e5m2", "e6m9", "e9m70"])
def test_rounding_and_error_match_mpfr(name, mode):
    fmt = fpconv.get_format(name)
    lowest = fmt.min_exponent - fmt.mantissa_bits
    limits = {"emin": lowest + 1, "emax": fmt.max_exponent + 1, "subnormalize": True}
    draw = random.Random(name)
    for _ in range(60):
        # A value or a tie, anywhere in the range, and perhaps a hair to one side of it.
        code = draw.choice([0, 1, fmt.min_normal_code, fmt.max_code, draw.randrange(fmt.max_code)])
        low, high = fmt.magnitude(code), fmt.magnitude(code + 1)
        share = draw.choice([Fraction(1, 2), 1]) + draw.choice([-1, 0, 1]) * Fraction(1, 10**40)
        number = draw.choice([-1, 1]) * (low + (high - low) * share)
        with gmpy2.context(precision=fmt.mantissa_bits + 1, round=MPFR_MODES[mode], **limits):
            expected = gmpy2.mpfr(gmpy2.mpq(number))
        found = inspect(number, fmt, rounding=mode)
        assert found.sign == gmpy2.is_signed(expected)
        if gmpy2.is_infinite(expected):
            assert (found.class_, found.overflow) == ("infinity", True)
            continue
        stored = Fraction(*map(int, expected.as_integer_ratio()))
        assert fraction(found.exact) == stored
        assert fraction(found.error) == stored - number
        in_ulps = (stored - number) / fraction(found.ulp)
        assert float(found.ulp_error) == pytest.approx(float(in_ulps), rel=1e-15, abs=0)


@pytest.mark.parametrize("fmt", SMALL, ids=str)
def test_every_pattern_matches_ml_dtypes_and_reads_back(fmt):
    values = np.arange(1 << fmt.bits, dtype=np.uint8).view(getattr(ml_dtypes, fmt.name))
    values = values.astype(np.float64)
    ladder = sorted(set(values[~np.isnan(values)].tolist()))
    for bits, value in enumerate(values.tolist()):
        found = inspect(hex(bits), fmt)
        if np.isnan(value):
            assert found.class_ == "nan"
            continue
        assert float(found.exact).hex() == float.fromhex(found.hex_float).hex() == value.hex()
        place = ladder.index(value)
        expected = [None, *ladder, None][place : place + 3 : 2]
        assert [near and float(near) for near in (found.previous, found.next)] == expected
        assert inspect(found.shortest, fmt).bits == bits


def assert_matches_numpy(bits, dtype):
    value = np.array(bits, f"u{np.dtype(dtype).itemsize}").view(dtype)[()]
    found = inspect(hex(bits), dtype)
    if np.isnan(value):
        assert found.class_ == "nan"
        return
    assert Decimal(found.exact) == Decimal(float(value))
    assert Decimal(found.shortest) == Decimal(np.format_float_scientific(value, unique=True))
    if np.isfinite(value):
        with np.errstate(over="ignore"):
            assert float(found.previous) == np.nextafter(value, dtype(-np.inf))
            assert float(found.next) == np.nextafter(value, dtype(np.inf))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_digits_and_neighbours_match_numpy(dtype):
    fmt = fpconv.get_format(dtype)
    draw = random.Random(0)
    for _ in range(150):
        bits = draw.getrandbits(fmt.bits)
        assert_matches_numpy(bits, dtype)
        assert_matches_numpy(bits & -fmt.min_normal_code, dtype)  # the gaps around it differ


@pytest.mark.exhaustive
def test_every_float16_matches_numpy():
    for bits in range(1 << 16):
        assert_matches_numpy(bits, np.float16)


def test_the_longest_value_reads_back():
    found = inspect("0x" + "f" * 28, "e15m112")
    assert len(found.exact) > 11_000
    for text in (found.exact, found.shortest, found.hex_float):
        assert inspect(text, "e15m112").bits == found.bits


@given(st.floats(allow_nan=False))
def test_a_float_is_taken_at_its_exact_value(number):
    found = inspect(number, "fp64")
    assert (found.bits, found.rounded) == (np.float64(number).view(np.uint64), "exact")


def test_other_python_numbers():
    assert inspect(0x4049, "fp32").exact == "16457"
    assert inspect(10**5000, "fp64").overflow
    assert inspect(np.int64(-3), "fp16").exact == "-3"
    assert inspect(Decimal("0.1"), "fp64").error == inspect("0.1", "fp64").error != "0"
    assert inspect(np.float32(0.1), "fp64").exact == "0.100000001490116119384765625"
    assert inspect(ml_dtypes.bfloat16(3.14), ml_dtypes.bfloat16).bits == 0x4049
    assert inspect(float("nan"), "fp16").class_ == "nan"
    third = np.longdouble(1) / 3
    assert fraction(inspect(third, "e15m112").exact) == Fraction(*third.as_integer_ratio())


def test_the_callers_decimal_context_changes_nothing():
    texts = ("0.1", "1/3", "pi", "-1e999999999")
    expected = [inspect(text, "fp64", saturate=True) for text in texts]
    with decimal.localcontext(prec=2, Emax=9, traps=[decimal.Inexact]):
        assert [inspect(text, "fp64", saturate=True) for text in texts] == expected


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (("nan", "fp4"), {}, "has no NaN"),
        (("3", "e8m0"), {}, "decoded only"),
        (("-2", "e8m0"), {}, "decoded only"),
        (("1", "fp16"), {"rounding": "stochastic"}, "no single result"),
        (([1, 2], "fp16"), {}, "type list"),
    ],
)
def test_refusals(arguments, options, cause):
    with pytest.raises(fpconv.Error, match=cause):
        inspect(*arguments, **options)


@pytest.mark.parametrize(("name", "context"), [("fp32", gmpy2.ieee(32)), ("fp64", gmpy2.ieee(64))])
def test_a_literal_beside_a_tie_rounds_once(name, context):
    """A parser that goes through a double rounds these twice. MPFR reads each at full length."""
    draw, precision = random.Random(0), context.precision
    for _ in range(25):
        tie = (draw.getrandbits(precision - 1) | 1 << precision - 1) * 2 + 1
        power = draw.randrange(context.emin - 2, context.emax - 1) - precision - 80
        for significand in ((tie << 80) - 1, tie << 80, (tie << 80) + 1):
            digits = f"{significand * 5**-power}e{power}" if power < 0 else significand << power
            for text in (f"{significand:#x}p{power}", f"-{digits}"):
                with gmpy2.context(context):
                    wanted = float(gmpy2.mpfr(text))
                assert Decimal(inspect(text, name).exact) == Decimal(wanted), text


@pytest.mark.parametrize("stride", [97, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_each_float16_as_a_decimal_has_the_bits_that_struct_gives(stride):
    for half in range(0, 0x7C00, stride):
        (value,) = struct.unpack(">e", half.to_bytes(2))
        for name, code in (("fp16", ">e"), ("fp32", ">f"), ("fp64", ">d")):
            found = inspect(str(Decimal(value)), name)
            assert found.bits == int.from_bytes(struct.pack(code, value))
            assert Decimal(found.exact) == Decimal(value)
