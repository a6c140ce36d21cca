"""From a block's largest magnitude to its scale: one rule for each kind of scale.

A rule deals in *codes*, the scales' bit patterns as stored. `plain` follows compressed-tensors
step for step, down to the precision of each step, so that the bytes can be compared.
"""

from abc import ABC, abstractmethod
from functools import cache

import numpy as np

from fpconv.core.formats import FLOAT32, Format
from fpconv.core.rounding import Rounding
from fpconv.kernels.conversion import Conversion, Words, word_type
from fpconv.kernels.kernel import Kernel
from fpconv.kernels.numpy_convert import widened
from fpconv.kernels.scaled_search import CANDIDATES, Ratios


def _codes(values: Words, fmt: Format) -> Words:
    if fmt == FLOAT32:
        return values.view(np.uint32)
    codes = np.empty(values.size, word_type(fmt))
    _kernel(fmt).convert(values.view(np.uint32), codes)
    return codes


@cache
def _kernel(fmt: Format) -> Kernel:
    saturating = Conversion(FLOAT32, fmt, fmt, Rounding(saturate=True))
    return Kernel(saturating, "numpy", 0, measure=False)


def _values(codes: Words, fmt: Format) -> Words:
    return widened(codes, fmt, FLOAT32, "scale values").view(np.float32).copy()


def _rounded(values: Words, fmt: Format) -> Words:
    return _values(_codes(values, fmt), fmt)


class ScaleRule(ABC):
    """Arrays are flat, with an item for each block."""

    ratios: Ratios = ()  # empty if there is nothing to search

    @abstractmethod
    def plain(self, peaks: Words) -> Words: ...

    @abstractmethod
    def divisors(self, codes: Words) -> Words: ...

    @abstractmethod
    def candidate(self, codes: Words, chosen: Words) -> Words:
        """The codes of the chosen candidates, given the plain ones."""

    def ratio_rows(self, codes: Words) -> Words:
        """Which row of `ratios` describes each block's candidates."""
        return np.zeros(codes.size, np.uint8)


class FloatScale(ScaleRule):
    """Any value of `stored`. An octave of candidates tries each way that the values can fall."""

    ratios = (tuple(2 ** (n / CANDIDATES) for n in range(CANDIDATES)),)

    def __init__(self, element: Format, stored: Format) -> None:
        self.element, self.stored = element, stored
        self._for_zeros = _codes(np.array([stored.eps], np.float32), stored)

    def plain(self, peaks: Words) -> Words:
        codes = _codes(peaks / np.float32(self.element.max), self.stored)
        return np.where(codes == 0, self._for_zeros, codes)

    def divisors(self, codes: Words) -> Words:
        return _values(codes, self.stored)

    def candidate(self, codes: Words, chosen: Words) -> Words:
        ratios = np.array(self.ratios[0], np.float32)
        return _codes(self.divisors(codes) * ratios[chosen], self.stored)


class PowerOfTwoScale(ScaleRule):
    """MX: the peak's exponent, rounded up from a significand of 1.75, less the element's."""

    _STEPS = np.array([0, -1, 1, 0, 0, 0, 0, 0], np.int16)

    def __init__(self, element: Format) -> None:
        self.element = element
        if element.bits < 8:  # fp8 has range to spare, so another exponent gives the same values
            self.ratios = (tuple(2.0 ** int(step) for step in self._STEPS),)

    def plain(self, peaks: Words) -> Words:
        exponents = peaks.view(np.int32) + (1 << 21) >> 23
        codes: Words = np.maximum(exponents - self.element.max_exponent, 0).astype(np.uint8)
        return codes

    def divisors(self, codes: Words) -> Words:
        bits: Words = np.maximum(codes.astype(np.uint32) << 23, 1 << 22)  # 2^-127 is subnormal
        return bits.view(np.float32)

    def candidate(self, codes: Words, chosen: Words) -> Words:
        moved: Words = np.maximum(codes + self._STEPS.take(chosen), 0).astype(np.uint8)
        return moved


class TwoLevelScale(ScaleRule):
    """NVFP4: an fp8 scale over a global one. The candidates are the neighbouring codes."""

    _STEPS = np.array([0, -1, 1, 2, 3, 4, 5, 6], np.int16)
    _FOR_ZEROS = 0.125

    def __init__(
        self, element: Format, stored: Format, working: Format, peak: float, headroom: bool
    ) -> None:
        """`peak` is that of all under the global scale. `headroom` leaves an octave to search."""
        self.element, self.stored, self.working = element, stored, working
        with np.errstate(divide="ignore", over="ignore"):
            inverse = _rounded(1 / np.array([peak], np.float32), working)
            scale = _rounded(inverse * np.float32(stored.max * element.max), working)
        if not 0 < scale[0] < working.max:
            scale[0] = 1
        self.global_scale = scale / 2 if headroom else scale
        self._for_zeros = _codes(np.array([self._FOR_ZEROS], np.float32), stored)
        self._divisors = _values(np.arange(stored.max_code + 1, dtype=np.uint8), stored)
        self._divisors /= self.global_scale
        self.ratios = _neighbours(stored, tuple(self._STEPS.tolist()))

    def plain(self, peaks: Words) -> Words:
        local = _rounded(peaks / np.float32(self.element.max), self.working)
        codes = _codes(local * self.global_scale, self.stored)
        return np.where(codes == 0, self._for_zeros, codes)

    def divisors(self, codes: Words) -> Words:
        return self._divisors.take(codes)

    def candidate(self, codes: Words, chosen: Words) -> Words:
        moved: Words = (codes + self._STEPS.take(chosen)).clip(1, self.stored.max_code)
        return moved.astype(np.uint8)

    def ratio_rows(self, codes: Words) -> Words:
        """Clear of the subnormals, the ratios repeat with each binade."""
        binade = self.stored.min_normal_code
        rows: Words = np.minimum(codes, (codes & binade - 1) + 2 * binade)
        return rows


@cache
def _neighbours(stored: Format, steps: tuple[int, ...]) -> Ratios:
    def size(code: int) -> float:
        return float(stored.magnitude(max(code, 1)))

    codes = range(3 * stored.min_normal_code)
    return tuple(tuple(size(code + step) / size(code) for step in steps) for code in codes)
