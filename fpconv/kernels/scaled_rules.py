"""Choosing each block's scale from its largest magnitude (amax): one rule for each kind of scale.

A rule deals in *codes*, the scales' bit patterns as stored. `plain` follows compressed-tensors
step for step, down to the precision of each step, so that the bytes can be compared.

A search tries eight scales near the plain one. A value's error under each depends only on its
quotient by the first, so one look-up in `error_table` gives all eight squared errors, as whole
numbers. Their sums are exact in any order, and every back end therefore picks the same scale.
"""

from abc import ABC, abstractmethod
from functools import cache

import numpy as np

from fpconv.core.formats import FLOAT32, Format
from fpconv.core.rounding import Rounding
from fpconv.kernels.conversion import Conversion, Words, word_type
from fpconv.kernels.kernel import Kernel
from fpconv.kernels.numpy_convert import widen_words
from fpconv.kernels.threads import scratch

STRIP = 16  # kernels take values in runs of this many, each run under one scale
CANDIDATES = 8
QUOTIENTS = 1024  # eight binades of seven mantissa bits, ending one above the element's top
QUOTIENT_SHIFT = 16
_LARGEST_ENTRY = 0xFFFF // STRIP

Ratios = tuple[tuple[float, ...], ...]  # rows of each candidate's size beside the first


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
    return widen_words(codes, fmt, FLOAT32, "scale values").view(np.float32).copy()


def _round_to(values: Words, fmt: Format) -> Words:
    return _values(_codes(values, fmt), fmt)


class ScaleRule(ABC):
    """How a scheme derives its scales. Arrays are flat, with an item for each block."""

    ratios: Ratios = ()  # empty if there is nothing to search

    @abstractmethod
    def plain(self, amaxes: Words) -> Words:
        """Return the codes of the usual scales, which map an amax to the top of the range."""

    @abstractmethod
    def divisors(self, codes: Words) -> Words:
        """Return the float32 by which each block's values are divided."""

    def candidate(self, codes: Words, chosen: Words) -> Words:
        """Return the codes of the chosen candidates, given the plain ones."""
        return codes

    def ratio_rows(self, codes: Words) -> Words:
        """Say which row of `ratios` describes each block's candidates."""
        return np.zeros(codes.size, np.uint8)


class FloatScale(ScaleRule):
    """A scale that is any value of `stored`. Its candidates span one octave."""

    ratios = (tuple(2 ** (n / CANDIDATES) for n in range(CANDIDATES)),)

    def __init__(self, element: Format, stored: Format) -> None:
        self.element, self.stored = element, stored
        self._for_zeros = _codes(np.array([stored.eps], np.float32), stored)

    def plain(self, amaxes: Words) -> Words:
        exact = amaxes / np.float32(self.element.max)
        codes = _codes(exact, self.stored)
        # A subnormal scale may be rounded down so far that the largest values would be clipped.
        # The next one up costs nothing, as the elements are floats.
        if codes.min() < self.stored.min_normal_code:
            codes = codes + (self.divisors(codes) < exact * np.float32(1 - self.element.eps / 4))
        return np.where(codes == 0, self._for_zeros, codes)

    def divisors(self, codes: Words) -> Words:
        return _values(codes, self.stored)

    def candidate(self, codes: Words, chosen: Words) -> Words:
        ratios = np.array(self.ratios[0], np.float32)
        return _codes(self.divisors(codes) * ratios[chosen], self.stored)


class PowerOfTwoScale(ScaleRule):
    """An e8m0 scale: the amax's exponent less the element's.

    The OCP Microscaling Formats (MX) Specification 1.0, section 6.3, rounds that exponent down.
    Like compressed-tensors, this rounds it up from a significand of 1.75, which clips less.

    It is not searched: that lowers the weights' error by 1%, and raises as many models' KL as not.
    """

    def __init__(self, element: Format) -> None:
        self.element = element

    def plain(self, amaxes: Words) -> Words:
        exponents = amaxes.view(np.int32) + (1 << 21) >> 23
        codes: Words = np.maximum(exponents - self.element.max_exponent, 0).astype(np.uint8)
        return codes

    def divisors(self, codes: Words) -> Words:
        bits: Words = np.maximum(codes.astype(np.uint32) << 23, 1 << 22)  # 2^-127 is subnormal
        return bits.view(np.float32)


