"""The terms that kernels work in: words, carriers, a conversion and its random stream."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fpconv.core.errors import InputError, UsageError
from fpconv.core.formats import FLOAT32, FLOAT64, Format
from fpconv.core.rounding import Rounding

# Kernels see bit patterns as unsigned integers, one value to a word, and never a float dtype.
Words = np.ndarray[Any, np.dtype[Any]]


@cache
def word_type(fmt: Format) -> np.dtype[Any]:
    """Return the narrowest unsigned integer type that holds a value's bits."""
    return np.dtype(f"u{next(size for size in (1, 2, 4, 8) if fmt.bits <= 8 * size)}")


def _carries(carrier: Format, fmt: Format) -> bool:
    # The formulas need normal values to stay normal. Only e8m0's lowest need not.
    return carrier.holds(fmt) and fmt.min_exponent + (not fmt.has_zero) >= carrier.min_exponent


@cache
def carrier_of(*formats: Format) -> Format:
    """Return the narrower of float32 and float64 that holds every value of the formats."""
    for carrier in (FLOAT32, FLOAT64):
        if all(_carries(carrier, fmt) for fmt in formats):
            return carrier
    widest = next(fmt for fmt in formats if not _carries(FLOAT64, fmt))
    raise UsageError(
        f"{widest} does not fit in float64, so no array or file can store it; "
        "use at most 11 exponent bits and 52 mantissa bits"
    )


def join_nibbles(codes: Words) -> Words:
    """Pack 4-bit codes two to a byte along the last axis, the first in the low bits."""
    pairs = np.ascontiguousarray(codes).view("<u2") & 0x0F0F
    pairs |= pairs >> 4
    packed: Words = pairs.astype(np.uint8)
    return packed


def spread_nibbles(packed: Words) -> Words:
    """Undo `join_nibbles`."""
    pairs = packed.astype("<u2", order="C")
    codes: Words = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return codes


def nan_refusal(where: str, target: Format) -> InputError:
    return InputError(f"{where} holds NaN, which {target} cannot; choose a format that has one")


class Conversion(NamedTuple):
    """Values are rounded to `target` and written as `stored`, which is `target` or holds it."""

    source: Format
    target: Format
    stored: Format
    rounding: Rounding = Rounding()

    def __hash__(self) -> int:
        return hash((self.source.name, self.target.name))

    @property
    def carrier(self) -> Format:
        return carrier_of(self.source, self.target)

    @property
    def dropped(self) -> int:
        """How many of the carrier's mantissa bits a normal value loses."""
        return self.carrier.mantissa_bits - self.target.mantissa_bits


class Noise(NamedTuple):
    """A place in a tensor's random stream, for stochastic rounding.

    A draw is a hash of the keys and a value's index, so chunks may be rounded in any order.
    """

    first: int = 0  # the index of the chunk's first value, modulo 2^32
    low_key: int = 0
    high_key: int = 0

    @staticmethod
    def at(seed: int, name: str, index: int) -> "Noise":
        """Find the place of value `index` of the tensor `name`."""
        from hashlib import blake2b

        # Kernels count in 32 bits. Chunks are aligned powers of two, so none spans two laps.
        lap, first = divmod(index, 1 << 32)
        key = blake2b(f"{seed}:{lap}:{name!a}".encode(), digest_size=8).digest()
        return Noise(first, int.from_bytes(key[:4], "little"), int.from_bytes(key[4:], "little"))

    def after(self, count: int) -> "Noise":
        """Move `count` values on, within a chunk."""
        return Noise(self.first + count, self.low_key, self.high_key)
