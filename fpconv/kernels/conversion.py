"""What a kernel is specialised by."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpconv.core.errors import InputError, UsageError
from fpconv.core.formats import FLOAT32, FLOAT64, Format
from fpconv.core.rounding import Rounding

# Kernels see bit patterns as unsigned integers, one value to a word, and never a float dtype.
Words = NDArray[Any]


@cache
def word_type(fmt: Format) -> np.dtype[Any]:
    return np.dtype(f"u{next(size for size in (1, 2, 4, 8) if fmt.bits <= 8 * size)}")


def _carries(carrier: Format, fmt: Format) -> bool:
    """The formulas need the normal values to stay normal, but for e8m0's lowest."""
    return carrier.holds(fmt) and fmt.min_exponent + (not fmt.has_zero) >= carrier.min_exponent


@cache
def carrier_of(*formats: Format) -> Format:
    """The narrower of float32 and float64 that holds every value of the formats."""
    for carrier in (FLOAT32, FLOAT64):
        if all(_carries(carrier, fmt) for fmt in formats):
            return carrier
    widest = next(fmt for fmt in formats if not _carries(FLOAT64, fmt))
    raise UsageError(
        f"{widest} does not fit in float64, so no array or file can store it; "
        "use at most 11 exponent bits and 52 mantissa bits"
    )


def nan_refusal(where: str, target: Format) -> InputError:
    return InputError(f"{where} holds NaN, which {target} cannot; choose a format that has one")


@dataclass(frozen=True)
class Conversion:
    """Values are rounded to `target` and written as `stored`, which is `target` or holds it."""

    source: Format
    target: Format
    stored: Format
    rounding: Rounding = field(default_factory=Rounding)

    def __hash__(self) -> int:
        return hash((self.source.name, self.target.name))

    @property
    def carrier(self) -> Format:
        return carrier_of(self.source, self.target)

    @property
    def dropped(self) -> int:
        """How many of the carrier's mantissa bits a normal value loses."""
        return self.carrier.mantissa_bits - self.target.mantissa_bits
