"""Describing values before any conversion: their range, moments and exponents."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from math import isfinite, sqrt

import numpy as np

from fpconv.core.formats import FLOAT32, FLOAT64, Format
from fpconv.kernels.compiled import LoopSpec, address_of, compiled_loop
from fpconv.kernels.conversion import Words, carrier_of
from fpconv.kernels.formulas import as_float, as_word
from fpconv.kernels.numpy_convert import count_segments, widen_words

# The compiled loop keeps this many tables of 256 exponents. Neighbours often share an exponent,
# and would wait for each other on one counter.
TALLIES = 4


class ProfileFigure(IntEnum):
    """Places in the doubles that the compiled loop takes. The first three start at a pivot."""

    PIVOT, LOW, HIGH, NAN, INF, ZEROS, TOTAL, SQUARES = range(8)


@dataclass(slots=True)
class Profile:
    """Counts of a run of values, with the range and moments of the finite ones."""

    elements: int = 0
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0
    std: float = 0.0
    first_nan: int | None = None  # an index in C order
    first_inf: int | None = None

    @property
    def finite(self) -> int:
        return self.elements - self.nan - self.inf

    @property
    def max_abs(self) -> float:
        return max(abs(self.low), abs(self.high))

    @staticmethod
    def total(parts: Iterable["Profile"]) -> "Profile":
        parts = list(parts)
        if len(parts) == 1:
            return replace(parts[0])
        counts = ("elements", "nan", "inf", "zeros")
        whole = Profile(*(sum(getattr(part, name) for part in parts) for name in counts))
        whole.first_nan = next((part.first_nan for part in parts if part.nan), None)
        whole.first_inf = next((part.first_inf for part in parts if part.inf), None)
        parts = [part for part in parts if part.finite]
        whole.low = min((part.low for part in parts), default=0.0)
        whole.high = max((part.high for part in parts), default=0.0)
        if whole.low == whole.high:
            whole.mean = whole.low
            return whole
        unit = whole.max_abs  # in these units no square overflows
        mean = sum(part.finite * (part.mean / unit) for part in parts) / whole.finite
        spread = sum(p.finite * ((p.std / unit) ** 2 + (p.mean / unit - mean) ** 2) for p in parts)
        whole.mean, whole.std = mean * unit, sqrt(spread / whole.finite) * unit
        return whole


class Profiler:
    """Profiles chunks of one format, from any thread, and tallies all their exponents."""

    def __init__(self, fmt: Format, backend: str, elements: int) -> None:
        self.format, self.carrier = fmt, carrier_of(fmt)
        self._tally = np.zeros(1 << self.carrier.exponent_bits, np.int64)
        self._zeros = 0
        self._lock = threading.Lock()
        self._loop = None
        if self.carrier == FLOAT32:
            spec = LoopSpec("numba_profile.profile_loop", (fmt,))
            self._loop = compiled_loop(spec, backend, elements * 5e-9)

    def take_exponents(self) -> dict[int, int]:
        """Return how many values lay in each [2^e, 2^(e+1)), and start the tally afresh.

        The carrier's subnormals share the lowest e.
        """
        counts = self._tally[:-1].tolist()
        counts[0] -= self._zeros
        self._tally[:] = self._zeros = 0
        return {field - self.carrier.bias: count for field, count in enumerate(counts) if count}

    def profile(self, words: Words, starts: Sequence[int]) -> list[Profile]:
        """Profile each segment. Its first NaN and infinity are counted from its own start."""
        compiled = self._with_loop(words) if len(starts) == 1 else None
        profiles, tally = compiled or self._with_numpy(words, starts)
        with self._lock:
            self._tally += tally
            self._zeros += sum(profile.zeros for profile in profiles)
        for profile, start in zip(profiles, starts, strict=True):
            if profile.finite < profile.elements:
                values = self._floats(words[start : start + profile.elements])
                profile.first_nan = int(np.isnan(values).argmax()) if profile.nan else None
                profile.first_inf = int(np.isinf(values).argmax()) if profile.inf else None
        return profiles

    def _floats(self, words: Words) -> Words:
        values: Words = as_float(widen_words(words, self.format, self.carrier))
        return values

    def _with_loop(self, words: Words) -> tuple[list[Profile], Words] | None:
        """Sum float32 offsets from a typical value. Return None if that would be inaccurate."""
        if not self._loop:
            return None
        sample = sorted(
            filter(isfinite, self._floats(words[:: words.size // 7 + 1].copy()).tolist())
        )
        if not sample:
            return None
        pivot = sample[len(sample) // 2]
        figures = (ctypes.c_double * len(ProfileFigure))(pivot, pivot, pivot)
        tallies = np.zeros((TALLIES, 256), np.uint32)
        self._loop(address_of(words), address_of(tallies), words.size, figures)
        low, high, nan, inf, zeros, total, squares = figures[ProfileFigure.LOW :]
        profile = Profile(words.size, int(nan), int(inf), int(zeros), low, high)
        offset = total / profile.finite
        variance = squares / profile.finite - offset * offset
        if low < high and not (1e-15 < high - low < 1e15 and offset**2 < 100 * variance):
            return None
        profile.mean, profile.std = pivot + offset, sqrt(variance)
        return [profile], tallies.sum(axis=0, dtype=np.int64)

    def _with_numpy(self, words: Words, starts: Sequence[int]) -> tuple[list[Profile], Words]:
        carrier, edges = self.carrier, np.array(starts)
        sizes = np.diff(edges, append=words.size)
        values = self._floats(words)
        fields = (as_word(values) >> carrier.mantissa_bits).astype(np.intp)
        fields &= len(self._tally) - 1
        tally = np.bincount(fields, minlength=len(self._tally))

        count = partial(count_segments, edges)

        def spread_over(each: Words) -> Words:
            return each if len(edges) == 1 else np.repeat(each, sizes)

        with np.errstate(all="ignore"):
            nan = inf = np.zeros_like(sizes)
            zeros, values = count(values == 0), values.astype(np.float64)
            if tally[-1]:
                nan, inf = count(np.isnan(values)), count(np.isinf(values))
                odd = ~np.isfinite(values)
                values[odd] = np.nan
            low, high = (np.nan_to_num(pick.reduceat(values, edges)) for pick in (np.fmin, np.fmax))
            finite, unit = np.maximum(sizes - nan - inf, 1), np.ones_like(low)
            if carrier == FLOAT64:  # or squares could leave its range
                unit = np.ldexp(unit, np.frexp(np.maximum(-low, high))[1] - 1)
                values /= spread_over(unit)
            if tally[-1]:
                values[odd] = 0
            mean = np.where(low == high, low / unit, np.add.reduceat(values, edges) / finite)
            values -= spread_over(mean)
            if tally[-1]:
                values[odd] = 0
            std = np.sqrt(np.add.reduceat(np.square(values, out=values), edges) / finite)
        columns = (sizes, nan, inf, zeros, low, high, mean * unit, std * unit)
        return list(map(Profile, *(column.tolist() for column in columns))), tally
