"""The quick paths against the formulas, for formats of any shape, and against `struct`."""

import struct

import numpy as np
import pytest

import fpconv
from fpconv.core.formats import FLOAT16, FLOAT32, FLOAT64, Format, Specials
from fpconv.core.rounding import Mode, Rounding
from fpconv.kernels import formulas
from fpconv.kernels.conversion import Conversion, Noise, carrier_of, word_type
from fpconv.kernels.kernel import Kernel
from fpconv.kernels.numpy_convert import convert_drawn


def any_conversion(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    exponent, mantissa = int(rng.integers(2, 11)), pick(1, 2, 3, 7, 10, 20, 21, 22, 23, 40, 51)
    bias = 2 ** (exponent - 1) - 1 + pick(0, 0, 0, 1, -1, 40)
    target = Format("any", exponent, mantissa, bias, pick(Specials.IEEE, *Specials))
    source, rounding = pick(FLOAT16, FLOAT32, FLOAT64), Rounding(pick(*Mode), pick(None, True))
    stored = target if target.bits <= 16 and pick(True, False) else carrier_of(target)
    return Conversion(source, target, stored, rounding)


def patterns_near(target, source, rng):
    """Values across the target's range and past both ends, many of them ties, and any bits."""
    exponents = rng.integers(
        target.min_exponent - target.mantissa_bits - 3, target.max_exponent + 2, 6000
    )
    bits = rng.integers(0, min(target.mantissa_bits + 4, 52), exponents.size)
    with np.errstate(all="ignore"):
        values = np.ldexp(np.round(np.ldexp(rng.uniform(-2, 2, bits.size), bits)), exponents - bits)
        words = values.astype(source.name).view(word_type(source))
    words += rng.integers(0, 3, words.size).astype(words.dtype) // 2
    return np.concatenate([words, np.frombuffer(rng.bytes(296), words.dtype)])


@pytest.mark.parametrize(
    ("backend", "cases"),
    [("numpy", 200), ("numba", 8), pytest.param("numba", 400, marks=pytest.mark.exhaustive)],
)
def test_any_format_gets_the_formulas_bits_and_counts(backend, cases):
    rng, noise = np.random.default_rng(0), Noise.at(1, "w", 0)
    for _ in range(cases):
        conversion = any_conversion(rng)
        words = patterns_near(conversion.target, conversion.source, rng)
        with np.errstate(all="ignore"):
            ordinary = np.abs(formulas.as_float(words).astype(float)) <= conversion.target.max
        for some in (words, words[ordinary]) if ordinary.any() else (words,):
            got, plain, wanted = np.empty((3, some.size), word_type(conversion.stored))
            indices = np.arange(some.size, dtype=np.uint32)
            stats = convert_drawn(conversion, some, wanted, formulas.draw(indices, *noise[1:]))
            with np.errstate(all="raise"):  # a caller's setting must not matter
                measured = Kernel(conversion, backend, 0).convert(some, got, noise)
                Kernel(conversion, backend, 0, measure=False).convert(some, plain, noise)
            assert got.tobytes() == plain.tobytes() == wanted.tobytes(), conversion
            assert measured.to_dict() == pytest.approx(stats.to_dict(), rel=1e-4, abs=0), conversion


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_every_float16_widens_and_narrows_as_struct_packs_it(backend):
    half = np.arange(1 << 16, dtype="u2").view("f2")
    half = half[~np.isnan(half)]
    values = struct.unpack(f"{half.size}e", half.tobytes())
    for code in "fd":
        wide = np.frombuffer(struct.pack(f"{half.size}{code}", *values), code)
        assert fpconv.cast(wide, "fp16", backend=backend).tobytes() == half.tobytes()
        assert fpconv.cast(half, wide.dtype, backend=backend).tobytes() == wide.tobytes()
