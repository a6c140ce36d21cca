import contextlib
import math
import random
from decimal import Decimal
from fractions import Fraction

import gmpy2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fpconv
from fpconv.core.formats import BFLOAT16, CATALOGUE, FLOAT16
from fpconv.scalar.parse import MAX_LENGTH, ambiguity, formats_for, parse

SPELLINGS = {
    "3.14": [
        *("+3.14", " 3.14\n", "3.14f", "3.14F", "3.14L", "3.14_f32", "3.14,", "3.14;", "314%"),
        *("'3.14'", '"3.14",', "“3.14”", "`3.14`", "[3.14]", "[[3.14]]", "=3.14", "≈ 3.14"),
        *("np.float32(3.14)", "Decimal('3.14')", "tensor(3.1400, dtype=torch.bfloat16)"),
        *("array([3.14], dtype=float32)", "0.314E+01", "0.314D1", "\uff13\uff0e\uff11\uff14"),
        *("\ufeff3.14", "\u200e3.14\xa0", "157/50", "157 ÷ 50", "003.140"),
    ],
    "-0.0015": [
        *("-.0015", "−1.5e−3", "–1.5E-03", "-1.5 × 10^-3", "-1.5x10^-3", "-1.5·10⁻³"),
        *("-1.5*10**-3", "- 0.0015", "-1.5 x 10^(-3)", "-0.15 %"),
    ],
    "1234567.5": [
        *("1,234,567.5", "1.234.567,5", "1 234 567.5", "1 234 567,5", "1_234_567.5"),
        *("1'234'567.5", "1\u202f234\u202f567,5", "12,34,567.5"),
    ],
    "1000000": ["1,000,000", "1.000.000", "1 000 000", "1e6", "10⁶", "1000000.", "1000000ULL"],
    "1.234": ["1.234"],
    "3.14159265": ["3.141 592 65"],
    "1/16777216": ["2^-24", "2**-24", "2⁻²⁴", "0x1p-24", "0X.8P-23F", "1/2^24", "0b1p-24"],
    "12": ["0x1.8p3", "0xcp0", "+0xc", "0xc.0", "0b1.1p3", "2^2^2 - 4", "-2^2 * -3", "(1 + 2) * 4"],
    "65504": ["max", "MAX", "65,504"],
    "1/16384": ["min", "smallest_normal"],
    "1025/1024": ["1+eps", "1 + ε"],
    "0.3": ["0.1 + 0.2"],
}


@pytest.mark.parametrize(
    ("text", "meaning"), [(text, key) for key, texts in SPELLINGS.items() for text in texts]
)
def test_spellings_are_read_exactly(text, meaning):
    assert parse(text, FLOAT16).real == Fraction(meaning)


