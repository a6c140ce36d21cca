"""Expressions rounded at each step, against NumPy's arithmetic and MPFR's."""

import operator
import random

import gmpy2
import ml_dtypes
import numpy as np
import pytest

from fpconv import UsageError, inspect

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
NUMBERS = ["0", "1", "3", "0.1", "2048", "65504", "1e-7", "6e-5", "1e30", "inf", "nan"]


def expression(draw, number, depth=3):
    """Text, and its value in the arithmetic of `number`."""
    if not depth or draw.random() < 0.2:
        text = draw.choice(["", "-"]) + draw.choice(NUMBERS)
        return text, number(text)
    sign = draw.choice(list(OPERATORS))
    (left, a), (right, b) = (expression(draw, number, depth - 1) for _ in "ab")
    return f"({left} {sign} {right})", OPERATORS[sign](a, b)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
def test_against_numpy(dtype):
    draw = random.Random(0)
    for _ in range(100):
        with np.errstate(all="ignore"):
            text, expected = expression(draw, lambda text: dtype(float(text)), draw.randint(1, 3))
        assert repr(float(inspect(text, dtype, steps=True).exact)) == repr(float(expected)), text


@pytest.mark.parametrize(
    ("mode", "theirs"),
    [("up", gmpy2.RoundUp), ("down", gmpy2.RoundDown), ("toward-zero", gmpy2.RoundToZero)],
)
def test_directed_rounding_against_mpfr(mode, theirs):
    draw = random.Random(1)
    with gmpy2.context(gmpy2.ieee(16), round=theirs):
        for _ in range(100):
            text, expected = expression(draw, gmpy2.mpfr, 2)
            found = inspect(text, "fp16", rounding=mode, steps=True)
            assert repr(float(found.exact)) == repr(float(expected)), text


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("0.1^2", "0.0099945068359375"),
        ("2^-24", "5.9604644775390625e-08"),
        ("(-0)^-1", "-inf"),
        ("(-inf)^2", "inf"),
        ("nan^0", "1"),
        ("3^999999999", "inf"),
        ("-(1 - 1)", "-0"),
        ("1e-999999999 + 1", "1"),
        ("0x3c00", "1"),
    ],
)
def test_powers_signs_and_plain_values(text, stored):
    assert inspect(text, "fp16", steps=True).exact == stored


def test_the_error_is_that_of_the_whole_expression():
    found = inspect("2048 + 1 + 1", "fp16", steps=True)
    assert (found.exact, found.error, found.tie) == ("2048", "-2", True)
    assert [(s["input"], s["unrounded"], s["exact"]) for s in found.to_dict()["steps"]] == [
        ("2048 + 1", "2049", "2048")
    ] * 2
    cancelled = inspect("0.1 + 0.2 - 0.3", "fp16", steps=True)
    assert (cancelled.error, cancelled.relative_error) == ("-0.000244140625", None)
    assert inspect("1 / (max * 2)", "fp16", steps=True).overflow


def test_a_refusal_quotes_what_was_typed_once():
    with pytest.raises(UsageError, match=r"^'3 \+ 1': float8_e8m0fnu is decoded only"):
        inspect("3 + 1", "e8m0", steps=True)
