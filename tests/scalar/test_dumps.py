"""Bits read in one format and converted to another, against `struct`, NumPy and ml_dtypes."""

import random
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fpconv
from fpconv.core.formats import CATALOGUE
from fpconv.scalar.describe import Inspector
from fpconv.scalar.dumps import get_packing
from fpconv.scalar.hints import as_bits


def read(text, name, big_endian=False):
    results = Inspector(source=get_packing(name, big_endian)).inspect(text)
    return [float(found.exact) for (found,) in results]


@pytest.mark.parametrize(
    ("name", "values", "texts"),
    [
        ("fp32", [0.25], ["3e800000", "3E80_0000", "0x3e800000", "3e800000h", "0.25", "1/4"]),
        ("fp32", [1.5], ["00 00 c0 3f", "00,00,C0,3F", "00-00-C0-3F", "00:00:c0:3f"]),
        (
            "fp32",
            [1.5],
            ["{0x00, 0x00, 0xc0, 0x3f}", "[0x0, 0x0, 0xc0, 0x3f]", r"\x00\x00\xc0\x3f"],
        ),
        ("bf16", [3.140625], ["4049", "0100000001001001", "0100 0000 0100 1001", "b'I@'"]),
        ("bf16", [3.140625], ["0 10000000 1001001", "01000000 01001001", "0x40 49"]),
        ("fp16", [2, 1], ["0x3c004000", "3c004000", "00 40 00 3c", "4000 3c00", "0x4000, 0x3c00"]),
        ("fp16", [2, 2], ["40004000", "0100000000000000" * 2]),
        ("half2", [1, 0], ["0x3c00", "00003c00"]),
        ("__nv_bfloat162", [2, 1], ["3f804000"]),
        ("e4m3x4", [1, 2, 4, 448], ["7e484038"]),
        ("fp4", [1, 6], ["0x72", r"\x72"]),
        ("e4m3", [2], ["40", "01000000"]),
        ("e4m3", [448], ["448", "1000"]),
        ("fp32", [70000], ["70000", "7e4"]),
        ("fp16", [10], ["20-10", "10", "10.0"]),
    ],
)
def test_ways_to_write_bits(name, values, texts):
    assert {text: read(text, name) for text in texts} == dict.fromkeys(texts, values)


@given(
    st.lists(st.floats(width=16, allow_nan=False), min_size=1, max_size=5),
    st.sampled_from([("e", "fp16"), ("f", "fp32"), ("d", "fp64")]),
    st.sampled_from("<>"),
)
def test_bytes_read_as_struct_packs_them(values, kind, order):
    data = struct.pack(f"{order}{len(values)}{kind[0]}", *values)
    for text in (data.hex(" "), repr(data)):
        assert read(text, kind[1], order == ">") == values


@given(st.integers(0, 2**32 - 1), st.sampled_from([np.float16, ml_dtypes.bfloat16]))
def test_a_pattern_converts_as_numpy_converts_it(bits, dtype):
    with np.errstate(all="ignore"):
        expected = np.array(bits, np.uint32).view(np.float32).astype(dtype)
    found = fpconv.inspect(f"{bits:08x}", dtype, from_="fp32")
    assert found.class_ == "nan" if expected != expected else found.bits == expected.view(np.uint16)


def test_a_number_is_rounded_to_the_source_first():
    text = "2049 + 2^-20"
    assert fpconv.inspect(text, "fp16").exact == "2050"
    assert fpconv.inspect(text, "fp16", from_="fp32").exact == "2048"
    assert fpconv.inspect("0.1", "fp64", from_="fp16", rounding="up").exact == "0.0999755859375"


def test_python_takes_bytes_and_an_index_and_never_reads_a_number_as_bits():
    assert fpconv.inspect(b"\x3e\x00", "fp16", big_endian=True).exact == "1.5"
    assert fpconv.inspect("3c004000", "fp32", from_="half2", index=1).exact == "1"
    assert fpconv.inspect(1000, "fp32", from_="fp16").exact == "1000"
    assert fpconv.inspect(float("inf"), "fp32", from_="fp16").exact == "inf"


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [
        ("00 c0 3f", {"from_": "fp32"}, "3 bytes, and each float32 value takes 4"),
        ("3fc0 0000", {"from_": "fp32"}, "order is unclear"),
        ("0101", {"from_": "e2m3x2"}, "no one way to pack"),
        (b"", {}, "0 bytes"),
        ("13c00", {"from_": "fp16"}, "17 bits is too wide"),
        ("0x13c004000", {"from_": "half2"}, "33 bits is too wide"),
        ("3c004000", {"from_": "half2"}, "2 values"),
        ("3c004000", {"from_": "half2", "index": 2}, "2 values"),
        ("0x3c00", {"big_endian": True}, "is for bytes"),
        ("1", {"from_": "fp17x2"}, "unknown format"),
    ],
)
def test_refusals(value, options, cause):
    with pytest.raises(fpconv.UsageError, match=cause):
        fpconv.inspect(value, "fp32", **options)


def test_only_text_that_looks_like_bits_gets_a_hint():
    for text in ("3e800000", "40490000", "7e00", "0001", "3d800000", "0100000001001001"):
        assert as_bits(text), text
    for text in ("2048", "16777216", "10000000", "1e10", "1e308", "3.14", "10 20", "e", "0x4049"):
        assert not as_bits(text), text


@pytest.mark.parametrize("fmt", CATALOGUE, ids=str)
def test_any_text_gives_patterns_or_one_of_our_errors(fmt):
    draw, pieces = random.Random(0), [*"01ef ,_-h{'", "b'", "0x", "\\x", "00", "c0"]
    inspector, accepted = Inspector(source=get_packing(fmt)), []
    for _ in range(200):
        text = "".join(draw.choices(pieces, k=draw.randrange(6)))
        try:
            results = inspector.inspect(text)
        except fpconv.Error as error:
            assert repr(text) in str(error)
            continue
        assert results and all(0 <= found.bits < 1 << fmt.bits for (found,) in results), text
        accepted.append(text)
    assert 10 <= len(accepted) <= 150
