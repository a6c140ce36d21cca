"""Public test data, which is not in the repository. These run only if FPCONV_VECTORS is set.

It names a folder with two files:

- exhaustive-float16.txt, from nigeltao/parse-number-fxx-test-data. A line has float16, float32 and
  float64 bits in hex, then the exact decimal.
- wasm-const-rounding.txt, the rounding literals of const.wast in WebAssembly/testsuite. A line has
  f32 or f64, a literal, and its nearest-even value as a hex float.
"""

import os
from decimal import Decimal
from pathlib import Path

from fpconv import inspect


def vectors(name):
    lines = Path(os.environ["FPCONV_VECTORS"], name).read_text().splitlines()
    assert lines
    return [line.split() for line in lines]


def test_webassembly_literals_round_once():
    for name, literal, expected in vectors("wasm-const-rounding.txt"):
        assert float(inspect(literal, name).exact).hex() == float.fromhex(expected).hex(), literal


def test_float16_vectors_decode_and_parse():
    for half, single, double, text in vectors("exhaustive-float16.txt")[::-13]:
        for name, bits in (("fp16", half), ("fp32", single), ("fp64", double)):
            found = inspect(text, name)
            assert found.bits == int(bits, 16)
            assert found.overflow or Decimal(found.exact) == Decimal(text)