@pytest.mark.parametrize(
    ("texts", "bits"),
    [
        (["inf", "+Infinity", "∞", "np.inf", "float('inf')", ".inf", "1.#INF"], 0x7C00),
        (["-inf", "−∞", "-math.inf"], 0xFC00),
        (["nan", "NaN", "qnan", "torch.nan", "1.#QNAN"], 0x7E00),
        (["-nan", "-nan(ind)", "-1.#IND"], 0xFE00),
        (["nan(0x5)", "nan(5)"], 0x7E05),
        (["snan(0x5)"], 0x7C05),
        (["sNaN"], 0x7D00),
        (["-0", "-0.0", "−0", "-0e999999999", "-0x0p0", "-0/3", "(-1)^1 * 0"], 0x8000),
        (["0", "0e999999999", "1-1", "-1+1", "-(-0)", "(-1)^0 * 0", "-0+0"], 0),
        (["0x4049", "0X4049", "0x40_49", "0x40 49", "0x00004049", "0x4049u", "16'h4049"], 0x4049),
        (["0b0100000001001001", "0b0100_0000_0100_1001", "0b0|10000|0001001001"], 0x4049),
        (["0 10000 0001001001", "0     10000     0001001001", "0b100000001001001"], 0x4049),
    ],
)
def test_special_values_and_patterns(texts, bits):
    assert {text: fpconv.inspect(text, "fp16").bits for text in texts} == dict.fromkeys(texts, bits)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5", "comma is ambiguous; write 1.5"),
        ("0,125", "ambiguous"),
        ("1234,567", "ambiguous"),
        ("1,5e-3", "ambiguous"),
        ("1.5, 2.5", "one value at a time"),
        ("[1, 2]", "one value at a time"),
        ("1 2", "several values"),
        ("100\t200", "several values"),
        ("1 1/2", "several values"),
        ("0x14049", "17 bits is too wide for bfloat16, which has 16"),
        ("0x40490fdb", "it fits float32"),
        ("0 1111 111", "too narrow"),
        ("3f800000", "write 0x3f800000"),
        ("2024-01-02", "date"),
        ("01/02/2024", "date"),
        ("1/0", "division by zero"),
        ("0^-1", "division by zero"),
        ("2^0.5", "not a whole number"),
        ("inf/2", "no arithmetic"),
        ("nan(0x40)", "payload is too wide"),
        ("mx", "did you mean max"),
        ("1e" + "9" * 30, "more than 17 digits"),
        ("9^9^9^9", "more than 17 digits"),
        ("1 + 1e-999999999", "too many digits"),
        ("1e999999999/1e999999998", "too many digits"),
        ("1e-99999999999999999^99999999999999999", "too many digits"),
        pytest.param("(" * 5000, "more than 100", id="deep"),
        pytest.param("1" * (MAX_LENGTH + 1), "longer than 20,000", id="long"),
        *((text, "not a number") for text in ("", "-", ".", "1e", "0x", "0b", "0b12", "1.2.3")),
        *((text, "not a number") for text in ("1½", "101₂", "3·14", "4049h", "(1", "2pi", "$5")),
    ],
)
def test_bad_input_names_its_cause(text, cause):
    with pytest.raises(fpconv.UsageError) as refusal:
        parse(text, BFLOAT16)
    assert cause in str(refusal.value)
    assert len(str(refusal.value)) < 200


def test_only_text_with_a_second_reading_gets_a_warning():
    assert "0x4049 as an integer" in ambiguity("-0x4049")
    assert not any(map(ambiguity, ["0x4049", "-0x1.8", "-0x18p1"]))
    assert "65504" in ambiguity("65,504")
    assert "100200" in ambiguity("100 200")
    assert not any(map(ambiguity, ["1,000,000", "1,000.5", "1.000", "65504", "0b1,0"]))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("3.14", "fp64 fp32 tf32 fp16 bf16"),
        ("0x4049", "fp16 bf16"),
        ("0x0001", "fp16 bf16"),
        ("0x40490fdb", "fp32"),
        ("0x400921fb54442d18", "fp64"),
        ("0x7e", "e4m3 e5m2 e4m3fnuz e5m2fnuz e8m0"),
        ("0 10000000 1001001", "bf16"),
        ("0b0_100000_100100011", "e6m9"),
    ],
)
def test_a_pattern_picks_the_formats_of_its_width(text, names):
    assert [fmt.short_name for fmt in formats_for(text)] == names.split()


def test_constants_match_mpfr():
    with gmpy2.context(precision=113):
        for name, constant in (
            ("pi", gmpy2.const_pi()),
            ("e", gmpy2.exp(1)),
            ("e^-745", gmpy2.exp(-745)),
        ):
            stored = Fraction(Decimal(fpconv.inspect(name, "e15m112").exact))
            assert stored == Fraction(*map(int, constant.as_integer_ratio()))
    assert float(fpconv.inspect("-π", "fp64").exact) == -math.pi


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_what_python_prints_is_read_as_python_reads_it(number):
    assert parse(number.hex(), FLOAT16).real == Fraction(number)
    assert parse(repr(number), FLOAT16).real == Fraction(repr(number))
    assert parse(f"{number:,.2f}", FLOAT16).real == Fraction(f"{number:.2f}")


PIECES = [
    *"0129.,-+*/^()_ '%epxbf",
    "0x",
    "0b",
    "nan",
    "inf",
    "max",
    "pi",
    "999999999",
    *"²٣½∞\n\x00",
]


def test_any_text_gives_a_pattern_or_one_of_our_errors():
    draw, accepted = random.Random(0), 0
    for _ in range(2000):
        text, fmt = "".join(draw.choices(PIECES, k=draw.randrange(1, 7))), draw.choice(CATALOGUE)
        with contextlib.suppress(fpconv.Error):
            assert 0 <= fpconv.inspect(text, fmt).bits < 1 << fmt.bits, text
            accepted += 1
    assert 100 < accepted < 1500