class TwoLevelScale(ScaleRule):
    """An fp8 scale over a global one. Its candidates are the neighbouring codes.

    See NVIDIA, "Pretraining Large Language Models with NVFP4", https://arxiv.org/abs/2509.25149.
    """

    _STEPS = np.array([0, -1, 1, 2, 3, 4, 5, 6], np.int16)
    _FOR_ZEROS = 0.125

    def __init__(
        self, element: Format, stored: Format, working: Format, amax: float, headroom: bool
    ) -> None:
        """Derive the global scale from the amax of all that share it.

        `headroom` halves it, which leaves an octave to search.
        """
        self.element, self.stored, self.working = element, stored, working
        with np.errstate(divide="ignore", over="ignore"):
            inverse = _round_to(1 / np.array([amax], np.float32), working)
            scale = _round_to(inverse * np.float32(stored.max * element.max), working)
        if not 0 < scale[0] < working.max:
            scale[0] = 1
        self.global_scale = scale / 2 if headroom else scale
        self._for_zeros = _codes(np.array([self._FOR_ZEROS], np.float32), stored)
        self._divisors = _values(np.arange(stored.max_code + 1, dtype=np.uint8), stored)
        self._divisors /= self.global_scale
        self.ratios = _neighbours(stored, tuple(self._STEPS.tolist()))

    def plain(self, amaxes: Words) -> Words:
        local = _round_to(amaxes / np.float32(self.element.max), self.working)
        codes = _codes(local * self.global_scale, self.stored)
        return np.where(codes == 0, self._for_zeros, codes)

    def divisors(self, codes: Words) -> Words:
        return self._divisors.take(codes)

    def candidate(self, codes: Words, chosen: Words) -> Words:
        moved: Words = (codes + self._STEPS.take(chosen)).clip(1, self.stored.max_code)
        return moved.astype(np.uint8)

    def ratio_rows(self, codes: Words) -> Words:
        # Clear of the subnormals, the ratios repeat with each binade.
        binade = self.stored.min_normal_code
        rows: Words = np.minimum(codes, (codes & binade - 1) + 2 * binade)
        return rows


class OneLevelScale(TwoLevelScale):
    """An fp8 scale alone, for a file that has no place for the global one.

    Small weights then meet the subnormal scales, and the smallest take the least that there is.
    """

    def __init__(self, element: Format, stored: Format) -> None:
        super().__init__(element, stored, FLOAT32, 0.0, headroom=False)
        self._for_zeros = np.ones(1, np.uint8)


@cache
def _neighbours(stored: Format, steps: tuple[int, ...]) -> Ratios:
    def size(code: int) -> float:
        return float(stored.magnitude(max(code, 1)))

    codes = range(3 * stored.min_normal_code)
    return tuple(tuple(size(code + step) / size(code) for step in steps) for code in codes)


def _first_quotient(element: Format) -> int:
    """Return the table's first quotient, as a float32's leading bits."""
    return (127 + element.max_exponent + 2 << 7) - QUOTIENTS


def place_offset(element: Format) -> int:
    """Return what to add to a quotient's bits so that a shift gives its place in the table."""
    return (1 << QUOTIENT_SHIFT - 1) - (_first_quotient(element) << QUOTIENT_SHIFT)


@cache
def error_table(element: Format, ratios: Ratios) -> Words:
    """Tabulate each candidate's squared error, as uint16 [rows × QUOTIENTS, CANDIDATES]."""
    bits = np.arange(QUOTIENTS, dtype=np.uint32) + _first_quotient(element) << QUOTIENT_SHIFT
    quotients = bits.view(np.float32)[:, None]
    quotients[0] = 0  # it stands for all below it
    sizes = np.array(ratios, np.float32)[:, None, :]
    scaled = np.minimum(quotients / sizes, element.max)
    exponents = np.maximum(np.frexp(scaled)[1] - 1, element.min_exponent)
    steps = np.ldexp(np.float32(1), exponents - element.mantissa_bits)
    errors = np.rint(scaled / steps) * steps * sizes - quotients
    top_step = 2.0 ** (element.max_exponent - element.mantissa_bits)
    entries = np.rint(np.square(errors / top_step) * _LARGEST_ENTRY)
    table: Words = np.minimum(entries, _LARGEST_ENTRY).astype(np.uint16).reshape(-1, CANDIDATES)
    return table


def best_candidates(errors: Words) -> Words:
    """Find the place of the least error in each row, and of the first among equals."""
    keys = scratch("keys", np.dtype(np.uint32), errors.size).reshape(CANDIDATES, -1)
    keys[...] = errors.T  # argmin is slow along a short axis
    keys *= CANDIDATES
    keys += np.arange(CANDIDATES, dtype=np.uint32)[:, None]
    best: Words = keys.min(axis=0) & CANDIDATES - 1
    return best
