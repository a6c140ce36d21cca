"""The inner loop of calibrated rounding, which Numba compiles on first use and then caches.

Arrays here are transposed, [inputs, outputs], so that each step runs along a vector of outputs.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from fpconv.core.formats import Format
from fpconv.kernels.conversion import Words

_EXPONENT, _HALF = np.int32(0x7F800000), np.int32(0x400000)
_FAST = {"contract", "nnan", "nsz"}  # but no reassociation, which would undo the rounding


class Grid(NamedTuple):
    """The values of a small format, in terms of a float32's bits."""

    place: np.int32  # how far its last place lies above a float32's
    lowest: np.int32  # the bits of its smallest normal value, below which steps are even
    largest: np.float32

    @staticmethod
    def of_format(fmt: Format) -> "Grid":
        lowest = np.float32(fmt.smallest_normal).view(np.int32)
        return Grid(np.int32(23 - fmt.mantissa_bits), lowest, np.float32(fmt.max))


class Search(NamedTuple):
    """The scales to try for a group: those some steps from the one that fits its largest value."""

    grid: Grid
    smallest: np.float32
    steps: Words  # int32; with none, the scales are given


@njit(inline="always")  # type: ignore[untyped-decorator]
def _nearest(value: np.float32, grid: Grid) -> np.float32:
    """Round to a grid by adding a number whose last place is the grid's, and taking it off."""
    value = min(max(value, -grid.largest), grid.largest)
    exponent = max(np.int32(np.float32(value).view(np.int32) & _EXPONENT), grid.lowest)
    addend = np.int32(exponent + (grid.place << 23) + _HALF).view(np.float32)
    return np.float32(value + addend) - addend


@njit(cache=True, error_model="numpy", fastmath=_FAST)  # type: ignore[untyped-decorator]
def round_block(
    weights: Words,
    targets: Words,
    feedback: Words,
    costs: Words,
    group: int,
    element: Grid,
    search: Search,
    scales: Words,
    rounded: Words,
) -> None:
    """Round a block of inputs in order, passing each one's error on to those after it.

    `targets` are the weights plus what earlier blocks passed on, and are used up. Input j passes
    `feedback[j, k]` of its error to input k, and to miss its target by d costs `costs[j]`·d².
    Each `group` of inputs is rounded under every candidate scale, and the cheapest is kept.
    This fills `rounded` with elements and, if it searches, `scales`. Both are shaped as `weights`.
    """
    inputs, outputs = weights.shape
    lanes = len(search.steps) * outputs
    trial = np.empty((group, lanes), np.float32)
    tried, inverse = np.empty(lanes, np.float32), np.empty(lanes, np.float32)
    loss, miss = np.empty(lanes, np.float32), np.empty(max(lanes, outputs), np.float32)
    free, amax = np.empty((group, outputs), np.float32), np.empty(outputs, np.float32)
    own = np.empty(lanes, np.float32)
    for first in range(0, inputs, group):
        if lanes:
            # What the group would be if it could take any values shows the range that it needs.
            amax[:] = 0
            for j in range(group):
                for n in range(outputs):
                    free[j, n] = targets[first + j, n]
                for i in range(j):
                    share = feedback[first + i, first + j]
                    for n in range(outputs):
                        free[j, n] += share * (weights[first + i, n] - free[i, n])
                for n in range(outputs):
                    amax[n] = max(amax[n], abs(free[j, n]))
            for c, step in enumerate(search.steps):
                part = tried[c * outputs : (c + 1) * outputs]
                for n in range(outputs):
                    fitting = max(_nearest(amax[n] / element.largest, search.grid), search.smallest)
                    moved = np.int32(
                        np.float32(fitting).view(np.int32) + (step << search.grid.place)
                    )
                    part[n] = max(_nearest(moved.view(np.float32), search.grid), search.smallest)
                for j in range(group):
                    part = trial[j, c * outputs : (c + 1) * outputs]
                    for n in range(outputs):
                        part[n] = free[j, n]
            for n in range(lanes):
                inverse[n], loss[n] = np.float32(1) / tried[n], 0
            for j in range(group):
                cost = costs[first + j]
                for c in range(len(search.steps)):
                    part = own[c * outputs : (c + 1) * outputs]
                    for n in range(outputs):
                        part[n] = free[j, n]
                for n in range(lanes):
                    value = _nearest(trial[j, n] * inverse[n], element) * tried[n]
                    off = (trial[j, n] - value) * inverse[n]
                    loss[n] += cost * off * off
                    miss[n] = own[n] - value
                for k in range(j + 1, group):
                    share = feedback[first + j, first + k]
                    for n in range(lanes):
                        trial[k, n] += share * miss[n]
            for n in range(outputs):
                best = n
                least = loss[n]
                for lane in range(n + outputs, lanes, outputs):
                    ratio = tried[lane] * inverse[n]  # each loss is in units of its own scale
                    found = loss[lane] * ratio * ratio
                    best = lane if found < least else best
                    least = min(found, least)
                amax[n] = tried[best]
            for j in range(first, first + group):
                for n in range(outputs):
                    scales[j, n] = amax[n]
        for j in range(first, min(first + group, inputs)):
            for n in range(outputs):
                rounded[j, n] = _nearest(targets[j, n] / scales[j, n], element)
                miss[n] = weights[j, n] - rounded[j, n] * scales[j, n]
            for k in range(j + 1, inputs):
                share = feedback[j, k]
                for n in range(outputs):
                    targets[k, n] += share * miss[n]
