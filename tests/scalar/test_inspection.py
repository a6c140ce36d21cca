import random
import re

import pytest

from fpconv import get_format, inspect
from fpconv.core.formats import CATALOGUE
from fpconv.core.rounding import Rounding
from fpconv.scalar.describe import deterministic_rounding
from fpconv.scalar.explain import facts
from fpconv.scalar.view import binary, draw_result
from fpconv.tui.panels import number_line

FORMATS = [*CATALOGUE, *map(get_format, ("e6m9", "e2m70", "e15m112", "e15m1"))]


def drawn(text, formats, width=80):
    results = [inspect(text, fmt) for fmt in formats]
    return [line.plain.rstrip() for line in draw_result(results, Rounding(), width)]


def explained(text, name, rounding="nearest-even", saturate=None, flush=False):
    found = inspect(text, name, rounding=rounding, saturate=saturate, flush_subnormals=flush)
    return dict(facts(found, deterministic_rounding(rounding, saturate, flush)))


def test_the_ruler_numbers_the_bits_under_it():
    assert drawn("3.14", ["fp32"])[2:6] == [
        "31    30    23  22    16      8       0",
        "╷     ┌─┬───┬┐  ┌─┬───┬───┬───┬───┬───┐",
        "0     10000000  10010001111010111000011",
        "sign  exponent  mantissa",
    ]


def test_binary_points_line_up():
    assert drawn("-3.14", ["fp32", "fp16", "fp4"])[1:5] == [
        "   sign exponent mantissa",
        "fp32  1 10000000 10010001111010111000011",
        "fp16  1    10000 1001001000",
        "e2m1  1       10 1",
    ]


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("-0", "fp16", "negative zero"),
        ("0", "fp16", "every bit is clear"),
        ("inf", "fp16", "infinity: the exponent is all ones"),
        ("0x7e05", "fp16", "quiet NaN with payload 0x5"),
        ("0x7c05", "fp16", "signalling NaN with payload 0x5"),
        ("nan", "e4m3", "no payload"),
        ("0x80", "e4m3fnuz", "in place of negative zero"),
    ],
)
def test_special_values_get_words_and_no_formula(text, name, words):
    rows = explained(text, name)
    assert words in rows["class"]
    assert "formula" not in rows


def test_a_subnormal_has_no_leading_one():
    rows = explained("0x0003", "fp16")
    assert "no leading 1" in rows["class"]
    assert "2 of 11 significant bits" in rows["class"]
    assert rows["formula"] == "(-1)^0 × 2^-14 × 3/2^10"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("1e5", "fp16"), "past the largest value, 65504, so it became inf"),
        (("1e5", "e4m3"), "448, so it saturated"),
        (("1e5", "e4m3", "nearest-even", False), "it became nan"),
        (("1e5", "fp16", "toward-zero"), "rounding toward-zero stopped there"),
        (("inf", "e4m3"), "no infinity"),
        (("-1e-9", "fp16"), "underflow: not zero, but rounded up to zero"),
        (("1e-6", "fp16", "up", None, True), "flushed"),
        (("257", "bf16"), "down, from a tie"),
    ],
)
def test_rounding_is_explained(arguments, words):
    assert words in explained(*arguments)["rounded"]


def test_the_gap_changes_at_a_power_of_two():
    assert explained("256", "bf16")["gap"] == "2^0 = 1 below, 2^1 = 2 above"
    assert explained("-256", "bf16")["gap"] == "2^1 = 2 below, 2^0 = 1 above"
    assert explained("min", "e4m3")["gap"] == "2^-9 = 0.001953125"
    assert explained("4", "e8m0")["gap"] == "2^1 = 2 below, 2^2 = 4 above"


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_all_that_is_printed_fits_and_reads_back(fmt):
    draw = random.Random(0)
    for bits in (1, fmt.max_code, *(draw.getrandbits(fmt.bits) for _ in range(5))):
        lines = drawn(hex(bits), [fmt])
        assert max(map(len, lines)) <= 80
        rows = explained(hex(bits), fmt)
        forms = [binary(bits, fmt), rows["hex"].split()[0]]
        if "formula" in rows:
            wrapped = re.search(r"\nexact +(.*?)\nshortest", "\n".join(lines), re.DOTALL)[1]
            forms += [wrapped, rows["shortest"], rows["hex float"], *rows["formula"].split(" = ")]
        if fmt.signed and fmt.bits <= 64:
            forms.append(lines[4])
        for form in forms:
            assert inspect(form, fmt).bits == bits, form
        for value, pattern in (rows[k].split() for k in ("previous", "next") if k in rows):
            assert inspect(value, fmt).bits == int(pattern.strip("()"), 16)


@pytest.mark.parametrize("width", [60, 80])
@pytest.mark.parametrize("text", ["-pi", "-1e-320", "1e999999999", "0." + "3" * 200])
def test_every_format_fits_side_by_side(text, width):
    assert max(map(len, drawn(text, [fmt for fmt in FORMATS if fmt.has_zero], width))) <= width


def on_the_line(text, name):
    lines = number_line(inspect(text, name), 86)
    return [line.plain for line in lines]


def test_the_number_line_is_to_scale():
    marker, axis, values = on_the_line("256.5", "bf16")
    assert values.split() == ["255", "256", "258"]
    points = [axis.index("┼"), axis.index("●"), marker.index("▼"), axis.rindex("┼")]
    assert [(point - points[1]) / 20 for point in points] == [-1, 0, 0.5, 2]


def test_the_number_line_at_the_extremes():
    marker, axis, values = on_the_line("70000", "fp16")
    assert axis.index("┼") < marker.index("▼") < axis.index("●")
    assert values.split() == ["65504", "inf"]
    assert on_the_line("-1e999999999", "e4m3")[0] == "◀ input"
    assert on_the_line("inf", "e4m3")[0].endswith("input ▶")
    assert "NaN" in on_the_line("nan", "fp16")[1]
    assert on_the_line("0.1", "e15m112")[2].split() == ["previous", "stored", "next"]
